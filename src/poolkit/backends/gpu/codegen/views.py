"""An operand as a kernel addresses it: a pointer, and a byte stride for each dimension of the loop nest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import Condition
from poolkit.backends.gpu.codegen.memory import DevicePointer, Stride, alignment_of
from poolkit.backends.gpu.program import VECTOR_BYTES, Setting
from poolkit.formulas.emitter import I32, ScalarType, Value


@dataclass(frozen=True)
class ViewLayout:
    type: ScalarType
    strides: tuple[int, ...]
    alignment: int = VECTOR_BYTES  # of the first element

    @property
    def vector(self) -> int:
        """How many neighbours along the last dimension one access can take, at the start of any row."""
        if self.strides[-1] != self.type.size:
            return 1
        return max(alignment_of(self.alignment, *self.strides[:-1]) // self.type.size, 1)


Layouts = Mapping[str, ViewLayout]


def layout_of(name: str, ty: ScalarType, strides: Sequence[int], setting: Setting) -> ViewLayout:
    return ViewLayout(ty, tuple(strides), setting.alignment(name))


class View:
    def __init__(
        self, k: Builder, layout: ViewLayout, pointer: DevicePointer, origin: Value | None = None
    ) -> None:
        """A copy in shared memory has an `origin`: the byte of the whole operand that it starts with."""
        self.k, self.layout, self.type = k, layout, layout.type
        self._pointer, self._origin = pointer, origin
        self._strides: dict[tuple[int, int], Stride] = {}

    def stride(self, dimension: int, scale: int = 1) -> Stride:
        if (dimension, scale) not in self._strides:
            step = self.layout.strides[dimension]
            fixed = Stride(step * scale, alignment_of(step * scale))
            self._strides[dimension, scale] = fixed if 0 <= step <= 8 else self.k.stride(step * scale)
        return self._strides[dimension, scale]

    def at(self, coordinates: Sequence[Value], scales: Sequence[int] | None = None) -> DevicePointer:
        """The element at `coordinates[d] * scales[d]`. Scales come apart because they raise alignment."""
        strides = [self.stride(d, scale) for d, scale in enumerate(scales or [1] * len(coordinates))]
        if self._origin is None:
            pointer = self._pointer
            for coordinate, stride in zip(coordinates, strides, strict=True):
                pointer = pointer.at(coordinate, stride)
            return pointer
        offset = -self._origin
        for coordinate, stride in zip(coordinates, strides, strict=True):
            offset += coordinate.to(I32) * stride.bytes
        return self._pointer.at(offset, Stride(1, alignment_of(*(stride.alignment for stride in strides))))

    def read(
        self, pointer: DevicePointer, lanes: int, *, when: Condition = True, otherwise: float = 0
    ) -> list[Value]:
        """Neighbours along the last dimension."""
        step = self.layout.strides[-1]
        if step == self.type.size:
            return pointer.load_run(self.type, lanes, when=when, otherwise=otherwise)
        if step == 0:
            return [pointer.load(self.type, when=when, otherwise=otherwise)] * lanes
        places = (pointer.at(lane, self.stride(-1)) for lane in range(lanes))
        return [place.load(self.type, when=when, otherwise=otherwise) for place in places]

    def write(self, pointer: DevicePointer, values: Sequence[Value], *, when: Condition = True) -> None:
        if self.layout.strides[-1] == self.type.size:
            pointer.store_run(values, when=when)
        else:
            for lane, value in enumerate(values):
                pointer.at(lane, self.stride(-1)).store(value, when=when)


def read_lanes(
    views: Mapping[str, View], coordinates: Sequence[Value], lanes: int, when: Condition = True
) -> list[dict[str, Value]]:
    """For each lane of one vector, its element of every view. The last coordinate counts vectors."""
    scales = [1] * (len(coordinates) - 1) + [lanes]
    loaded = {name: view.read(view.at(coordinates, scales), lanes, when=when) for name, view in views.items()}
    return [{name: values[lane] for name, values in loaded.items()} for lane in range(lanes)]


def write_lanes(
    views: Mapping[str, View], coordinates: Sequence[Value], lanes: Sequence[Mapping[str, Value]]
) -> None:
    for name, view in views.items():
        pointer = view.at(coordinates, [1] * (len(coordinates) - 1) + [len(lanes)])
        view.write(pointer, [lane[name] for lane in lanes])


def open_views(k: Builder, layouts: Layouts, *, writable: bool = False) -> dict[str, View]:
    return {name: View(k, layout, k.buffer(name, writable=writable)) for name, layout in layouts.items()}
