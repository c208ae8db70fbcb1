"""Windows along the row, whose lanes are neighbours: doubling passes over a row buffer in the first cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from poolkit.backends.cpu.window.separable.merging import Merger
from poolkit.backends.cpu.window.separable.source_sink import Lift, SourceSink
from poolkit.backends.cpu.window.separable.tiles import OuterIndex, Spot, Tile, divide_up, each_channel
from poolkit.formulas.emitter import Value
from poolkit.formulas.reductions import State


class RowBuffer:
    """States side by side, each part in a plane of its own, so that a vector may start at any of them."""

    def __init__(self, tile: Tile, merger: Merger, name: str) -> None:
        self._k = tile.k
        self._planes = [(tile.region(f"{name}{part}"), ty) for part, ty in enumerate(merger.types)]

    def load(self, element: Value, lanes: int, skip: Value | None = None) -> State:
        # `skip` is added first, so that it stays out of the loop.
        planes = [(plane if skip is None else plane + skip * ty.size, ty) for plane, ty in self._planes]
        return tuple(self._k.load(plane + element * ty.size, ty, lanes) for plane, ty in planes)

    def store(self, element: Value, state: State) -> None:
        for (plane, ty), part in zip(self._planes, state, strict=True):
            self._k.store(plane + element * ty.size, part)


class BufferedDoubling:
    """`doublings` counts the windows and the single taps that each `DoublingPass` merges.

    The data lie at every `spread`-th position of the axis. Passes run forward and read only ahead of
    where they write, so they work in place unless single taps are still needed.
    """

    def __init__(
        self, source_sink: SourceSink, merger: Merger, spread: Value, doublings: tuple[tuple[int, int], ...]
    ) -> None:
        self.k, self.tile = source_sink.k, source_sink.tile
        self.source_sink = source_sink
        self.merger = merger
        self.axis = source_sink.axes[self.tile.row]
        self.spread = spread
        self.doublings = doublings
        self.taps = RowBuffer(self.tile, merger, "taps")
        self.windows = RowBuffer(self.tile, merger, "windows")
        self.pitch = self.k.parameter("row buffer pitch")

    def slide(self, place: OuterIndex) -> Lift:
        """Prepare one bundle of rows. The last pass is left to the caller's loop, through the result."""
        tile, axis = self.tile, self.axis
        start = axis.start(tile.first[tile.row])
        cells = (tile.count[tile.row] - 1) * axis.stride + (axis.window - 1) * axis.dilation + 1
        self._lay_taps(place, start, cells)
        is_strided = axis.signature.stride != 1
        length = (tile.member_count - 1) * self.pitch + cells * tile.channels
        for number in range(len(self.doublings) - (not is_strided)):
            with self.k.loop(
                0, length - self.k.parameter(f"doubling{number}.reach"), tile.lanes, entered=True
            ) as at:
                self.source_sink.tick()
                self.windows.store(at, self._double(number, at))
        if self.doublings and not is_strided:
            return lambda spot: self._double(len(self.doublings) - 1, self._element(spot))
        top = self.windows if self.doublings else self.taps
        if is_strided:
            self._move_cells(top, top, tile.count[tile.row], lambda cell: (cell * axis.stride, cell))
        return lambda spot: top.load(self._element(spot), tile.lanes)

    def _element(self, spot: Spot) -> Value:
        return spot.member * self.pitch + spot.element

    def _double(self, number: int, element: Value) -> State:
        windows, taps = self.doublings[number]
        buffers = [self.windows if number else self.taps] * windows + [self.taps] * taps
        skips = [
            self.k.parameter(f"doubling{number}.{term}") if term else None for term in range(len(buffers))
        ]
        terms = zip(buffers, skips, strict=True)
        return self.merger.merge(
            [partial(buffer.load, element, self.tile.lanes, skip) for buffer, skip in terms]
        )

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
