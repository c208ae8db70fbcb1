"""How many elements each window of a tile holds, and so which ranks its quantile lies between."""

from __future__ import annotations

from collections.abc import Iterator

from poolkit.backends.cpu.codegen.emitter import Index
from poolkit.backends.cpu.window.rank.large.scratch import Array, Side
from poolkit.backends.cpu.window.rank.large.tile import ABSENT, NAN, NEGATIVE, RankTile, TileRow, has_flag
from poolkit.formulas.emitter import I32, TRUTH, U8, Value
from poolkit.formulas.ranks import quantile_ranks


class Counts:
    """Of the flags in each window of a row. A task that holds several tiles gives each its own `slot`."""

    def __init__(self, tile: RankTile, slot: Index = 0) -> None:
        k, pooling = tile.k, tile.pooling
        self.k, self.tile = k, tile
        counted = [ABSENT] + [NAN] * (pooling.source.is_float and not pooling.skipna)
        counted += [NEGATIVE] * tile.signs_zeros
        self.of = {bit: Array.named(k, f"counts{bit}", I32) + slot for bit in counted}
        self._ranks = [Side(k, number).array("ranks", I32) + slot for number in range(2)]
        self._seen = k.variable(k.constant(0, U8))
        self.has_pairs = k.variable(k.constant(True, TRUTH))  # the two ranks differ somewhere in the row
        low, high, _ = quantile_ranks(k, pooling, tile.arguments, k.parameter("taps", I32))
        self.usual_ranks = low, high  # in a window that lacks nothing

    @property
    def vary(self) -> Value:
        return self._seen.get().ne(0)

    def start(self, seen: Value) -> None:
        """For a tile that has been read, and has these flags."""
        k, outputs = self.k, self.tile.inner.outputs
        self._seen.set(seen)
        self.has_pairs.set(self.usual_ranks[0].ne(self.usual_ranks[1]))
        for array, rank in zip(self._ranks, self.usual_ranks, strict=True):
            array.fill(outputs, rank)
        for bit, counts in self.of.items():
            counts.fill(outputs, k.constant(0, I32))
            with k.when(has_flag(seen, bit)):
                self._sum_flags(bit)

    def move_to(self, row: TileRow) -> None:
        """Fill the counts, and each side's "ranks"."""
        k, tile = self.k, self.tile
        with k.when(self.vary):
            for bit in self.of:
                with k.when(has_flag(self._seen.get(), bit)):
                    self._count_row(bit, row.first)
            differs = k.variable(k.constant(0, I32), tile.lanes)
            with k.loop(0, tile.inner.outputs, tile.lanes, entered=True) as output:
                count, has_nan = self.elements(output)
                low, high, _ = quantile_ranks(k, tile.pooling, tile.arguments, count)
                if has_nan is not None and tile.pooling.reports_winner:  # the last NaN wins
                    low, high = (k.select(has_nan, count - 1, rank) for rank in (low, high))
                self._ranks[0][output], self._ranks[1][output] = low, high
                differs.set(differs.get() | k.select(tile.is_output(output), low ^ high, 0))
            self.has_pairs.set(k.any(differs.get().ne(0)))

    def elements(self, output: Value) -> tuple[Value, Value | None]:
        """How many a vector of windows holds, and whether a NaN that propagates is one."""
        found = {bit: counts.load(output, self.tile.lanes) for bit, counts in self.of.items()}
        return self.k.parameter("taps", I32) - found[ABSENT], found[NAN].ne(0) if NAN in found else None

    def sides(self) -> Iterator[Side]:
        """Emits a loop's body for the lower side, and for the higher in rows where that differs."""
        yield Side(self.k, 0)
        if self.tile.pooling.formula.interpolates:
            with self.k.when(self.has_pairs.get()):
                yield Side(self.k, 1)

    def _sum_flags(self, bit: int) -> None:
        """A summed-area table, in which each row carries on from the end of the one above."""
        k, tile, sums = self.k, self.tile, Array.named(self.k, f"sums{bit}", I32)
        if tile.outer:
            sums.fill(tile.inner.length, k.constant(0, I32))
        total = k.variable(k.constant(0, I32))
        with k.loop(0, tile.cells + 1, entered=True) as cell:
            (sums + tile.inner.length)[cell] = total.get() + sums[cell] if tile.outer else total.get()
            total.set(total.get() + ((tile.flags[cell].to(I32) >> bit) & 1))

    def _count_row(self, bit: int, first: Value) -> None:
        k, tile, axis, counts = self.k, self.tile, self.tile.inner, self.of[bit]
        sums = Array.named(k, f"sums{bit}", I32) + first
        is_box = bool(tile.outer) and not tile.signature.has_footprint  # then a plane's chords go as one
        rows = tile.outer[-1].window if is_box else 1
        with k.loop(0, (axis.outputs - 1) * axis.step + 1, tile.lanes, entered=True) as column:
            count = k.variable(k.constant(0, I32), tile.lanes)
            with tile.chords(of_first_rows=is_box) as (start, end):
                below, above = (
                    (row + end).load(column, tile.lanes) - (row + start).load(column, tile.lanes)
                    for row in (sums + rows * axis.length, sums)
                )
                count.set(count.get() + (below - above if tile.outer else below))
            counts[column] = count.get()
        if tile.signature.is_strided:
            with k.loop(0, axis.outputs) as output:
                counts[output] = counts[output * axis.step]
