"""Loop nests over strided operands, in the fewest loops that the strides allow (axis coalescing)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from poolkit.spec.axis import Axis

Spacing = Literal["dense", "repeated", "strided"]  # of an operand's elements along the innermost loop


class StridedLoop(NamedTuple):
    size: int
    strides: Mapping[str, int]  # in bytes, by operand


@dataclass(frozen=True)
class Dim:
    """A loop of a window problem."""

    axis: Axis
    rank: int | None  # the place of a pooled axis in row-major order; None for any other
    strides: Mapping[str, int]


def unpooled(size: int) -> Axis:
    return Axis(size, 1, 1, size)


def _runs_on(outer: StridedLoop | Dim, inner: StridedLoop | Dim, size: int) -> bool:
    return all(outer.strides[name] == size * step for name, step in inner.strides.items())


def merged_loops(loops: Iterable[StridedLoop]) -> list[StridedLoop]:
    """The same walk, outermost first."""
    merged: list[StridedLoop] = []
    for loop in loops:
        if loop.size == 0:
            return [loop]
        if loop.size > 1:
            if merged and _runs_on(merged[-1], loop, loop.size):
                loop = StridedLoop(merged.pop().size * loop.size, loop.strides)
            merged.append(loop)
    return merged


def merged_dims(dims: Iterable[Dim], *, keeps_tap_order: bool) -> tuple[Dim, ...]:
    """Neighbours become one if both are unpooled, or both pooled whole. Ranks then count from 0."""
    merged: list[Dim] = []
    for dim in _ranked([dim for dim in dims if not (dim.axis.is_identity and dim.axis.size == 1)]):
        if merged and _runs_on(outer := merged[-1], dim, dim.axis.size):
            size = outer.axis.size * dim.axis.size
            if outer.rank is None and dim.rank is None:
                merged[-1] = replace(dim, axis=unpooled(size))
                continue
            are_whole = all(each.rank is not None and each.axis.is_whole for each in (outer, dim))
            if size and are_whole and (dim.rank == (outer.rank or 0) + 1 or not keeps_tap_order):
                merged[-1] = replace(dim, axis=Axis.whole(size))
                continue
        merged.append(dim)
    return _ranked(merged)


def _ranked(dims: list[Dim]) -> tuple[Dim, ...]:
    ranks = sorted(dim.rank for dim in dims if dim.rank is not None)
    return tuple(dim if dim.rank is None else replace(dim, rank=ranks.index(dim.rank)) for dim in dims)
