"""Bags, segments and scatters.

Each shard of the source reduces its own links, and sends on one row for each target that they reach.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import List, Task

from poolkit.backends.reference.rounding import rounded
from poolkit.frameworks.dask import statistics
from poolkit.frameworks.dask.graph import Array, Chunks, Graph, Node, auto_chunks, blocks, named, solve, spans
from poolkit.frameworks.dask.partials import (
    Reduced,
    add,
    keeps_negative_zero,
    merge_rows,
    row_index,
    solve_partial,
    spread,
)
from poolkit.frameworks.dask.routing import (
    Route,
    Router,
    as_bags,
    column_spans,
    local_index_map,
    local_numbers,
    local_weights,
    with_rows,
)
from poolkit.spec.dtypes import INT64, dtype_of
from poolkit.spec.index_map import Bags, Identity, Ids
from poolkit.spec.table import GatherScatter


class Lane(NamedTuple):
    """Links that read one block of source rows, sorted by target."""

    route: Node
    rows: list[range]
    targets: Sequence[int]  # the blocks of target rows that they may reach


def folded(graph: Graph, problem: GatherScatter, arrays: Mapping[str, Any], wish: Chunks | None) -> list[Any]:
    index_map, axis = problem.index_map, problem.index_map.axis
    assert "means" not in problem.inputs  # only a tangent has them, and shards could not subtract them
    per_axis = column_spans(index_map, wish or arrays["x"].chunks)
    router = Router(graph, index_map, arrays)

    if _has_bag_a_row(problem):
        targets = router.spans
    else:
        fixed = {number: each for number, each in enumerate(with_rows(per_axis, axis, [()])) if each}
        targets = spans((wish or auto_chunks(problem.outputs["out"].shape, problem.result.size, fixed))[axis])
    lanes = list(_lanes(graph, problem, router, arrays["x"], len(targets)))

    def read(side: str, columns: Sequence[range], rows: Sequence[range]) -> Node:
        names = [name for name in arrays if problem.sides.get(name) == side]
        return named({name: router.read_rows(arrays[name], columns, rows) for name in names})

    steps: Any = (_fold_shard, merge_rows, _finish)
    fold, merge, finish = statistics.steps(problem) if problem.is_statistic else steps
    results = {}
    for index, columns in blocks(per_axis):
        shared = [read("target", columns, [span]) if _has_shares(problem) else named({}) for span in targets]
        partials: list[list[Node]] = [[] for _ in targets]
        for lane in lanes:
            sources = read("source", columns, lane.rows)
            for number in lane.targets:
                rows = Task(None, operator.or_, sources, shared[number])
                partials[number].append(graph.add(fold, problem, columns, targets[number], lane.route, rows))
        for number, span in enumerate(targets):
            whole = graph.merged(merge, problem, partials[number])
            block = (*index[:axis], number, *index[axis:])
            results[block] = graph.add(finish, problem, columns, span, whole, read("target", columns, [span]))

    cuts = [tuple(map(len, targets))]
    layouts = {
        name: (with_rows(per_axis, axis, cuts), spec.dtype.numpy) for name, spec in problem.outputs.items()
    }
    if problem.counts and problem.counts_per_row:
        layouts["counts"] = (with_rows([[range(1)]] * len(per_axis), axis, cuts), layouts["counts"][1])
    return graph.arrays(results, list(layouts.values()))


def _has_shares(problem: GatherScatter) -> bool:
    """A statistic's shares read both ends of a link at once, so shards apply the targets' factors too."""
    return any(factor.holds_elements for factor in problem.factors) or any(
        factor.statistic and factor.side == "target" for factor in problem.factors
    )


def _has_bag_a_row(problem: GatherScatter) -> bool:
    """Then each block of links makes one block of the result."""
    return isinstance(problem.index_map.target, Bags) and problem.index_map.target.dtype is None


def _lanes(graph: Graph, problem: GatherScatter, router: Router, x: Any, targets: int) -> Iterator[Lane]:
    routes = [router.route(span) for span in router.spans]
    reach = [[n] if _has_bag_a_row(problem) else range(targets) for n in range(len(routes))]
    if isinstance(problem.index_map.source, Identity):
        for route, span, reached in zip(routes, router.spans, reach, strict=True):
            yield Lane(graph.add(_links_of_shard, route, None), router.region(span), reached)
        return
    shards = router.shards(x, "source", router.spans)
    for shard in shards:
        own = [graph.add(_links_of_shard, route, shard) for route in routes]
        if len(shards) > 1 and targets > 1 and len(routes) > 1 and not _has_bag_a_row(problem):
            # Or there would be a task for every block of links, shard and block of targets.
            yield Lane(graph.add(_join_links, List(*own)), [shard], range(targets))
        else:
            yield from (Lane(route, [shard], reached) for route, reached in zip(own, reach, strict=True))


def _links_of_shard(route: Route, shard: range | None) -> Route:
    """Adds "row", the source's place in the shard. Without a shard, links have a row each."""
    if shard is None:
        rows, is_kept = np.arange(len(route["source"])), route["target"] >= 0
    else:
        rows = route["source"] - shard.start
        is_kept = (route["target"] >= 0) & (rows >= 0) & (rows < len(shard))
    return _join_links([{name: each[is_kept] for name, each in (route | {"row": rows}).items()}])


def _join_links(routes: Sequence[Route]) -> Route:
    order = np.argsort(np.concatenate([route["target"] for route in routes]), kind="stable")
    return {name: np.concatenate([route[name] for route in routes])[order] for name in routes[0]}


def _fold_shard(
    problem: GatherScatter, columns: Sequence[range], span: range, route: Route, rows: dict[str, Array]
) -> Reduced:
    route, index_map = as_bags(problem.index_map, columns, span, route, rows["x"])
    targets = route["target"][route["offsets"][:-1]]
    factors = tuple(each for each in problem.factors if each.side == "source" or _has_shares(problem))
    local = GatherScatter(
        index_map,
        "sum" if problem.reduction.divides else problem.op,
        problem.source,
        problem.compared if problem.selects else problem.arithmetic,
        problem.weights,
        problem.scale,
        skipna=problem.skipna,
        factors=factors,
        winners=problem.selects,
        counts=problem.counts or (not problem.selects and (problem.reduction.divides or problem.has_gaps)),
        divisor=problem.divisor,
    )
    arrays = local_weights(problem.index_map, columns, route) | rows
    for name in (each.name for each in factors if each.side == "target"):
        arrays[name] = rows[name][row_index(problem, targets - span.start)]
    arrays |= local_numbers(arrays)
    if keeps_negative_zero(problem):
        start = np.full(local.outputs["out"].shape, -0.0, local.result.numpy)
        partial = solve(replace(local, accumulates=True), arrays, start)
    else:
        partial = solve_partial(local, arrays, is_sum=not problem.selects)
    if "counts" in partial:
        partial["counts"] = partial["counts"].astype(problem.count_dtype.numpy, copy=False)
    if problem.selects:
        winners = partial.pop("winners")
        partial["rank"] = np.append(route["number"], -1).astype(problem.number_dtype.numpy)[winners]
        if problem.indices:
            partial["indices"] = np.append(route["source"], -1)[winners]
    return Reduced(targets, partial)


def _finish(
    problem: GatherScatter, columns: Sequence[range], span: range, whole: Reduced, own: dict[str, Array]
) -> list[Array]:
    """A last fold, with one link for each row that was reached, rounds once and meets the old contents."""
    values, targets = whole.partial["out"], whole.targets - span.start
    if problem.accumulates and not len(targets) and not problem.winners:
        return [own["out"].astype(problem.result.numpy, copy=False)]
    if problem.reduction.divides:
        counts = whole.partial["counts"]
        with np.errstate(all="ignore"):
            values = values.astype(np.float64) / np.where(counts == 0, 1, counts)
    old = own["out"].astype(problem.result.numpy) if problem.accumulates else None
    if values.dtype == object:  # no kernel takes these, so the old contents join them here
        if old is not None:
            values, old[row_index(problem, targets)] = add(values, old[row_index(problem, targets)]), 0
        values = rounded(values, problem.result)
    last = GatherScatter(
        local_index_map(
            problem.index_map, columns, len(targets), Identity(), Ids("target", INT64, len(span), "skip")
        ),
        "sum" if problem.reduction.divides else problem.op,
        dtype_of(values.dtype),
        problem.result,
        accumulates=problem.accumulates,
        fill=problem.fill,
        factors=tuple(
            factor for factor in problem.factors if factor.side == "target" and not _has_shares(problem)
        ),
        winners=problem.winners and problem.accumulates,
    )
    outputs = solve(last, own | {"x": values, "target": targets}, old)

    others = {name: each for name, each in whole.partial.items() if name != "out"}
    records = spread(problem, others, targets, len(span))
    if problem.has_gaps or problem.divisor == "weights":
        is_empty = records["rank"] < 0 if problem.selects else records["counts"] == 0
        np.copyto(outputs["out"], np.array(problem.fill, problem.result.numpy), where=is_empty)
    if problem.winners:
        records["winners"] = np.where(outputs.get("winners", 0) < 0, -1, records["rank"])
    return [outputs["out"], *(records[name] for name in list(problem.outputs)[1:])]
