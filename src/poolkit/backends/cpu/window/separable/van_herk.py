"""Sliding windows in three merges an element, whatever their length (van Herk; Gil and Werman).

This pass streams along an axis outside the row. The axis is cut into blocks as long as the
window, so that every window is the end of one block joined to the start of the next. Slices arrive one at a
time, extend the running *prefix* of their block, and are kept in a circular buffer; when a block is complete,
a backward pass turns its slices into *suffixes*. Blocks are counted from the start of the data, not of the
tile, so no result depends on the tiling.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import cast

from poolkit.backends.cpu.codegen.emitter import Pointer
from poolkit.backends.cpu.window.separable.merging import Merger
from poolkit.backends.cpu.window.separable.tiles import Tile, divide_up
from poolkit.formulas.axes import AxisValues
from poolkit.formulas.emitter import Value
from poolkit.formulas.monoids import State

Put = Callable[[Value, State], None]  # takes one vector of a slice, by its number
Get = Callable[[Value], State]
Produce = Callable[[Value, Put], None]  # supplies the slice at a position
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
        self.prefix = tile.region(f"van_herk{number}")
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
        last_cut = divide_up(window_of(last - 1)[0], self.length) * self.length
        with k.loop(first, last, period, entered=True) as output:
            lowest, highest = window_of(output)
            cut = lowest  # where the window's suffix ends and its prefix starts
            if axis.signature.overlaps:
                with k.forever():
                    k.break_if(next_block.get() >= lowest)
                    next_block.set(next_block.get() + self.length)
                cut = next_block.get()
            with k.loop(k.maximum(arrived.get(), lowest), highest) as index:
                produce(origin + index * axis.dilation, self._intake(index, cut, last_cut))
            arrived.set(highest)
            parts = [self._or_empty(highest > cut, self.prefix)]
            if axis.signature.overlaps:
                end = k.minimum(cut, highest)
                with k.when(reversed_to.get() < cut):
                    reversed_to.set(cut)
                    with k.loop(1, end - lowest) as back:
                        self._extend_suffix(self._slot(end - 1 - back, cut), vectors)
                parts.insert(0, self._or_empty(lowest < end, self._slot(lowest, cut)))
            consume(output, lambda vector: self._merge(vector, *parts))

    def _or_empty(self, condition: Value, address: Pointer) -> Pointer:
        return cast(Pointer, self.k.select(condition, address, self.tile.region("empty slice")))

    def _slot(self, index: Value, cut: Value) -> Pointer:
        """Where a slice of either block beside `cut` is kept."""
        return self.prefix + (index - cut + self.k.select(index < cut, self.length, 0) + 1) * self.pitch

    def _intake(self, index: Value, cut: Value, last_cut: Value) -> Put:
        # No window to come needs a prefix before the cut, or a suffix after the last cut.
        earlier = self._or_empty(index > cut, self.prefix)
        slot = cast(Pointer, self.k.select(index < last_cut, self._slot(index, cut), self.prefix))

        def put(vector: Value, state: State) -> None:
            prefix, offset = self._merge(vector, earlier, state), vector * self.merger.vector_bytes
            if self.axis.signature.overlaps:
                self.merger.store(slot + offset, state)
            self.merger.store(self.prefix + offset, prefix)

        return put

    def _extend_suffix(self, slot: Pointer, vectors: Value) -> None:
        later = slot + self.pitch
        with self.k.loop(0, vectors, entered=True) as vector:
            suffix = self._merge(vector, slot, later)
            self.merger.store(slot + vector * self.merger.vector_bytes, suffix)

    def _merge(self, vector: Value, *terms: Pointer | State) -> State:
        """One vector from each of some slices, or states that are at hand."""

        def state_of(term: Pointer | State) -> State:
            return (
                term
                if isinstance(term, tuple)
                else self.merger.load(term + vector * self.merger.vector_bytes)
            )

        return self.merger.merge([partial(state_of, term) for term in terms], in_order=self.in_order)
