"""Sliding windows in three merges an element, whatever their length (van Herk; Gil and Werman).

This pass streams along an axis outside the row. The axis is cut into blocks as long as the
window, so that every window is the end of one block joined to the start of the next. Slices arrive one at a
time, extend the running *prefix* of their block, and are kept in a circular buffer; when a block is complete,
a backward pass turns its slices into *suffixes*. Blocks are counted from the start of the data, not of the
tile, so no result depends on the tiling.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from poolkit.backends.cpu.codegen.emitter import Variable
from poolkit.backends.cpu.window.separable.merging import Merger, RowBuffer
from poolkit.backends.cpu.window.separable.tiles import Tile, divide_up
from poolkit.formulas.axes import AxisValues
from poolkit.formulas.emitter import I64, Value
from poolkit.formulas.monoids import State

Get = Callable[[Value], State]  # gives one vector of a slice, by its number. Each must be got exactly once.
Produce = Callable[[Value, RowBuffer], None]  # stores the slice at a position
Consume = Callable[[Value, Get], None]  # takes the slice of an output


class VanHerkPass:
    """The data lie at every `spread`-th position of the axis, which then has no dilation."""

    def __init__(
        self, tile: Tile, merger: Merger, number: int, axis: AxisValues, spread: Value, *, in_order: bool
    ) -> None:
        self.k, self.tile = tile.k, tile
        self.merger = merger
        self.number = number
        self.axis = axis
        self.spread = spread
        self.in_order = in_order
        self.pitch = self.k.parameter(f"van_herk{number}.pitch")
        self.prefix, self.empty = (self.k.parameter(f"{name}.at") for name in (f"van_herk{number}", "empty"))
        self.length = divide_up(axis.window, spread)  # of a block, in slices

    def sweep(self, vectors: Value, produce: Produce, consume: Consume) -> None:
        """Pass over the tile's outputs along the axis. A slice has `vectors` vectors."""
        k, tile = self.k, self.tile
        first, count = tile.first[self.number], tile.count[self.number]
        if self.axis.signature.dilation == 1:
            self._sweep(first, first + count, k.index(1), vectors, produce, consume)
            return
        # Outputs a period apart read from the same lattice of positions.
        period = k.parameter(f"van_herk{self.number}.period")
        with k.loop(first, first + k.minimum(period, count), entered=True) as output:
            self._sweep(output, first + count, period, vectors, produce, consume)

    def _sweep(
        self, first: Value, last: Value, period: Value, vectors: Value, produce: Produce, consume: Consume
    ) -> None:
        k, axis = self.k, self.axis
        low, high = axis.bounds()
        # Slices are numbered along the lattice, from its first position on the data.
        phase = (axis.start(first) - low) % axis.dilation
        origin = low + k.select(phase < 0, phase + axis.dilation, phase)
        slices = divide_up(divide_up(k.maximum(high - origin, 0), axis.dilation), self.spread)

        def window_of(output: Value) -> list[Value]:
            start = (axis.start(output) - origin) // axis.dilation
            ends = (divide_up(k.maximum(end, 0), self.spread) for end in (start, start + axis.window))
            return [k.minimum(end, slices) for end in ends]

        arrived, reversed_to = k.variable(k.index(0)), k.variable(k.index(0))
        next_block = k.variable(divide_up(window_of(first)[0], self.length) * self.length)
        with k.loop(first, last, period, entered=True) as output:
            lowest, highest = window_of(output)
            cut = lowest  # where the window's suffix ends and its prefix starts
            if axis.signature.overlaps:
                with k.forever():
                    k.break_if(next_block.get() >= lowest)
                    next_block.set(next_block.get() + self.length)
                cut = next_block.get()
            fresh = k.maximum(arrived.get(), lowest)
            arrived.set(highest)
            with k.loop(fresh, highest) as index:
                produce(origin + index * axis.dilation, self._slice(self._slot(index, cut)))
                # The last to arrive joins the prefix in the consumer's loop.
                with (
                    k.when((index >= cut) & (index + 1 < highest)),
                    k.loop(0, vectors, entered=True) as vector,
                ):
                    self._extend_prefix(
                        vector, self._or_empty(index > cut, self.prefix), self._slot(index, cut)
                    )
            is_pending = highest > k.maximum(fresh, cut)
            earlier = self._or_empty(highest - is_pending.to(I64) > cut, self.prefix)
            pending = self._or_empty(is_pending, self._slot(highest - 1, cut))
            suffix = self._suffix(lowest, k.minimum(cut, highest), cut, reversed_to, vectors)
            consume(output, functools.partial(self._window, suffix, earlier, pending))

    def _suffix(
        self, lowest: Value, end: Value, cut: Value, reversed_to: Variable[Value], vectors: Value
    ) -> Value | None:
        """Where the merge of slices [lowest, end) is. The first window in a block makes all its suffixes."""
        k = self.k
        if not self.axis.signature.overlaps:
            return None
        with k.when(reversed_to.get() < cut):
            reversed_to.set(cut)
            with k.loop(1, end - lowest) as back, k.loop(0, vectors, entered=True) as vector:
                slot = self._slot(end - 1 - back, cut)
                later = self._load(slot + self.pitch, vector)
                self._store(slot, vector, self._merge(self._load(slot, vector), later))
        return self._or_empty(lowest < end, self._slot(lowest, cut))

    def _extend_prefix(self, vector: Value, earlier: Value, later: Value) -> State:
        prefix = self._merge(self._load(earlier, vector), self._load(later, vector))
        self._store(self.prefix, vector, prefix)
        return prefix

    def _window(self, suffix: Value | None, earlier: Value, pending: Value, vector: Value) -> State:
        prefix = self._extend_prefix(vector, earlier, pending)
        return prefix if suffix is None else self._merge(self._load(suffix, vector), prefix)

    def _or_empty(self, condition: Value, first: Value) -> Value:
        return self.k.select(condition, first, self.empty)

    def _slot(self, index: Value, cut: Value) -> Value:
        """Where a slice of either block beside `cut` is kept."""
        if not self.axis.signature.overlaps:
            return self.prefix + self.pitch
        return self.prefix + (index - cut + self.k.select(index < cut, self.length, 0) + 1) * self.pitch

    def _slice(self, first: Value) -> RowBuffer:
        return RowBuffer(self.merger, first)

    def _load(self, first: Value, vector: Value) -> State:
        return self._slice(first).load(vector * self.tile.lanes)

    def _store(self, first: Value, vector: Value, state: State) -> None:
        self._slice(first).store(vector * self.tile.lanes, state)

    def _merge(self, earlier: State, later: State) -> State:
        return self.merger.merge(earlier, later, in_order=self.in_order)
