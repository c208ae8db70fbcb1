"""Windows along the row, whose lanes are neighbours: doubling passes over a row buffer in the first cache."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container

from poolkit.backends.cpu.window.footprint import read_row
from poolkit.backends.cpu.window.separable.doubling import MOST_TERMS
from poolkit.backends.cpu.window.separable.merging import Merger
from poolkit.backends.cpu.window.separable.source_sink import Lift, SourceSink
from poolkit.backends.cpu.window.separable.tiles import OuterIndex, Spot, Tile, divide_up, each_channel
from poolkit.formulas.emitter import I64, Value
from poolkit.formulas.monoids import State

PASS_WORDS = 2 + MOST_TERMS  # a pass's reach, its number of terms, and where each lies in the row buffer


class RowBuffer:
    """States side by side, each part in a plane of its own, so that a vector may start at any of them."""

    def __init__(self, tile: Tile, merger: Merger, first: Value) -> None:
        self._k = tile.k
        self.unread: Container[int] = ()  # parts that need not be stored
        self._planes = [(tile.region(f"row{n}") + first * ty.size, ty) for n, ty in enumerate(merger.types)]

    def load(self, element: Value, lanes: int, skip: Value | None = None) -> State:
        # `skip` is added first, so that it stays out of the loop.
        planes = [(plane if skip is None else plane + skip * ty.size, ty) for plane, ty in self._planes]
        return tuple(self._k.load(plane + element * ty.size, ty, lanes) for plane, ty in planes)

    def store(self, element: Value, state: State) -> None:
        for number, ((plane, ty), part) in enumerate(zip(self._planes, state, strict=True)):
            if number not in self.unread:
                self._k.store(plane + element * ty.size, part)


class BufferedPass(ABC):
    """A pass from `taps` to `windows`. The data lie at every `spread`-th position of the axis."""

    def __init__(self, source_sink: SourceSink, merger: Merger, spread: Value) -> None:
        k = self.k = source_sink.k
        self.tile, self.source_sink, self.merger = source_sink.tile, source_sink, merger
        self.axis = source_sink.axes[self.tile.row]
        self.spread = spread
        self.taps = RowBuffer(self.tile, merger, k.index(0))
        self.windows = RowBuffer(self.tile, merger, k.parameter("first window"))
        self.pitch = k.parameter("row buffer pitch")

    @abstractmethod
    def slide(self, place: OuterIndex) -> Lift:
        """Prepare one bundle of rows."""

    def _element(self, spot: Spot) -> Value:
        return spot.member * self.pitch + spot.element

    def _lay_taps(self, place: OuterIndex, start: Value, cells: Value) -> None:
        """Fill the row buffer with the states of positions [start, start + cells)."""
        k, tile, spread = self.k, self.tile, self.spread
        low, high = self.axis.bounds()
        first = k.minimum(k.maximum(start, low), start + cells)
        last = k.maximum(k.minimum(start + cells, high), first)
        is_spread = spread.text != "1"
        if is_spread:
            self._clear(k.index(0), cells)
        elif self.axis.signature.clipped:
            self._clear(k.index(0), first - start)
            self._clear(last - start, cells)
        with k.when(first < last):
            first, last = divide_up(first, spread), divide_up(last, spread)
            run_first, run_cells = tile.widened(first, last, low, divide_up(high, spread))
            shift = k.index(0) if is_spread else (run_first - start) * tile.channels
            lift = self.source_sink.open(place, run_first, run_cells, shift)
            with tile.spots(run_cells) as spot:
                self.source_sink.tick()
                state = tuple(k.splat(part, tile.lanes) for part in lift(spot))
                self.merger.watch(state)
                (self.windows if is_spread else self.taps).store(self._element(spot) + shift, state)
            if is_spread:
                self._move_cells(
                    self.windows,
                    self.taps,
                    last - first,
                    lambda cell: (first - run_first + cell, (first + cell) * spread - start),
                )

    def _clear(self, first: Value, last: Value) -> None:
        """It may overrun by most of a vector, so it goes before the data."""
        tile = self.tile
        with (
            self.k.loop(first * tile.channels, last * tile.channels, tile.lanes) as at,
            tile.members() as member,
        ):
            self.taps.store(member * self.pitch + at, self.merger.empty)

    def _move_cells(
        self,
        source: RowBuffer,
        target: RowBuffer,
        count: Value,
        cells: Callable[[Value], tuple[Value, Value]],
    ) -> None:
        tile = self.tile
        with tile.members() as member, self.k.loop(0, count) as number:
            old, new = (member * self.pitch + cell * tile.channels for cell in cells(number))
            with each_channel(tile) as channel:
                target.store(new + channel, source.load(old + channel, 1))


class BufferedDoubling(BufferedPass):
    """Its passes are data, the kernel's last operand, so that one kernel serves every window.

    They run forward and read only ahead of where they write, so they work in place unless single taps are
    still needed. The last is left to the caller's loop.
    """

    def slide(self, place: OuterIndex) -> Lift:
        k, tile, axis = self.k, self.tile, self.axis
        start = axis.start(tile.first[tile.row])
        cells = (tile.count[tile.row] - 1) * axis.stride + (axis.window - 1) * axis.dilation + 1
        self._lay_taps(place, start, cells)
        top, is_strided = self.taps, axis.signature.stride != 1
        if axis.signature.window != 1:
            length, passes = (
                (tile.member_count - 1) * self.pitch + cells * tile.channels,
                k.parameter("passes"),
            )
            with k.loop(0, passes - int(not is_strided)) as number:
                reach, double = self._pass(number)
                with k.loop(0, length - reach, tile.lanes, entered=True) as at:
                    self.source_sink.tick()
                    self.windows.store(at, double(at))
            if not is_strided:
                _, last = self._pass(passes - 1)
                return lambda spot: last(self._element(spot))
            top = self.windows
        if is_strided:
            self._move_cells(top, top, tile.count[tile.row], lambda cell: (cell * axis.stride, cell))
        return lambda spot: top.load(self._element(spot), tile.lanes)

    def _pass(self, number: Value) -> tuple[Value, Callable[[Value], State]]:
        """The elements that it reads beyond its last window, and what gives the windows at an element."""
        k, lanes = self.k, self.tile.lanes
        row = k.operand(len(self.tile.nest.dtypes)) + number * (PASS_WORDS * I64.size)
        reach, terms, first, second = read_row(k, row, k.index(0), 4)

        def double(element: Value) -> State:
            total = k.variable(self.merger.empty)
            for reduction in self.merger.variants():
                total.set(reduction.merge(k, *(self.taps.load(element, lanes, at) for at in (first, second))))
                with k.loop(2, terms) as term:
                    (skip,) = read_row(k, row, term + 2, 1)
                    total.set(reduction.merge(k, total.get(), self.taps.load(skip + element, lanes)))
            return total.get()

        return reach, double
