"""Which rows each link joins, worked out block by block from ids and offsets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.task_spec import Task

from poolkit.backends.bad_indices import check_links, named_rows
from poolkit.frameworks.dask.graph import Array, Chunks, Graph, Node, auto_chunks, named, runs_of, spans
from poolkit.spec.dtypes import INT64
from poolkit.spec.index_map import Bags, End, Identity, Ids, IndexMap, Side

# Flat arrays with an entry a link: "number", "source" and "target" (-1 for a skipped row), and any "weights".
Route = dict[str, Array]
ROUTE_BYTES = 32


class Router:
    """Cuts links into blocks along their first axis, so that each block has consecutive numbers."""

    def __init__(
        self, graph: Graph, index_map: IndexMap, arrays: Mapping[str, Any], row_bytes: int = 0
    ) -> None:
        """`row_bytes` is what each link adds to a task, beside its route."""
        self._graph, self._index_map = graph, index_map
        self._per_link = {
            n: arrays[n] for n in (*index_map.inputs, "weights") if n in arrays and n != "offsets"
        }
        self._offsets = {}
        if "offsets" in index_map.inputs:
            whole = graph.read(arrays["offsets"], [runs_of(range(arrays["offsets"].size))])
            self._offsets["offsets"] = graph.add(_checked_offsets, index_map, whole)

        self.spans = [range(1)]
        if index_map.shape:
            whole_rows = dict.fromkeys(range(1, len(index_map.shape)), -1)
            choices = [array.chunks[0] for array in self._per_link.values()]
            choices.append(auto_chunks(index_map.shape, row_bytes + ROUTE_BYTES, whole_rows)[0])
            if isinstance(index_map.source, Identity):
                choices.insert(0, arrays["x"].chunks[index_map.axis])
            self.spans = spans(min(choices, key=max))

    def region(self, span: range) -> list[range]:
        """A block's positions along each axis of the links."""
        return [span, *map(range, self._index_map.shape[1:])][: len(self._index_map.shape)]

    def route(self, span: range) -> Node:
        region = [runs_of(each) for each in self.region(span)]
        heads = [runs_of(range(size)) for size in self._index_map.heads]
        arrays = {
            name: self._graph.read(array, region + heads if name == "weights" else region)
            for name, array in self._per_link.items()
        }
        return self._graph.add(_route, self._index_map, span, named(arrays | self._offsets))

    def shards(self, array: Any, side: Side, blocks: Sequence[range]) -> list[range]:
        """The blocks of an array's rows that some blocks of links may name. The others are never loaded."""
        end, shards = self._index_map.end(side), spans(array.chunks[self._index_map.axis])
        if not (isinstance(end, Ids) and end.name in self._graph.known):
            return shards
        ids, starts = np.atleast_1d(self._graph.known[end.name]), [shard.start for shard in shards]
        is_named = np.zeros(1 + len(shards), bool)  # the first entry is for skipped ids
        for span in blocks:
            rows = named_rows(ids[span.start : span.stop].ravel(), end)
            is_named[np.searchsorted(starts, rows, "right")] = True
        # One is always kept, so that the result has a type and bad ids are still reported.
        return list(itertools.compress(shards, is_named[1:])) or shards[:1]

    def read_rows(self, array: Any, columns: Sequence[range], rows: Sequence[range]) -> Node:
        """Some rows of an array on either side, as (*outer, rows, *inner). Counts per row have one column."""
        axis = self._index_map.axis
        sizes = (*array.shape[:axis], *array.shape[axis + len(rows) :])
        own = [range(1) if size == 1 else span for size, span in zip(sizes, columns, strict=True)]
        block = self._graph.read(array, [runs_of(span) for span in (*own[:axis], *rows, *own[axis:])])
        shape = (*map(len, own[:axis]), math.prod(map(len, rows)), *map(len, own[axis:]))
        return Task(None, np.reshape, block, shape)


def column_spans(index_map: IndexMap, chunks: Sequence[Sequence[int]]) -> list[list[range]]:
    """The blocks along each outer and inner axis of an array on either side."""
    return [
        spans(each) for each in (*chunks[: index_map.axis], *chunks[len(chunks) - len(index_map.inner) :])
    ]


def with_rows(per_axis: Sequence[Sequence[range]], axis: int, rows: Sequence[tuple[int, ...]]) -> Chunks:
    """The chunks of an array with these blocks of columns, given those of its row axes."""
    columns = [tuple(map(len, each)) for each in per_axis]
    return (*columns[:axis], *rows, *columns[axis:])


def local_index_map(
    index_map: IndexMap, columns: Sequence[range], count: int, source: End, target: End
) -> IndexMap:
    sizes = tuple(map(len, columns))
    outer, inner = sizes[: index_map.axis], sizes[index_map.axis :]
    return IndexMap((count,), source, target, outer, inner, head_axes=index_map.head_axes)


def local_weights(index_map: IndexMap, columns: Sequence[range], route: Route) -> Route:
    """A route with the weights of just those heads that a block of columns has."""
    if "weights" not in route:
        return route
    heads = (slice(span.start, span.stop) for span in columns[index_map.axis :][: index_map.head_axes])
    return route | {"weights": route["weights"][:, *heads]}


def distinct(rows: Array) -> Array:
    """The rows that are not skipped, ascending and each once. Sorting beats `np.unique`'s hash table."""
    rows = np.sort(rows)
    once: Array = rows[np.diff(rows, prepend=-1) > 0]
    return once


def as_bags(
    index_map: IndexMap, columns: Sequence[range], span: range, route: Route, shard: Array
) -> tuple[Route, IndexMap]:
    """The links of a route, sorted by target, that end in `span`: a bag, with "offsets", for each target."""
    first, last = np.searchsorted(route["target"], (span.start, span.stop))
    route = {name: each[first:last] for name, each in route.items()}
    starts = np.flatnonzero(np.diff(route["target"], prepend=-1))
    ends = Ids("row", INT64, shard.shape[index_map.axis], "skip"), Bags(len(starts), INT64)
    local = local_index_map(index_map, columns, int(last - first), *ends)
    return route | {"offsets": np.append(starts, last - first)}, local


def local_numbers(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The operands that hold link numbers, for a problem with just the links in "number"."""
    names = arrays.keys() & {"winners", "lower", "upper"}
    return {name: _local_winners(arrays[name], arrays["number"]) for name in names}


def _local_winners(winners: Array, numbers: Array) -> Array:
    """Link numbers as places among `numbers`, with -1 for links that are elsewhere."""
    if not numbers.size:
        return np.full_like(winners, -1)
    by_number = np.argsort(numbers, kind="stable")
    places = by_number.take(np.searchsorted(numbers, winners, sorter=by_number), mode="clip")
    return np.where(numbers[places] == winners, places, -1).astype(winners.dtype)


def _checked_offsets(index_map: IndexMap, offsets: Array) -> Array:
    bags = index_map.source if isinstance(index_map.source, Bags) else index_map.target
    check_links(replace(index_map, source=Identity(), target=bags), {"offsets": offsets})
    return offsets.astype(np.int64)


def _route(index_map: IndexMap, span: range, arrays: dict[str, Array]) -> Route:
    each = math.prod(index_map.shape[1:])
    route = {"number": np.arange(span.start * each, span.stop * each)}
    for side, end in (("source", index_map.source), ("target", index_map.target)):
        if isinstance(end, Ids):
            check_links(replace(index_map, source=end, target=Identity()), arrays, first=span.start)
            route[side] = named_rows(arrays[end.name].ravel(), end)
        elif isinstance(end, Identity):
            route[side] = route["number"]
        elif end.dtype is None:
            route[side] = route["number"] // max(each, 1)
        else:
            route[side] = np.searchsorted(arrays["offsets"], route["number"], "right") - 1
    if "weights" in arrays:
        route["weights"] = arrays["weights"].reshape(len(route["number"]), *index_map.heads)
    return route
