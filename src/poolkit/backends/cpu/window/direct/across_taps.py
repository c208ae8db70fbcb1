"""Long or uneven windows along the innermost axis, with one tap in each lane."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from poolkit.backends.cpu.window.direct.row_taps import RowTaps
from poolkit.backends.cpu.window.direct.tap_fold import OutputRow, RowFold, TapFold, TapRow
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.emitter import F64, I32, ScalarType, Value
from poolkit.formulas.monoids import State


class AcrossTaps(RowTaps):
    """Each window of a step has a vector of taps, and the lanes of all are folded together at the end.

    Several windows share a step only if none is clipped.
    """

    def count(self, counted: str) -> Value:
        return self.axis.count(self.first, counted)

    def reduce(self, fold: TapFold) -> State:
        k, lanes, taps = self.k, self.lanes, self.plan.tap_cells
        state = fold.run(self._row_fold(fold), lanes.count * taps)
        for half in (taps >> shift for shift in range(1, taps.bit_length())):
            low = [2 * half * cell + tap for cell in range(lanes.cells) for tap in range(half)]
            sides = (
                tuple(lanes.pick(k, part, [at + by for at in low]) for part in state) for by in (0, half)
            )
            state = fold.reduction.merge_any_order(k, *sides)
        return state

    def _row_fold(self, fold: TapFold) -> RowFold:
        k, lanes, taps, signature = self.k, self.lanes, self.plan.tap_cells, self.axis.signature
        first, last = self.axis.taps(self.first)
        if is_split := lanes.dim == self.plan.split_axis:
            first, last = part_of(self.nest, self.place, (first, last))
        whole_end = last - ((last - first) & (taps - 1))
        starts = [self.origin + self.axis.stride * cell for cell in range(lanes.cells)]

        def fold_row(row: TapRow, state: State | None) -> State:
            def at(tap: Value, state: State) -> State:
                for start in starts:
                    self._prefetch(row, start + tap, taps)
                return fold.merge(state, self._vectors(fold, row, starts, tap, not signature.repeats))

            held = k.variable(fold.loop((first, whole_end), taps, lanes.count * taps, state, at))
            with k.when(whole_end < last):
                ty = fold.reduction.start(k)[-1].type.signed
                is_new = self._tap_numbers(ty) - taps >= (whole_end - last).to(ty)
                inside = not (signature.clipped or signature.adaptive or is_split)
                tail = self._vectors(fold, row, starts, last - taps, inside)
                held.set(fold.merge(held.get(), fold.reduction.only(k, is_new, tail)))
            return held.get()

        return fold_row

    def _tap_numbers(self, ty: ScalarType) -> Value:
        return self.lanes.spread(self.k, [*range(self.plan.tap_cells)] * self.lanes.cells, ty)

    def _vectors(
        self, fold: TapFold, row: TapRow, starts: Sequence[Value], tap: Value, inside: bool
    ) -> State:
        """A vector of taps from `tap` for each window, end to end."""
        k, lanes, taps = self.k, self.lanes, self.plan.tap_cells

        def positions(ty: ScalarType) -> Value:
            steps = lanes.spread(k, range(taps), ty) * self.tap_weight.to(ty)
            return steps + (row.tap_number + tap * self.tap_weight).to(ty)

        def window(cell: int) -> State:
            span = self._spans(row, starts[cell] + tap, taps, inside)
            lifted = self._lift(fold, lambda name: span(name)(0, taps), positions, cell)
            return tuple(k.splat(part, taps * lanes.channels) for part in lifted)

        lifted = tuple(map(k.join, zip(*map(window, range(lanes.cells)), strict=True)))
        fold.arithmetic.watch([lifted])
        return lifted


class AcrossUnevenTaps(AcrossTaps):
    """Short windows that are adaptive or clipped. Each reads the longest's taps, and a mask keeps its own."""

    @functools.cached_property
    def _extents(self) -> tuple[Value, Value]:
        """Where each window begins, counted from the step's first, and its length."""
        k, axis = self.k, self.axis
        cells = k.vector(range(self.lanes.cells), I32)
        if not axis.signature.adaptive:
            return cells * axis.stride.to(I32), axis.window.to(I32)
        # Vector units divide only floats; with the half added, a quotient is never off by one.
        size, outputs = axis.size.to(F64), axis.outputs.to(F64)
        scaled = (self.first * axis.size - self.origin * axis.outputs).to(F64) + cells.to(F64) * size
        begin, last = (((scaled + offset) * (1 / outputs)).to(I32) for offset in (0.5, size - 0.5))
        return begin, last + 1 - begin

    def _tap_range(self, counted: str) -> tuple[Value, Value]:
        k, (begin, length) = self.k, self._extents
        if counted == "window" or not self.axis.signature.clipped:
            return k.constant(0, I32), length
        return self._taps(self.first, counted, begin, length)

    def _repeated(self, by_window: Value, cells: int) -> Value:
        lanes = range(self.lanes.count * cells)
        picks = [lane // (self.lanes.channels * cells) for lane in lanes]
        return by_window if by_window.lanes == 1 else self.k.shuffle(by_window, picks)

    def count(self, counted: str) -> Value:
        first, last = self._tap_range(counted)
        return self._repeated(last - first, 1)

    def starts(self, ty: ScalarType) -> Value:
        return self.origin.to(ty) + self._repeated(self._extents[0], 1).to(ty)

    def _row_fold(self, fold: TapFold) -> RowFold:
        k, lanes, taps = self.k, self.lanes, self.plan.tap_cells
        ty = fold.reduction.start(k)[-1].type.signed
        first, last = (self._repeated(end.to(ty), taps) for end in self._tap_range("read"))
        starts = [self.origin + k.index(k.lane(self._extents[0], cell)) for cell in range(lanes.cells)]

        def fold_row(row: TapRow, state: State | None) -> State:
            numbers = self._tap_numbers(ty)
            lifted = self._vectors(fold, row, starts, k.index(0), False)
            self._prefetch(row, self.origin, lanes.cells * taps)
            return fold.merge(state, fold.reduction.only(k, (numbers >= first) & (numbers < last), lifted))

        return fold_row


def part_of(nest: NestValues, place: OutputRow, taps: tuple[Value, Value]) -> tuple[Value, Value]:
    """The taps of the split axis that belong to this task."""
    k, length = nest.k, nest.k.parameter("part")
    assert place.part is not None
    first = k.maximum(taps[0], place.part * length)
    return first, k.maximum(first, k.minimum(taps[1], (place.part + 1) * length))
