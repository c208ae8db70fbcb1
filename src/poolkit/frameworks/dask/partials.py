"""Reductions of part of a window or a bag, and how two of them combine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolkit.formulas.table_statistics import Statistic
from poolkit.frameworks.dask.graph import Array, solve
from poolkit.frameworks.dask.routing import distinct
from poolkit.spec.problem import Problem
from poolkit.spec.reduction import Partial, ReductionTraits
from poolkit.spec.table import GatherScatter

_HUGE = 2**62  # two integers below this add up within 64 bits


class Reduced(NamedTuple):
    targets: Array  # ascending
    partial: Partial  # a row for each


def solve_partial(problem: Problem, arrays: Mapping[str, Array], *, is_sum: bool) -> dict[str, Array]:
    """Like `solve`, but an integer sum that may have saturated is redone in halves, as Python integers."""
    partial = solve(problem, arrays)
    x = arrays["x"]
    if is_sum and x.itemsize == 8 and _is_huge(partial["out"]):
        high, low = (solve(problem, {**arrays, "x": half})["out"] for half in (x >> 32, x & (2**32 - 1)))
        partial["out"] = (high.astype(object) << 32) + low.astype(object)
    return partial


def combine(reduction: type[ReductionTraits], a: Partial, b: Partial) -> Partial:
    """Of a statistic, a sum or a selection. The last needs all of `a` before `b`, unless it has "rank": its
    winner's place in the order of the whole reduction (-1 for none). Then it may have "indices" too."""
    with np.errstate(all="ignore"):
        if issubclass(reduction, Statistic):
            return reduction.join(a, b) | {"counts": a["counts"] + b["counts"]}
        if "rank" in a:
            wins = _beats(reduction, b, a)
            return {n: a[n] + b[n] if n == "counts" else np.where(wins, b[n], a[n]) for n in a}
        return {n: _values(reduction, a[n], b[n]) if n == "out" else a[n] + b[n] for n in a}


def merge_rows(problem: GatherScatter, parts: Sequence[Reduced]) -> Reduced:
    targets = distinct(np.concatenate([part.targets for part in parts]))
    total = spread(problem, parts[0].partial, np.searchsorted(targets, parts[0].targets), len(targets))
    for part in parts[1:]:
        rows = row_index(problem, np.searchsorted(targets, part.targets))
        old = {name: each[rows] for name, each in total.items()}
        for name, each in combine(problem.reduction, old, part.partial).items():
            total[name] = total[name].astype(each.dtype, copy=False)  # huge sums turn into Python integers
            total[name][rows] = each
    return Reduced(targets, total)


def spread(problem: GatherScatter, partial: Partial, places: Array, count: int) -> dict[str, Array]:
    """With its rows at these places among `count`. The others are those of no links."""
    axis, found = problem.index_map.axis, {}
    nothing = {"rank": -1, "indices": -1, "out": -0.0 if keeps_negative_zero(problem) else 0}
    for name, each in partial.items():
        shape = (*each.shape[:axis], count, *each.shape[axis + 1 :])
        found[name] = np.full(shape, nothing.get(name, 0), each.dtype)
        found[name][row_index(problem, places)] = each
    return found


def keeps_negative_zero(problem: GatherScatter) -> bool:
    """Then partial sums start at -0.0, the one number whose addition changes no old contents."""
    return problem.accumulates and not problem.selects and problem.arithmetic.is_float


def row_index(problem: GatherScatter, rows: Array) -> tuple[Any, ...]:
    return (*[slice(None)] * problem.index_map.axis, rows)


def _values(reduction: type[ReductionTraits], a: Array, b: Array) -> Array:
    if reduction.is_linear:
        return add(a, b)
    assert reduction.selects
    further: Array = (np.maximum if reduction.largest else np.minimum)(a, b)
    np.copyto(further, a, where=a == b)  # of two zeros, the first
    return further


def add(a: Array, b: Array) -> Array:
    total: Array = a.astype(object) + b if _is_huge(a) or _is_huge(b) else a + b
    return total


def _is_huge(values: Array) -> bool:
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return False
    return bool(values.max(initial=0) >= _HUGE or values.min(initial=0) <= -_HUGE)


def _beats(reduction: type[ReductionTraits], rival: Partial, holder: Partial) -> Array:
    new, old = rival["out"], holder["out"]
    wins: Array = rival["rank"] > holder["rank"]  # as the last NaN does, or the last to be set
    if not reduction.overwrites:
        further = new > old if reduction.largest else new < old
        wins = np.where(new != new, wins | (old == old), further | ((new == old) & ~wins))
    return (rival["rank"] >= 0) & ((holder["rank"] < 0) | wins)
