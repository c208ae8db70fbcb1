"""Results with an entry for each link: gathers, and the gradient of weights.

A block of links asks each shard for the distinct rows that it needs, and works on those alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.task_spec import List, Task

from poolkit.frameworks.dask.graph import Array, Graph, Node, blocks, named, solve
from poolkit.frameworks.dask.routing import (
    Route,
    Router,
    column_spans,
    distinct,
    local_index_map,
    local_numbers,
    local_weights,
    with_rows,
)
from poolkit.spec.dtypes import INT64, dtype_of
from poolkit.spec.index_map import End, Identity, Ids, IndexMap, Side
from poolkit.spec.problem import Shape
from poolkit.spec.table import Dot, GatherScatter

SIDES: tuple[Side, ...] = ("source", "target")


def fetched(graph: Graph, problem: GatherScatter | Dot, arrays: Mapping[str, Any]) -> Any:
    index_map, axis = problem.index_map, problem.index_map.axis
    per_axis = column_spans(index_map, arrays["x"].chunks)
    if isinstance(problem, Dot):
        per_axis = [[range(size)] for size in (*index_map.outer, *index_map.inner)]
    row_bytes = math.prod(max(map(len, each)) for each in per_axis) * problem.source.size
    router = Router(graph, index_map, arrays, row_bytes)
    sides = {name: side for name, side in problem.sides.items() if name in problem.inputs}

    def fetch(array: Any, columns: Sequence[range], shards: Sequence[range], wanted: Node) -> Node:
        read = functools.partial(router.read_rows, array, columns)
        taken = [graph.add(_take_rows, read([shard]), axis, shard, wanted) for shard in shards]
        return Task(None, np.concatenate, List(*taken), axis)

    results = {}
    for number, span in enumerate(router.spans):
        route, region = router.route(span), router.region(span)
        wanted: dict[str, Node] = {
            s: graph.add(_distinct_rows, route, s)
            for s in SIDES
            if not isinstance(index_map.end(s), Identity)
        }
        shards = {name: router.shards(arrays[name], s, [span]) for name, s in sides.items() if s in wanted}
        for index, columns in blocks(per_axis):
            rows = {
                name: fetch(arrays[name], columns, shards[name], wanted[side])
                if side in wanted
                else router.read_rows(arrays[name], columns, region)
                for name, side in sides.items()
            }
            block, shape = (number, *[0] * len(region))[: len(region)], tuple(map(len, region))
            if isinstance(problem, GatherScatter):
                block = (*index[:axis], *block, *index[axis:])
                shape = (*map(len, columns[:axis]), *shape, *map(len, columns[axis:]))
            else:
                block, shape = block + (0,) * index_map.head_axes, shape + index_map.heads
            results[block] = graph.add(
                _solve_links, problem, columns, shape, route, named(wanted), named(rows)
            )

    links = (
        [tuple(map(len, router.spans)), *((size,) for size in index_map.shape[1:])] if index_map.shape else []
    )
    heads = ((size,) for size in index_map.heads)
    chunks = with_rows(per_axis, axis, links) if isinstance(problem, GatherScatter) else (*links, *heads)
    return graph.arrays(results, [(chunks, problem.result.numpy)])[0]


def _distinct_rows(route: Route, side: Side) -> Array:
    return distinct(route[side])


def _take_rows(block: Array, axis: int, shard: range, wanted: Array) -> Array:
    first, last = np.searchsorted(wanted, (shard.start, shard.stop))
    ids, dtype = wanted[first:last] - shard.start, dtype_of(block.dtype)
    source = Ids("ids", INT64, len(shard), "skip")
    index_map = IndexMap(ids.shape, source, Identity(), block.shape[:axis], block.shape[axis + 1 :])
    return solve(GatherScatter(index_map, "set", dtype, dtype), {"x": block, "ids": ids})["out"]


def _solve_links(
    problem: GatherScatter | Dot,
    columns: Sequence[range],
    shape: Shape,
    route: Route,
    wanted: dict[str, Array],
    rows: dict[str, Array],
) -> list[Array]:
    arrays = local_weights(problem.index_map, columns, route) | rows
    ends: dict[str, End] = dict.fromkeys(SIDES, Identity())
    for side, own in wanted.items():
        ends[side] = Ids(side, INT64, len(own), "skip")
        arrays[side] = np.where(route[side] < 0, -1, np.searchsorted(own, route[side]))
    arrays |= local_numbers(arrays)
    index_map = local_index_map(
        problem.index_map, columns, len(route["number"]), ends["source"], ends["target"]
    )
    return [solve(replace(problem, index_map=index_map), arrays)["out"].reshape(shape)]
