"""Folding a window's taps along the walked axes, for one vector of outputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Index, Pointer
from poolkit.backends.cpu.window.direct.arithmetic import Pooling
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.emitter import F64, U64, Value
from poolkit.formulas.monoids import State, Total
from poolkit.spec.window import WindowProblem

Pointers = Mapping[str, Pointer]

_BLOCK = 1024  # float64 terms that are added one after another before a new subtotal begins


class TapRow(NamedTuple):
    """One row of a window's taps."""

    pointers: Pointers
    tap_number: Value  # the number of its first tap
    is_new: bool  # whether no earlier window has read it, which makes it the place to prefetch


RowFold = Callable[[TapRow, State | None], State]  # merges a row into a state, or begins one


@dataclass(frozen=True)
class OutputRow:
    """A row of outputs. Source operands still point at position 0 of every pooled axis."""

    pointers: Pointers
    outputs: Mapping[int, Value] = field(default_factory=dict)  # by pooled axis
    taps: Mapping[int, tuple[Value, Value]] = field(default_factory=dict)  # where not all are to be folded
    segment: Value | None = None
    part: Value | None = None
    band: tuple[Value, Value] | None = None  # the outputs along the band's axis

    def taps_along(self, nest: NestValues, number: int) -> tuple[Value, Value]:
        return self.taps.get(number) or nest.axes[number].taps(self.outputs[number])

    def with_taps(self, number: int, taps: tuple[Value, Value]) -> OutputRow:
        return replace(self, taps={**self.taps, number: taps})


class TapFold:
    """Folds rows in row-major order. A `careful` fold is all loops and keeps nothing, but rounds alike."""

    def __init__(self, arithmetic: Pooling, place: OutputRow, *, careful: bool) -> None:
        self.k, self.nest, self.plan = arithmetic.k, arithmetic.nest, arithmetic.plan
        self.arithmetic, self.reduction, self.place = arithmetic, arithmetic.folding, place
        self._careful, self.rolls = careful, self.plan.rolls and not careful
        self._axes = [number for number in self.nest.pooled if number < self.plan.lanes.dim]

    @property
    def first_tap(self) -> Value:
        """The number of the window's first present tap along the walked axes."""
        firsts = (self.place.taps_along(self.nest, n)[0] * self.nest.tap_weight(n) for n in self._axes)
        return sum(firsts, self.k.index(0))

    def merge(self, state: State | None, later: State) -> State:
        return later if state is None else self.arithmetic.merge(state, later)

    def run(self, fold_row: RowFold, lanes: int) -> State:
        row = TapRow(self.place.pointers, self.k.index(0), True)
        return tuple(self.k.splat(part, lanes) for part in self._over(self._axes, fold_row, lanes, row, None))

    def loop(
        self,
        taps: tuple[Index, Index],
        step: int,
        lanes: int,
        state: State | None,
        body: Callable[[Value, State], State],
    ) -> State:
        """Fold `body` over a range that is known only at run time."""
        k, reduction = self.k, self.reduction
        held = k.variable(state or reduction.start(k), lanes)
        inner = getattr(reduction, "inner", reduction)
        if self.plan.chain <= _BLOCK or not (isinstance(inner, Total) and inner.dtype.size == F64.size):
            with k.loop(*taps, step) as tap:
                held.set(body(tap, held.get()))
            return held.get()
        with k.loop(*taps, step * _BLOCK) as block:
            subtotal = k.variable(reduction.start(k), lanes)
            with k.loop(block, k.minimum(block + step * _BLOCK, k.index(taps[1])), step, entered=True) as tap:
                subtotal.set(body(tap, subtotal.get()))
            held.set(self.merge(held.get(), subtotal.get()))
        return held.get()

    def _over(
        self, axes: Sequence[int], fold_row: RowFold, lanes: int, row: TapRow, state: State | None
    ) -> State:
        if not axes:
            return fold_row(row, state)
        k, plan, number = self.k, self.plan, axes[0]
        axis = self.nest.axes[number]
        start = axis.start(self.place.outputs[number])
        is_rolled = plan.rolls and number == plan.lanes.band_axis

        def at(tap: Value, state: State | None, is_new: bool = True) -> State:
            moved = self._moved(row, number, axis.source(start + tap * axis.dilation), tap, is_new)
            if is_rolled:
                return self.merge(state, self._over(axes[1:], fold_row, lanes, moved, None))
            return self._over(axes[1:], fold_row, lanes, moved, state)

        if is_rolled and self.rolls:
            return self._roll(
                number, lambda row: self._over(axes[1:], fold_row, lanes, row, None), row, lanes
            )
        if self._careful or number not in plan.unrolled_axes:
            return self.loop(self.place.taps_along(self.nest, number), 1, lanes, state, at)
        window, stride = axis.signature.window, axis.signature.stride
        assert window is not None
        for tap in range(window):
            is_new = stride is None or axis.signature.dilation != 1 or tap >= window - stride
            if not axis.signature.clipped:
                state = at(k.index(tap), state, is_new)
            elif plan.repeats_taps and axis.signature.dilation == 1:
                state = at(k.clamp(start + tap, 0, axis.size - 1) - start, state, is_new)
            else:
                held = k.variable(state or self.reduction.start(k), lanes)
                with k.when((start + axis.dilation * tap).to(U64) < axis.size.to(U64)):
                    held.set(at(k.index(tap), state, is_new))
                state = held.get()
        assert state is not None
        return state

    def _moved(self, row: TapRow, number: int, position: Value, tap: Value, is_new: bool) -> TapRow:
        nest = self.nest
        pointers = {
            name: pointer if WindowProblem.is_pooled(name) else pointer + position * nest.stride(name, number)
            for name, pointer in row.pointers.items()
        }
        return TapRow(pointers, row.tap_number + tap * nest.tap_weight(number), row.is_new and is_new)

    def _roll(self, number: int, reduce_row: Callable[[TapRow], State], row: TapRow, lanes: int) -> State:
        """Reduce only the rows that the previous output did not have, and take the rest from it.

        The band's loop begins a few outputs early to gather the first rows; those results mean nothing.
        """
        k, axis, nothing = self.k, self.nest.axes[number], self.reduction.start(self.k)
        window, stride = axis.signature.window, axis.signature.stride
        assert window is not None and stride is not None and self.place.band is not None
        start = axis.start(self.place.outputs[number])
        low = k.maximum(axis.start(self.place.band[0]), 0)
        kept = [k.carried(nothing, lanes) for _ in range(window - stride)]
        states = [each.get() for each in kept]
        for tap in range(window - stride, window):
            held = k.variable(nothing, lanes)
            is_needed = (start + tap - low).to(U64) < k.maximum(axis.size - low, 0).to(U64)
            with k.when(is_needed) if axis.signature.clipped or window % stride else contextlib.nullcontext():
                held.set(reduce_row(self._moved(row, number, start + tap, axis.zero, True)))
            states.append(held.get())
        for each, state in zip(kept, states[stride:], strict=True):
            each.set(state)
        if ty := self.arithmetic.position:
            weight = self.nest.tap_weight(number)
            states = [
                (*rest, position + (weight * tap).to(ty)) for tap, (*rest, position) in enumerate(states)
            ]
        return functools.reduce(self.merge, states)
