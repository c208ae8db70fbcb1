"""The elements that one thread's tile touches, moved between memory and registers in the widest pieces."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import Condition, both
from poolkit.backends.gpu.codegen.memory import DevicePointer, alignment_of
from poolkit.backends.gpu.codegen.symbolic import Symbolic
from poolkit.backends.gpu.codegen.views import View
from poolkit.formulas.emitter import Value
from poolkit.formulas.windows import source_position
from poolkit.spec.axis import REPEATING, Edge
from poolkit.spec.sizes import ceil_div

Offsets = tuple[int, ...]  # one for each dimension
PatchValues = dict[Offsets, dict[str, Value]]  # each place's element of every operand


@dataclass(frozen=True)
class Reach:
    """Along one dimension, tile n of `tiles` touches the positions n * step + offsets."""

    tiles: int
    step: int
    offsets: tuple[int, ...]  # ascending
    size: int
    edge: Edge = "omit"
    end: int = 0  # if it `repeats`: where the padding ends

    @property
    def repeats(self) -> bool:
        return self.edge in REPEATING

    @classmethod
    def own(cls, size: int, tile: int) -> Reach:
        """That of the elements which tiles write."""
        return cls(ceil_div(size, tile), tile, tuple(range(tile)), size)

    def may_be_short(self, offset: int) -> bool:
        if isinstance(self.size, Symbolic):  # an idle dimension, which may end anywhere in its last tile
            return offset > 0
        return (self.tiles - 1) * self.step + offset >= (self.end if self.repeats else self.size)


class Patch:
    """Reaches, placed at one thread's tile. Only the tests that some tile can fail are emitted."""

    def __init__(self, k: Builder, footprints: Sequence[Reach], tile: Sequence[Value]) -> None:
        self.k, self.footprints, self.tile = k, footprints, tile
        self._size = functools.cache(lambda dimension, name: k.size(getattr(footprints[dimension], name)))

    def position(self, dimension: int, offset: int) -> Value:
        return self.tile[dimension] * self.footprints[dimension].step + offset

    def coordinates(self, offsets: Offsets) -> list[Value]:
        return [self.position(dimension, offset) for dimension, offset in enumerate(offsets)]

    def _is_on(self, dimension: int, offset: int) -> Condition:
        footprint = self.footprints[dimension]
        is_plain = not footprint.repeats
        conditions = []
        if offset < 0 and is_plain:
            conditions.append(self.tile[dimension] >= -(offset // footprint.step))
        if footprint.may_be_short(offset):
            end = "size" if is_plain else "end"
            conditions.append(self.position(dimension, offset) < self._size(dimension, end))
        return both(*conditions)

    def is_present(self, offsets: Offsets) -> Condition:
        return both(*itertools.starmap(self._is_on, enumerate(offsets)))

    def _pointer(self, view: View, offsets: Offsets) -> DevicePointer:
        coordinates, scales = list(self.tile), [footprint.step for footprint in self.footprints]
        for d, footprint in enumerate(self.footprints):
            if footprint.repeats:
                coordinates[d] = source_position(
                    self.k, footprint.edge, self.position(d, offsets[d]), self._size(d, "size")
                )
                scales[d] = 1
        pointer = view.at(coordinates, scales)
        for d, footprint in enumerate(self.footprints):
            if not footprint.repeats and offsets[d]:
                pointer = pointer.at(offsets[d], view.stride(d))
        return pointer

    def _runs(self, view: View) -> Iterator[tuple[list[Offsets], DevicePointer, Condition, bool]]:
        """Each aligned run along the last dimension that holds something needed.

        Yields its places, its address, whether all are there, and whether the data can end inside it, so that
        it needs narrow accesses too.
        """
        *outer, last = self.footprints
        widest = max(alignment_of(last.step * view.type.size) // view.type.size, 1)
        width = 1 if last.repeats else min(view.layout.vector, widest)
        runs = []
        for _, group in itertools.groupby(last.offsets, lambda offset: offset // width):
            first, *others = group
            length = 1 << ((first ^ others[-1]).bit_length() if others else 0)
            runs.append(range(first // length * length, first // length * length + length))
        for row, run in itertools.product(itertools.product(*(each.offsets for each in outer)), runs):
            places = [(*row, offset) for offset in run]
            is_ragged = last.size % len(run) != 0 and last.may_be_short(run[-1])
            pointer = self._pointer(view, places[0])
            yield places, pointer, self.is_present(places[-1 if is_ragged else 0]), is_ragged

    def _read(self, view: View, filler: float) -> dict[Offsets, Value]:
        values: dict[Offsets, Value] = {}
        for places, pointer, whole, is_ragged in self._runs(view):
            loaded = pointer.load_run(view.type, len(places), when=whole, otherwise=filler)
            if is_ragged and isinstance(whole, Value):
                for lane, place in enumerate(places[:-1]):
                    alone = both(self.is_present(place), ~whole)
                    single = pointer.at(lane, view.type.size).load(view.type, when=alone, otherwise=filler)
                    loaded[lane] = self.k.select(whole, loaded[lane], single)
            values |= dict(zip(places, loaded, strict=True))
        return values

    def read_all(self, views: Mapping[str, View], names: Sequence[str], filler: float = 0) -> PatchValues:
        """Where it is absent, the first operand reads as `filler`, and the others as zero."""
        loaded = {name: self._read(views[name], 0 if number else filler) for number, name in enumerate(names)}
        return {place: {name: values[place] for name, values in loaded.items()} for place in self}

    def write_all(self, views: Mapping[str, View], results: PatchValues) -> None:
        for name, view in views.items():
            for places, pointer, whole, is_ragged in self._runs(view):
                pointer.store_run([results[place][name] for place in places], when=whole)
                if is_ragged and isinstance(whole, Value):
                    for lane, place in enumerate(places[:-1]):
                        alone = both(self.is_present(place), ~whole)
                        pointer.at(lane, view.type.size).store(results[place][name], when=alone)

    def __iter__(self) -> Iterator[Offsets]:
        return itertools.product(*(footprint.offsets for footprint in self.footprints))
