"""A window problem as a loop nest in memory order, and the geometry of one dimension as emitted code."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from poolkit.arrays.layout import memory_order
from poolkit.backends.gpu.codegen.builder import Builder, index_type, split
from poolkit.backends.gpu.codegen.views import ViewLayout, layout_of
from poolkit.backends.gpu.program import GpuProgram, Setting
from poolkit.formulas.axes import AxisSignature, AxisValues
from poolkit.formulas.emitter import I64, ScalarType, Value, storage
from poolkit.spec.axis import Axis
from poolkit.spec.nest import Dim, merged_dims, unpooled
from poolkit.spec.sizes import ceil_div
from poolkit.spec.window import WindowProblem

LONGEST_UNROLLED = 128


@dataclass(frozen=True)
class Dimension:
    axis: Axis  # what this pass does; the identity if it pools nothing here
    pooled: Axis | None = None  # what the whole problem does, if it pools here
    number: int = -1  # its place among the pooled axes, which orders ties
    tap_step: int = 0  # what one tap adds to a tap number
    flat_step: int = 0  # what one element adds to a flat index

    @property
    def is_idle(self) -> bool:
        return self.axis == unpooled(self.axis.size)


@dataclass(frozen=True)
class Space:
    dimensions: tuple[Dimension, ...]  # outermost first
    layouts: Mapping[str, ViewLayout]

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
        return cls(tuple(_dimension(dim, nest) for dim in nest), layouts)

    @property
    def axes(self) -> list[Axis]:
        return [dimension.axis for dimension in self.dimensions]

    @property
    def active(self) -> list[int]:
        """The dimensions that this pass pools, in the order of the array's axes."""
        pooling = [d for d, dimension in enumerate(self.dimensions) if not dimension.is_idle]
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
        padded = [*shape[:-1], ceil_div(shape[-1], 4) * 4 if shape[-1] > 8 else shape[-1]]
        steps = [int(math.prod(padded[d + 1 :])) * (size > 1) for d, size in enumerate(shape)]
        added = {
            program.temporary("part", padded[0] * int(math.prod(padded[1:])) * ty.size): ViewLayout(
                ty, tuple(s * ty.size for s in steps)
            )
            for ty in types
        }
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
        periods = [2 * axis.size for axis in axes if axis.edge != "omit"]
        taps = math.prod(d.pooled.window for d in self.dimensions if d.pooled)
        return index_type(*counts, *reaches, *periods, taps)


def _dimension(dim: Dim, nest: Sequence[Dim]) -> Dimension:
    if dim.rank is None:
        return Dimension(dim.axis)
    later = [each.axis for each in nest if each.rank is not None and each.rank > dim.rank]
    steps = math.prod(axis.window for axis in later), math.prod(axis.size for axis in later)
    return Dimension(dim.axis, dim.axis, dim.rank, *steps)


def axis_values(k: Builder, axis: Axis, *, unrolled: bool = False) -> AxisValues:
    """A kernel that has `unrolled` the windows has their shape in its text; for any other it is arguments."""
    signature = AxisSignature.of(axis, LONGEST_UNROLLED if unrolled else 1)
    return AxisValues(k, signature, k.index, lambda name: k.size(getattr(axis, name)))


class Windows:
    """The whole problem's windows, each known by its output's coordinates in a space."""

    def __init__(self, k: Builder, space: Space, *, unrolled: bool = False) -> None:
        self.k = k
        pooled = sorted((dim.number, d) for d, dim in enumerate(space.dimensions) if dim.pooled)
        axes = {d: axis for _, d in pooled if (axis := space.dimensions[d].pooled)}
        self.axes = {d: axis_values(k, axis, unrolled=unrolled) for d, axis in axes.items()}
        self._flat_type = (
            I64 if k.index == I64 else index_type(math.prod(axis.size for axis in axes.values()))
        )

    def count(self, outputs: Sequence[Value], which: str) -> Value:
        count = self.k.fixed(1)
        for d, axis in self.axes.items():
            count = axis.count(outputs[d], which) * count
        return count

    def first_tap(self, outputs: Sequence[Value]) -> Value:
        """The number of the first tap that holds an element."""
        number = self.k.fixed(0)
        for d, axis in self.axes.items():
            number = number * axis.window + axis.taps(outputs[d])[0]
        return number

    def locate(self, outputs: Sequence[Value], tap_number: Value) -> Value:
        """The flat index of the element that a tap reads."""
        rest = tap_number.to(self.k.index)
        positions: list[Value] = []
        for d, axis in reversed(self.axes.items()):
            rest, tap = split(rest, axis.window) if len(positions) < len(self.axes) - 1 else (rest, rest)
            positions.append(axis.source(axis.start(outputs[d]) + tap * axis.dilation))
        flat = self.k.constant(0, self._flat_type)
        for axis in self.axes.values():
            flat = flat * axis.size.to(flat.type) + positions.pop().to(flat.type)
        return flat
