"""Histograms of a sliding box, from one for each column of cells (Perreault and Hébert).

They are cumulative, with a bin in each lane, so one comparison finds the bin that holds a rank.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Index, VectorEmitter
from poolkit.backends.cpu.window.rank.large.scratch import Array, Side
from poolkit.backends.cpu.window.rank.large.tile import RankTile, TileRow
from poolkit.formulas.emitter import I32, I64, U8, U16, U32, ScalarType, Value


class Counters(NamedTuple):
    bins: int
    column: ScalarType  # the type of a count in a column
    window: ScalarType

    @classmethod
    def of(cls, bins: int, column_taps: int, taps: int) -> Counters:
        return cls(
            bins, *(next(ty for ty in (U8, U16, U32) if n < 1 << ty.bits) for n in (column_taps, taps))
        )

    def buffers(self, columns: int) -> dict[str, int]:
        return {
            name: n * self.bins * self.column.size for name, n in (("steps", self.bins), ("columns", columns))
        }


class Histograms:
    """Lane b counts the cells in bins below b."""

    def __init__(self, k: VectorEmitter, counters: Counters) -> None:
        self.k, self.counters, (bins, column, window) = k, counters, counters
        self.bins, self.empty = bins, k.splat(k.constant(0, window), bins)
        self._steps, self._columns = (Array.named(k, name, column) for name in ("steps", "columns"))
        self._spilled = Array(k, k.stack(bins * window.size), window)
        with k.loop(0, bins, entered=True) as number:
            self._steps[number * bins] = k.vector(range(bins), column) > number.to(column)

    def of_one(self, number: Value) -> Value:
        """The histogram of one cell in this bin."""
        return self._steps.load(number.to(I64) * self.bins, self.bins)

    def bin_of(self, window: Value, rank: Value) -> Value:
        return self.k.count_lanes(window <= rank.to(window.type)) - 1

    def locate(self, window: Value, side: Side, output: Value) -> None:
        """Note the bin that holds a window's rank in "places", and the rank within that bin in "lefts"."""
        rank = side.array("ranks", I32)[output]
        side.array("places", I32)[output] = number = self.bin_of(window, rank)
        self._spilled[0] = window
        side.array("lefts", I32)[output] = rank - self._spilled[number].to(I32)

    @contextlib.contextmanager
    def rows(
        self, tile: RankTile, clear: Callable[[], None], move: Callable[[Value, Value, int], Value]
    ) -> Iterator[TileRow]:
        """Loop over the rows of outputs, with the columns brought to each.

        `move(cell, column, sign)` is told of each cell that enters or leaves, and returns its bin.
        """
        k, width = self.k, tile.inner.length
        *planes, down = tile.outer
        with k.loops([(0, axis.outputs) for axis in planes], entered=True) as places:
            self._columns.fill(width * self.bins, k.constant(0, self.counters.column))
            clear()
            corner = tile.offset([place * axis.step for place, axis in zip(places, planes, strict=True)])
            entered = k.variable(k.index(0))
            with k.loop(0, down.outputs, entered=True) as output:
                top = output * down.step
                ranges: list[tuple[Index, Index]] = [(entered.get(), top + down.window)]
                with k.loops(ranges + [(0, axis.window) for axis in planes], entered=True) as (row, *taps):
                    entering = corner + tile.offset(taps) + row * width
                    leaving = entering - down.window * width
                    for is_full in k.branches(row >= down.window):
                        with k.loop(0, width, entered=True) as column:
                            counts = self._column(column) + self.of_one(move(entering + column, column, 1))
                            if is_full:
                                counts -= self.of_one(move(leaving + column, column, -1))
                            self._columns[column * self.bins] = counts
                entered.set(top + down.window)
                yield TileRow([*places, output], corner + top * width)

    def _column(self, column: Value) -> Value:
        return self._columns.load(column * self.bins, self.bins)

    def locate_row(self, tile: RankTile, side: Side) -> None:
        k, axis = self.k, tile.inner
        window = k.variable(self.empty)

        def counts(column: Value) -> Value:
            return self._column(column).to(self.counters.window)

        with k.loop(0, axis.window - axis.step) as column:
            window.set(window.get() + counts(column))
        with k.loop(0, axis.outputs, entered=True) as output:
            with k.loop(0, axis.step, entered=True) as column:
                window.set(window.get() + counts(axis.window - axis.step + output * axis.step + column))
            self.locate(window.get(), side, output)
            with k.loop(0, axis.step, entered=True) as column:
                window.set(window.get() - counts(output * axis.step + column))
