"""A window problem as a loop nest in memory order, and the geometry of one dimension as emitted code."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from poolkit.arrays.layout import memory_order
from poolkit.backends.gpu.codegen.builder import Builder, index_type, split
from poolkit.backends.gpu.codegen.emitter import Condition
from poolkit.backends.gpu.codegen.views import ViewLayout, layout_of
from poolkit.backends.gpu.program import GpuProgram, Setting
from poolkit.formulas.axes import AxisSignature, AxisValues, chord_overlap
from poolkit.formulas.emitter import I64, TRUTH, U32, ScalarType, Value, storage
from poolkit.spec.axis import Axis
from poolkit.spec.footprint import Footprint, chords
from poolkit.spec.nest import Dim, merged_dims, unpooled
from poolkit.spec.sizes import round_up
from poolkit.spec.window import WindowProblem

LONGEST_UNROLLED = 128


@dataclass(frozen=True)
class Dimension:
    axis: Axis  # what this pass does; the identity if it pools nothing here
    pooled: Axis | None = None  # what the whole problem does, if it pools here
    number: int = -1  # its place among the pooled axes, which orders ties
    tap_step: int = 0  # what one tap adds to a tap number

    @property
    def is_idle(self) -> bool:
        return self.axis == unpooled(self.axis.size)


@dataclass(frozen=True)
class Space:
    dimensions: tuple[Dimension, ...]  # outermost first
    layouts: Mapping[str, ViewLayout]
    footprint: Footprint | None = None

    @classmethod
    def of(cls, problem: WindowProblem, setting: Setting, leader: str) -> Space:
        """Dimensions follow the memory of the operand `leader`, and neighbours join where they can."""
        geometry, spread = problem.geometry, problem.spread(setting.strides)
        windows, dims = dict(zip(geometry.axes, geometry.windows, strict=True)), []
        for number in memory_order(geometry.shape, spread[leader]):
            axis = windows.get(number, unpooled(geometry.shape[number]))
            own = {name: steps[number] for name, steps in spread.items()}
            dims.append(Dim(axis, number if number in windows else None, own))
        nest = merged_dims(dims, keeps_tap_order=True) or (Dim(unpooled(1), None, dict.fromkeys(spread, 0)),)
        layouts = {
            name: layout_of(name, storage(spec.dtype), [dim.strides[name] for dim in nest], setting)
            for name, spec in {**problem.inputs, **problem.outputs}.items()
        }
        return cls(tuple(_dimension(dim, nest) for dim in nest), layouts, geometry.footprint)

    @property
    def axes(self) -> list[Axis]:
        return [dimension.axis for dimension in self.dimensions]

    @property
    def active(self) -> list[int]:
        """The dimensions that this pass pools, in the order of the array's axes."""
        pooling = [d for d, dimension in enumerate(self.dimensions) if not dimension.is_idle]
        return sorted(pooling, key=lambda d: self.dimensions[d].number)

    @property
    def pooled(self) -> list[int]:
        """The dimensions that the whole problem pools, in the same order."""
        pooling = [d for d, dimension in enumerate(self.dimensions) if dimension.pooled]
        return sorted(pooling, key=lambda d: self.dimensions[d].number)

    def select(self, names: Sequence[str]) -> dict[str, ViewLayout]:
        return {name: self.layouts[name] for name in names}

    def with_axes(self, axes: Sequence[Axis]) -> Space:
        dimensions = (replace(old, axis=axis) for old, axis in zip(self.dimensions, axes, strict=True))
        return replace(self, dimensions=tuple(dimensions))

    def passes(
        self, program: GpuProgram, order: Sequence[int], types: Sequence[ScalarType], *, backward: bool
    ) -> Iterator[tuple[int, Space, list[str]]]:
        """Each dimension in `order`, a pass along it, and the temporaries which all but the last write."""
        space, shape = self, [axis.outputs if backward else axis.size for axis in self.axes]
        for d in order:
            axis = self.dimensions[d].axis
            shape[d] = axis.size if backward else axis.outputs
            space, names = space.with_temporaries(program, types if d != order[-1] else (), shape)
            axes = [axis if n == d else unpooled(size) for n, size in enumerate(shape)]
            yield d, space.with_axes(axes), names

    def with_temporaries(
        self, program: GpuProgram, types: Sequence[ScalarType], shape: Sequence[int]
    ) -> tuple[Space, list[str]]:
        """This space with a new array for each type. Long rows are padded, to keep them aligned.

        Strides are never symbolic: inner dimensions have room for their planned sizes.
        """
        padded = [*shape[:-1], round_up(shape[-1], 4) if shape[-1] > 8 else shape[-1]]
        steps = [int(math.prod(padded[d + 1 :])) * (size > 1) for d, size in enumerate(shape)]
        added, elements = {}, padded[0] * int(math.prod(padded[1:]))
        for ty in types:
            name = program.temporary("part", elements * ty.size)
            added[name] = ViewLayout(ty, tuple(step * ty.size for step in steps))
        return replace(self, layouts={**self.layouts, **added}), list(added)

    def index(self, *counts: int) -> ScalarType:
        """The type that holds `counts` and every position that geometry computes."""
        axes = [axis for d in self.dimensions for axis in (d.axis, d.pooled) if axis]
        reaches = [
            (a.size + 1) * (a.outputs + 1)
            if a.adaptive
            else a.size + abs(a.before) + abs(a.after) + a.extent + a.dilation + a.outputs * a.stride
            for a in axes
        ]
        periods = [2 * axis.size for axis in axes if axis.repeats]
        taps = math.prod(d.pooled.window for d in self.dimensions if d.pooled)
        return index_type(*counts, *reaches, *periods, taps)


def _dimension(dim: Dim, nest: Sequence[Dim]) -> Dimension:
    if dim.rank is None:
        return Dimension(dim.axis)
    later = [each.axis for each in nest if each.rank is not None and each.rank > dim.rank]
    return Dimension(dim.axis, dim.axis, dim.rank, math.prod(axis.window for axis in later))


def axis_values(k: Builder, axis: Axis, *, unrolled: bool = False) -> AxisValues:
    """A kernel that has `unrolled` the windows has their shape in its text; for any other it is arguments."""
    signature = AxisSignature.of(axis, LONGEST_UNROLLED if unrolled else 1)
    return AxisValues(k, signature, k.index, lambda name: k.size(getattr(axis, name)))


def in_footprint(k: Builder, footprint: Footprint | None, tap: Value | int) -> Condition:
    """Any number is safe to ask about."""
    if footprint is None:
        return True
    if isinstance(tap, int):
        return footprint.cells[tap] != 0
    bits = np.packbits(footprint.mask, bitorder="little").tobytes()
    table = k.table(np.frombuffer(bits + bytes(-len(bits) % 4), "<u4").tolist())
    number = k.minimum(tap.to(U32), len(footprint.cells) - 1)
    return ((table(number >> 5) >> (number & 31)) & 1).ne(0)


class Windows:
    """The whole problem's windows, each known by its output's coordinates in a space."""

    def __init__(self, k: Builder, space: Space, *, unrolled: bool = False) -> None:
        self.k = k
        axes = {d: axis for d in space.pooled if (axis := space.dimensions[d].pooled)}
        self.axes = {d: axis_values(k, axis, unrolled=unrolled) for d, axis in axes.items()}
        shape = [axis.window for axis in axes.values()]
        self._chords = chords(space.footprint.mask.reshape(shape)) if space.footprint else None
        self._flat_type = I64 if k.index == I64 else index_type(math.prod(a.size for a in axes.values()))

    def count(self, outputs: Sequence[Value], which: str) -> Value:
        if self._chords is not None:
            return self._count_by_chords([axis.taps(outputs[d], which) for d, axis in self.axes.items()])
        count = self.k.fixed(1)
        for d, axis in self.axes.items():
            count = axis.count(outputs[d], which) * count
        return count

    def _count_by_chords(self, ranges: Sequence[tuple[Value, Value]]) -> Value:
        assert self._chords is not None
        k, (length, width), table = self.k, self._chords.shape, self.k.table(self._chords.ravel().tolist())
        sides = zip(ranges, self.axes.values(), strict=True)
        total = k.variable(k.fixed(int(self._chords[:, -1].sum())))
        with k.when(functools.reduce(operator.or_, (last - first < a.window for (first, last), a in sides))):
            total.set(0)
            with k.loop(0, k.fixed(length)) as number:
                chord = [k.as_index(table(number * width + column)) for column in range(width)]
                total.set(total.get() + chord_overlap(k, chord, ranges))
        return total.get()

    def first_tap(self, outputs: Sequence[Value]) -> Value:
        """The number of the first tap that holds an element."""
        number = self.k.fixed(0)
        for d, axis in self.axes.items():
            number = number * axis.window + axis.taps(outputs[d])[0]
        return number

    def _positions(self, outputs: Sequence[Value], tap_number: Value) -> list[tuple[AxisValues, Value]]:
        rest = tap_number.to(self.k.index)
        positions: list[tuple[AxisValues, Value]] = []
        for d, axis in reversed(self.axes.items()):
            rest, tap = split(rest, axis.window) if len(positions) < len(self.axes) - 1 else (rest, rest)
            positions.insert(0, (axis, axis.start(outputs[d]) + tap * axis.dilation))
        return positions

    def is_within(self, outputs: Sequence[Value], tap_number: Value, which: str) -> Value:
        """Whether a tap lies within `AxisValues.bounds` along every axis."""
        sides = ((position, *axis.bounds(which)) for axis, position in self._positions(outputs, tap_number))
        truths = ((position >= low) & (position < high) for position, low, high in sides)
        return functools.reduce(operator.and_, truths, self.k.constant(True, TRUTH))

    def locate(self, outputs: Sequence[Value], tap_number: Value) -> Value:
        """The flat index of the element that a tap reads."""
        flat = self.k.constant(0, self._flat_type)
        for axis, position in self._positions(outputs, tap_number):
            flat = flat * axis.size.to(flat.type) + axis.source(position).to(flat.type)
        return flat
