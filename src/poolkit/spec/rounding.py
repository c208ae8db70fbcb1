"""Lets problems that differ only a little in their counts, or in their scale, share one plan.

Training brings a new number of ids on every step, and a plan takes longer to make than a small call to run.
So plans are made for counts that are rounded up, and kernels get the true ones with each launch.
"""

from __future__ import annotations

from dataclasses import replace

from poolkit.spec.dtypes import INT64
from poolkit.spec.index_map import End, Identity, IndexMap
from poolkit.spec.table import Dot, GatherScatter

_KEPT_BITS = 4  # eight sizes between powers of two, so at most an eighth of a plan's tasks are idle
EXACT_FROM = 1 << 30  # rounding must not call for a wider type of link number


def rounded(problem: GatherScatter | Dot) -> GatherScatter | Dot:
    """A problem with the same kernels, and room for this one."""
    return replace(
        problem, index_map=_rounded_index_map(problem.index_map), scale=typical_scale(problem.scale)
    )


def _rounded_index_map(index_map: IndexMap) -> IndexMap:
    """Only the first axis of the links may grow, since the others take part in addresses."""
    if max(index_map.count, index_map.rows("source"), index_map.rows("target")) >= EXACT_FROM:
        return index_map
    shape = (*map(round_up, index_map.shape[:1]), *index_map.shape[1:])
    source, target = _rounded_end(index_map.source), _rounded_end(index_map.target)
    return IndexMap(shape, source, target, index_map.outer, index_map.inner, index_map.batch)


def _rounded_end(end: End) -> End:
    return end if isinstance(end, Identity) else replace(end, rows=round_up(end.rows))


def round_up(count: int) -> int:
    step = 1 << max(count.bit_length() - _KEPT_BITS, 0)
    return (count + step - 1) & -step


def typical_scale(scale: float) -> float:
    """One of the scales that lead to the same arithmetic."""
    if scale % 1 != 0 or abs(scale) > INT64.highest:
        return 0.5
    return 1 if scale == 1 else 2 if scale >= 0 else -2
