"""What `reducing` does in each shard, each merge and each block of the result, for a statistic.

A monoid's shards send on one row for each target. A median's must send the elements themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from poolkit.backends.reference.rounding import rounded
from poolkit.formulas.table_statistics import Statistic
from poolkit.frameworks.dask.graph import Array, solve
from poolkit.frameworks.dask.partials import Reduced, merge_rows, spread
from poolkit.frameworks.dask.routing import Route, as_bags, local_index_map
from poolkit.spec.dtypes import FLOAT64, INT64
from poolkit.spec.index_map import Identity, Ids
from poolkit.spec.table import GatherScatter

Rows = dict[str, Array]  # with "target", and perhaps "number", as flat arrays with an entry for each row


def steps(problem: GatherScatter) -> tuple[Callable[..., Any], ...]:
    if problem.reduction.is_monoid:
        return _summarise_shard, merge_rows, _conclude
    return _take_elements, _join_elements, _select


def _summarise_shard(
    problem: GatherScatter, columns: Sequence[range], span: range, route: Route, rows: Rows
) -> Reduced:
    route, index_map = as_bags(problem.index_map, columns, span, route, rows["x"])
    op = cast(Statistic, problem.reduction).partial_op
    local = replace(
        problem, index_map=index_map, op=op, result=FLOAT64, fill=0, ddof=0, counts=True, records=True
    )
    partial = solve(local, route | rows)
    partial["counts"] = partial["counts"].astype(np.int64)
    return Reduced(route["target"][route["offsets"][:-1]], partial)


def _conclude(
    problem: GatherScatter, columns: Sequence[range], span: range, merged: Reduced, _: Rows
) -> list[Array]:
    whole = spread(problem, merged.partial, merged.targets - span.start, len(span))
    with np.errstate(all="ignore"):
        found = whole | cast(Statistic, problem.reduction).joined(problem, whole)
        fill = np.array(problem.fill, problem.result.numpy)
        found["out"] = np.where(whole["counts"] == 0, fill, rounded(found["out"], problem.result))
        for name in problem.record_dtypes:
            found[name] = np.broadcast_to(found[name], found["out"].shape)
        return [found[name].astype(spec.dtype.numpy) for name, spec in problem.outputs.items()]


def _take_elements(
    problem: GatherScatter, columns: Sequence[range], span: range, route: Route, rows: Rows
) -> Rows:
    own = slice(*np.searchsorted(route["target"], (span.start, span.stop)))
    elements = {name: each.take(route["row"][own], problem.index_map.axis) for name, each in rows.items()}
    return elements | {name: route[name][own] for name in ("target", "number")}


def _join_elements(problem: GatherScatter, parts: Sequence[Rows]) -> Rows:
    axes = {name: problem.index_map.axis if name in problem.sides else 0 for name in parts[0]}
    return {name: np.concatenate([part[name] for part in parts], axis) for name, axis in axes.items()}


def _select(
    problem: GatherScatter, columns: Sequence[range], span: range, whole: Rows, _: Rows
) -> list[Array]:
    numbers, targets = whole["number"], whole["target"] - span.start
    arrays, source = whole | {"target": targets}, cast(Identity | Ids, Identity())
    if problem.records:  # equal elements rank in link order
        order = np.argsort(numbers)
        arrays |= {"row": order, "target": targets[order]}
        numbers, source = np.append(numbers[order], -1), Ids("row", INT64, len(order), "skip")
    target = Ids("target", INT64, len(span), "skip")
    found = solve(
        replace(problem, index_map=local_index_map(problem.index_map, columns, len(targets), source, target)),
        arrays,
    )
    found |= {name: numbers[found[name]] for name in problem.record_dtypes if problem.records}
    return [found[name].astype(spec.dtype.numpy, copy=False) for name, spec in problem.outputs.items()]
