"""Register tiling for small windows: a thread loads all that its outputs need, then reduces it unrolled."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from poolkit.backends.base import Declined
from poolkit.backends.gpu.program import Setting
from poolkit.backends.gpu.window.packed import Paired
from poolkit.backends.gpu.window.patches import Offsets, Patch, PatchValues, Reach
from poolkit.backends.gpu.window.schedule import MOST_REGISTERS, TileSchedule, schedule_tiles
from poolkit.backends.gpu.window.space import Space, Windows
from poolkit.backends.gpu.window.stages import Arithmetic, Method, SavedStates, Sink, Source
from poolkit.backends.gpu.window.tiling import ThreadTiling, Views
from poolkit.formulas.monoids import State

SHARES_FROM = 4  # taps; in a shorter window, prefixes and suffixes save nothing


@dataclass(frozen=True)
class Core:
    """Taps that every window of a tile holds, which earlier passes have reduced to one state a tile."""

    dimension: int
    taps: range  # as the tile's first window numbers them
    states: SavedStates


@dataclass(frozen=True)
class TilePass:
    space: Space
    method: Method
    source: Source
    sink: Sink
    core: Core | None = None
    packs: bool = False  # two windows may share a register

    def schedule(self, setting: Setting, run: tuple[int, int] | None = None) -> TileSchedule:
        """`run` is a dimension, with the number of outputs along it that a tile must have."""
        if any(axis.adaptive for axis in self.space.axes):
            raise Declined("adaptive windows differ in length")
        if run is None and any(axis.window > MOST_REGISTERS for axis in self.space.axes):
            raise Declined("a window does not fit in registers")
        smallest = [run[1] if run and run[0] == d else 1 for d in range(len(self.space.axes))]
        return schedule_tiles(self._tiling, smallest, setting, fixed=run[0] if run else None)

    def _tiling(self, tile: Sequence[int]) -> ThreadTiling:
        own, reach = [], []
        for d, (axis, length) in enumerate(zip(self.space.axes, tile, strict=True)):
            own.append(Reach.own(axis.outputs, length))
            spots = {spot for output in range(length) for spot in self.spots(d, output)}
            offsets = tuple(sorted(spot - axis.before for spot in spots))
            reach.append(
                Reach(own[-1].tiles, length * axis.stride, offsets, axis.size, axis.edge, axis.padded[1])
            )
        beside = [*self.sink.operands, *(self.core.states.operands if self.core else ())]
        return ThreadTiling(
            self.space, tuple(own), tuple(reach), self.source.operands, beside, self.sink.outputs
        )

    def spots(self, dimension: int, output: int) -> list[int]:
        """Where an output's taps outside the core lie, counted from the tile's first tap."""
        axis = self.space.axes[dimension]
        first, end = output * axis.stride, output * axis.stride + axis.extent
        if self.core and self.core.dimension == dimension:
            return [*range(first, self.core.taps.start), *range(self.core.taps.stop, end)]
        return list(range(first, end, axis.dilation))

    def emit(self, own: Patch, reach: Patch, read: Views, written: Views) -> None:
        a, windows = self.method.bind(own.k), Windows(own.k, self.space, unrolled=True)
        taps = reach.read_all(read, self.source.operands, self.source.filler(a))
        beside, cores = own.read_all(read, self.sink.operands), {}
        if self.core:
            footprints = list(own.footprints)
            footprints[self.core.dimension] = Reach.own(footprints[self.core.dimension].tiles, 1)
            cores = Patch(own.k, footprints, own.tile).read_all(read, self.core.states.operands)
        paired = Paired(a) if self.packs and own.footprints[-1].step % 2 == 0 else None
        taps = paired.taps(taps, self.space.axes[-1].stride) if paired else taps
        reducer = _Reducer(self, paired or a, reach, taps, cores)

        def window(at: Offsets) -> State:
            if paired:
                return paired.half(reducer.window((*at[:-1], at[-1] & ~1)), at[-1] & 1)
            return reducer.window(at)

        results = {
            at: self.sink.finish(a, window(at), beside[at].__getitem__, windows, own.coordinates(at))
            for at in own
        }
        own.write_all(written, results)


class _Reducer:
    """Reduces row by row. Taps are numbered from the tile's corner, so that windows have rows in common."""

    def __init__(
        self, tile_pass: TilePass, a: Arithmetic, reach: Patch, taps: PatchValues, cores: PatchValues
    ) -> None:
        self._pass, self._a, self._dimensions = tile_pass, a, tile_pass.space.dimensions
        self._reach, self._taps, self._cores = reach, taps, cores
        self._reduce = functools.cache(self._reduce_afresh)

    def window(self, output: Offsets) -> State:
        if footprint := self._pass.space.footprint:
            numbers = np.flatnonzero(footprint.mask).tolist()
            return functools.reduce(self._a.merge, (self._tap(output, number) for number in numbers))
        state = self._reduce(tuple(self._pass.space.active), output, 0)
        corner = sum(
            place * dimension.axis.stride * dimension.tap_step
            for place, dimension in zip(output, self._dimensions, strict=True)
            if not dimension.is_idle and dimension.axis.dilation == 1
        )
        if self._a.position and self._pass.method.neutral_padding:
            return self._a.renumbered(state, -corner)
        return self._a.moved(state, -corner)

    def _tap(self, output: Offsets, number: int) -> State:
        """One tap of one window, by its number there."""
        place = list(output)
        for d in self._pass.space.active:
            axis, tap_step = self._dimensions[d].axis, self._dimensions[d].tap_step
            place[d] = self._pass.spots(d, output[d])[number // tap_step % axis.window] - axis.before
        return self._reduce((), tuple(place), number)

    def _reduce_afresh(self, remaining: tuple[int, ...], place: Offsets, number: int) -> State:
        """`place` holds an output along the `remaining` dimensions, and an offset along the others."""
        if not remaining:
            here = self._taps[place]
            return self._pass.source.lift(self._a, here.__getitem__, self._reach.is_present(place), number)
        d, merge, core = remaining[0], self._a.merge, self._pass.core
        axis, tap_step = self._dimensions[d].axis, self._dimensions[d].tap_step
        states = {}
        for tap, spot in enumerate(self._pass.spots(d, place[d])):
            inner = (*place[:d], spot - axis.before, *place[d + 1 :])
            counted = spot if axis.dilation == 1 else tap
            states[spot] = self._reduce(remaining[1:], inner, number + counted * tap_step)
        if core:
            saved = self._cores[(*place[:d], 0, *place[d + 1 :])].__getitem__
            states[core.taps.start] = core.states.lift(self._a, saved, True, core.taps.start * tap_step)
        spots, common = sorted(states), range(self._reach.footprints[d].step - axis.stride, axis.window)
        if axis.dilation > 1 or axis.window < SHARES_FROM or not common:
            return functools.reduce(merge, (states[spot] for spot in spots))
        # Grouped like this, the suffixes, the common middle and the prefixes recur from window to window.
        state = functools.reduce(merge, (states[spot] for spot in spots if spot in common))
        for spot in reversed([spot for spot in spots if spot < common.start]):
            state = merge(states[spot], state)
        if later := [states[spot] for spot in spots if spot >= common.stop]:
            state = merge(state, functools.reduce(merge, later))
        return state
