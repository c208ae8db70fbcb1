"""Windows along the row, whose lanes are neighbours: passes over a row buffer in the first cache."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from poolkit.backends.cpu.window.footprint import read_row
from poolkit.backends.cpu.window.separable.merging import Merger, RowBuffer
from poolkit.backends.cpu.window.separable.source_sink import Lift, SourceSink
from poolkit.backends.cpu.window.separable.tiles import OuterIndex, Spot, divide_up, each_channel
from poolkit.formulas.emitter import I64, Value
from poolkit.formulas.monoids import State


class RowPass:
    """Along a row that is not pooled, whose windows are its elements."""

    def __init__(self, source_sink: SourceSink, merger: Merger) -> None:
        self.k, self.tile = source_sink.k, source_sink.tile
        self.source_sink, self.merger = source_sink, merger

    def slide(self, place: OuterIndex) -> Lift:
        """Prepare one bundle of rows, and return what gives its windows."""
        tile = self.tile
        lift = self.source_sink.open(place, tile.first[tile.row], tile.count[tile.row], self.k.index(0))
        return functools.partial(self._watched, lift)

    def fill(self, place: OuterIndex, target: RowBuffer) -> None:
        """Store the windows, spot after spot."""
        tile, fetch = self.tile, self.slide(place)
        with tile.spots(tile.count[tile.row]) as spot:
            target.store(spot.number * tile.lanes, fetch(spot))

    def _watched(self, lift: Lift, spot: Spot) -> State:
        state = tuple(self.k.splat(part, self.tile.lanes) for part in lift(spot))
        self.merger.watch(state)
        return state


class BufferedPass(RowPass):
    """A pass from `taps` to `windows`. The data lie at every `spread`-th position of the axis."""

    def __init__(self, source_sink: SourceSink, merger: Merger) -> None:
        super().__init__(source_sink, merger)
        k, row = self.k, self.tile.row
        self.axis, self.spread = source_sink.axes[row], source_sink.spreads[row]
        self.taps, self.windows = self._buffer("taps"), self._buffer("windows")
        self.pitch = k.parameter("row buffer pitch")

    def _buffer(self, name: str, skipped: int = 0) -> RowBuffer:
        return RowBuffer(self.merger, self.k.parameter(f"{name}.at"), skipped)

    def _element(self, spot: Spot) -> Value:
        return spot.member * self.pitch + spot.element

    def _span(self) -> tuple[Value, Value]:
        """The first position that the tile's windows reach, and the number of them."""
        tile, axis = self.tile, self.axis
        cells = (tile.count[tile.row] - 1) * axis.stride + (axis.window - 1) * axis.dilation + 1
        return axis.start(tile.first[tile.row]), cells

    def _pad(self) -> tuple[Value, Value]:
        """Empty the taps that are off the data. Returns the positions [first, last) that are on it."""
        k, (start, cells), (low, high) = self.k, self._span(), self.axis.bounds()
        first = k.clamp(start, low, start + cells)
        last = k.maximum(k.minimum(start + cells, high), first)
        if self.spread.text != "1":
            self._clear(k.index(0), cells)
        elif self.axis.signature.clipped:
            self._clear(k.index(0), first - start)
            self._clear(last - start, cells)
        return first, last

    def _clear(self, first: Value, last: Value) -> None:
        """It may overrun by most of a vector, so it goes before the data."""
        tile = self.tile
        with (
            self.k.loop(first * tile.channels, last * tile.channels, tile.lanes) as at,
            tile.members() as member,
        ):
            self.taps.store(member * self.pitch + at, self.merger.empty)

    def _lay_taps(self, place: OuterIndex) -> None:
        k, tile, spread = self.k, self.tile, self.spread
        (start, _), (first, last), (low, high) = self._span(), self._pad(), self.axis.bounds()
        is_spread = spread.text != "1"
        with k.when(first < last):
            first, last = divide_up(first, spread), divide_up(last, spread)
            run_first, run_cells = tile.widened(first, last, low, divide_up(high, spread))
            shift = k.index(0) if is_spread else (run_first - start) * tile.channels
            lift = self.source_sink.open(place, run_first, run_cells, shift)
            with tile.spots(run_cells) as spot:
                self.source_sink.tick()
                state = self._watched(lift, spot)
                (self.windows if is_spread else self.taps).store(self._element(spot) + shift, state)
            if is_spread:
                with self._each_element(last - first) as (cell, element):
                    state = self.windows.load(element + (first - run_first + cell) * tile.channels, 1)
                    self.taps.store(element + ((first + cell) * spread - start) * tile.channels, state)

    @contextlib.contextmanager
    def _each_element(self, cells: Value) -> Iterator[tuple[Value, Value]]:
        """A cell's number, and where the element would lie if that were 0."""
        with self.tile.members() as member, self.k.loop(0, cells) as cell, each_channel(self.tile) as channel:
            yield cell, member * self.pitch + channel


class Doubling(BufferedPass):
    """Its passes are data, the kernel's last operand, so that one kernel serves every window.

    They run forward and read only ahead of where they write, so they work in place unless single taps are
    still needed. The last is left to the caller's loop.
    """

    def slide(self, place: OuterIndex) -> Lift:
        k, tile, axis = self.k, self.tile, self.axis
        self._lay_taps(place)
        top, is_strided = self.taps, axis.signature.stride != 1
        if axis.signature.window != 1:
            length = (tile.member_count - 1) * self.pitch + self._span()[1] * tile.channels
            passes = k.parameter("passes") - int(not is_strided)
            self._double(passes, length, self.windows)
            if not is_strided:
                _, last = self._pass(passes)
                return lambda spot: last(self._element(spot))
            top = self.windows
        if is_strided:
            with self._each_element(tile.count[tile.row]) as (cell, element):
                state = top.load(element + cell * axis.stride * tile.channels, 1)
                top.store(element + cell * tile.channels, state)
        return lambda spot: top.load(self._element(spot))

    def _double(self, passes: Value, length: Value, target: RowBuffer) -> None:
        with self.k.loop(0, passes) as number:
            reach, double = self._pass(number)
            with self.k.loop(0, length - reach, self.tile.lanes, entered=True) as at:
                target.store(at, double(at))

    def _pass(self, number: Value) -> tuple[Value, Callable[[Value], State]]:
        """The elements that it reads beyond its last window, and what gives the windows at an element."""
        k, merger = self.k, self.merger
        row = k.operand(len(self.tile.nest.dtypes)) + number * k.parameter("pass words") * I64.size
        terms, reach, *pair = read_row(k, row, k.index(0), 4)

        def double(element: Value) -> State:
            self.source_sink.tick()
            total = k.variable(merger.empty)
            for monoid in merger.variants():
                total.set(monoid.merge(k, *(RowBuffer(merger, at).load(element) for at in pair)))
                with k.loop(2, terms) as term:
                    (at,) = read_row(k, row, term + 2, 1)
                    total.set(monoid.merge(k, total.get(), RowBuffer(merger, at).load(element)))
            return total.get()

        return reach, double
