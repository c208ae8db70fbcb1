"""Reductions of part of a window or a bag, and how two of them combine."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from poolkit.frameworks.dask.graph import Array, solve
from poolkit.spec.problem import Problem
from poolkit.spec.reduction import Partial, ReductionTraits

_HUGE = 2**62  # two integers below this add up within 64 bits


def solve_partial(problem: Problem, arrays: Mapping[str, Array], *, is_sum: bool) -> dict[str, Array]:
    """Like `solve`, but an integer sum that may have saturated is redone in halves, as Python integers."""
    partial = solve(problem, arrays)
    x = arrays["x"]
    if is_sum and x.itemsize == 8 and _is_huge(partial["out"]):
        high, low = (solve(problem, {**arrays, "x": half})["out"] for half in (x >> 32, x & (2**32 - 1)))
        partial["out"] = (high.astype(object) << 32) + low.astype(object)
    return partial


def combine(reduction: type[ReductionTraits], a: Partial, b: Partial) -> Partial:
    """Of a sum or a selection. The latter needs all of `a` to come before `b`, unless it has "rank": its
    winner's place in the order of the whole reduction (-1 for none). Then it may have "indices" too."""
    with np.errstate(all="ignore"):
        if "rank" in a:
            wins = _beats(reduction, b, a)
            return {n: a[n] + b[n] if n == "counts" else np.where(wins, b[n], a[n]) for n in a}
        return {n: _values(reduction, a[n], b[n]) if n == "out" else a[n] + b[n] for n in a}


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
