"""Sliding windows in three merges an element, whatever their length (van Herk; Gil and Werman).

This pass streams along an axis outside the row. The axis is cut into blocks as long as the
window, so that every window is the end of one block joined to the start of the next. Slices arrive one at a
time, extend the running *prefix* of their block, and are kept in a circular buffer; when a block is complete,
a backward pass turns its slices into *suffixes*. Blocks are counted from the start of the data, not of the
tile, so no result depends on the tiling. A window so short that it is known just merges its slices.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from poolkit.backends.cpu.window.separable.merging import Merger, RowBuffer
from poolkit.backends.cpu.window.separable.tiles import Tile, divide_up
from poolkit.formulas.axes import AxisValues
from poolkit.formulas.emitter import I64, Value
from poolkit.formulas.monoids import Extremum, State

Get = Callable[[Value], State]  # gives one vector of a slice, by its number. Each must be got exactly once.
Produce = Callable[[Value, RowBuffer], None]  # stores the slice at a position
Consume = Callable[[Value, Get], None]  # takes the slice of an output


class VanHerkPass:
    """The data lie at every `spread`-th position of the axis, which then has no dilation."""

    def __init__(self, tile: Tile, merger: Merger, number: int, axis: AxisValues, spread: Value) -> None:
        self.k, self.tile, self.merger = tile.k, tile, merger
        self.number, self.axis, self.spread = number, axis, spread
        # Ties go by row-major order, which need not be the order of memory.
        ranks = [rank for rank in tile.signature.nest.ranks[number:] if rank is not None]
        has_position = isinstance(merger.inner, Extremum) and merger.inner.position is not None
        self.in_order = ranks[0] == min(ranks) or not has_position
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
                slot, earlier = self._slot(index, cut), self._or_empty(index > cut, self.prefix)
                produce(origin + index * axis.dilation, RowBuffer(self.merger, slot))
                # The last to arrive joins the prefix in the consumer's loop.
                if not axis.signature.window:
                    with k.when((index >= cut) & (index + 1 < highest)):
                        self._merge_slices(earlier, slot, self.prefix, vectors)
            if axis.signature.window:
                indices = (lowest + tap for tap in range(axis.signature.window))
                slots = [self._or_empty(index < highest, self._slot(index, cut)) for index in indices]
                consume(output, functools.partial(self._merge, slots))
                return
            is_pending = highest > k.maximum(fresh, cut)
            earlier = self._or_empty(highest - is_pending.to(I64) > cut, self.prefix)
            pending, suffix = self._or_empty(is_pending, self._slot(highest - 1, cut)), []
            if axis.signature.overlaps:
                end = k.minimum(cut, highest)
                with k.when(reversed_to.get() < cut):
                    reversed_to.set(cut)
                    with k.loop(1, end - lowest) as back:
                        slot = self._slot(end - 1 - back, cut)
                        self._merge_slices(slot, slot + self.pitch, slot, vectors)
                suffix = [self._or_empty(lowest < end, self._slot(lowest, cut))]
            consume(output, functools.partial(self._window, suffix, earlier, pending))

    def _merge_slices(self, earlier: Value, later: Value, target: Value, vectors: Value) -> None:
        with self.k.loop(0, vectors, entered=True) as vector:
            RowBuffer(self.merger, target).store(
                vector * self.tile.lanes, self._merge([earlier, later], vector)
            )

    def _window(self, suffix: list[Value], earlier: Value, pending: Value, vector: Value) -> State:
        prefix = self._merge([earlier, pending], vector)
        RowBuffer(self.merger, self.prefix).store(vector * self.tile.lanes, prefix)
        return self._merge(suffix, vector, prefix) if suffix else prefix

    def _merge(self, slices: list[Value], vector: Value, *later: State) -> State:
        """One vector from each of some slices, and then any states that are at hand."""
        k, merged = self.k, self.k.variable(self.merger.empty)
        for monoid in self.merger.variants():
            states = (RowBuffer(self.merger, first).load(vector * self.tile.lanes) for first in slices)
            merge = functools.partial(monoid.merge if self.in_order else monoid.merge_any_order, k)
            merged.set(functools.reduce(merge, itertools.chain(states, later)))
        return merged.get()

    def _or_empty(self, condition: Value, first: Value) -> Value:
        return self.k.select(condition, first, self.empty)

    def _slot(self, index: Value, cut: Value) -> Value:
        """Where a slice of either block beside `cut` is kept."""
        if not self.axis.signature.overlaps:
            return self.prefix + self.pitch
        return self.prefix + (index - cut + self.k.select(index < cut, self.length, 0) + 1) * self.pitch
