"""Quantiles of large boxes of bytes, from coarse and fine histograms of columns (Perreault and Hébert).

Their method updates a window's fine histograms lazily, and branches at each output. Here a narrow window adds
up the one that it needs from its columns. Wider ones take prefix sums along the row, for those coarse bins
that hold one of its results.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import Index, VectorEmitter
from poolkit.backends.cpu.window.rank.large.columns import Counters, Histograms
from poolkit.backends.cpu.window.rank.large.counts import Counts
from poolkit.backends.cpu.window.rank.large.results import Found, write_row
from poolkit.backends.cpu.window.rank.large.scratch import Array, Side
from poolkit.backends.cpu.window.rank.large.tile import RankTile
from poolkit.backends.cpu.window.rank.large.tiling import RankTileSignature
from poolkit.formulas.emitter import I32, I64, U8, Value
from poolkit.formulas.ranks import from_key, key_type

BINS = 16
NARROW = 16  # columns
_UNROLL = 4


@dataclass(frozen=True)
class HistogramSignature:
    tile: RankTileSignature
    counters: Counters
    is_narrow: bool  # over half of NARROW wide and up to it, with counts that are bytes


def emit(k: VectorEmitter, signature: HistogramSignature) -> None:
    histograms = Histograms(k, signature.counters)
    with k.loop(k.begin, k.end) as task:
        tile = RankTile(k, signature.tile, task)
        with k.when(tile.has_outputs):
            _emit_tile(
                k, tile, histograms, (_NarrowSums if signature.is_narrow else _PrefixSums)(tile, histograms)
            )


def _emit_tile(k: VectorEmitter, tile: RankTile, histograms: Histograms, fine: _Fine) -> None:
    source, counts = tile.pooling.source, Counts(tile)
    keys, sign = Array(k, tile.values.address, U8), 128 * key_type(source).is_signed

    def move(cell: Value, column: Value, sign: int) -> Value:
        key = keys[cell].to(I64)
        held, change = fine.columns + fine.place(key & -BINS, column), histograms.of_one(key & (BINS - 1))
        held[0] = held.load(0, BINS) + change if sign > 0 else held.load(0, BINS) - change
        return key >> 4

    def found(side: Side, output: Value) -> Found:
        key = side.array("places", I32).load(output, tile.lanes).to(U8) ^ sign
        return Found(from_key(key.view(key_type(source)), source))

    counts.start(tile.read())
    with k.loop(0, tile.cells, k.target.vector_bytes, entered=True) as cell:
        keys[cell] = tile.keys(cell, k.target.vector_bytes)[0].view(U8) ^ sign
    with histograms.rows(tile, fine.clear, move) as row:
        counts.move_to(row)
        for side in counts.sides():
            histograms.locate_row(tile, side)
            places, lefts = side.array("places", I32), side.array("lefts", I32)
            window = fine.windows(places)
            with k.loop(0, tile.inner.outputs, entered=True) as output:
                lowest = places[output].to(I64) * BINS
                histogram = window(fine.place(lowest, output * tile.inner.step))
                places[output] = lowest + histograms.bin_of(histogram, lefts[output])
        write_row(counts, row, found)


class _Fine(ABC):
    """The fine histograms of the columns, which for each coarse bin are side by side."""

    def __init__(self, tile: RankTile, histograms: Histograms) -> None:
        self.k, self.tile, self.counters = tile.k, tile, histograms.counters
        self.columns = Array.named(tile.k, "fine", self.counters.column)

    def place(self, lowest: Value, column: Index) -> Value:
        """Of a column's histogram for the coarse bin that starts at this key."""
        return lowest * self.k.parameter("fine columns") + column * BINS

    def clear(self) -> None:
        self.columns.fill(self.place(self.k.index(BINS * BINS), 0), self.k.constant(0, self.columns.type))

    @abstractmethod
    def windows(self, bins: Array) -> Callable[[Value], Value]:
        """Given the coarse bins of a row's outputs: from the place of a first column to its window's sum."""


class _NarrowSums(_Fine):
    def windows(self, bins: Array) -> Callable[[Value], Value]:
        k, lanes = self.k, self.k.target.vector_bytes
        # Through memory, or LLVM would compare again for each window.
        table = Array.named(k, "fine sums", U8)
        for column in range(NARROW // 2, NARROW):
            table[column * BINS] = k.splat((column - self.tile.inner.window) >> 63, BINS)
        masks = {at: table.load(at, lanes) for at in range(NARROW // 2 * BINS, NARROW * BINS, lanes)}

        def window(first: Value) -> Value:
            columns = self.columns + first
            parts = [columns.load(at, lanes) & masks.get(at, -1) for at in range(0, NARROW * BINS, lanes)]
            total = sum(parts[1:], parts[0])
            parts = [k.shuffle(total, range(at, at + BINS)) for at in range(0, lanes, BINS)]
            return sum(parts[1:], parts[0])

        return window


class _PrefixSums(_Fine):
    def windows(self, bins: Array) -> Callable[[Value], Value]:
        k, axis, sums = self.k, self.tile.inner, Array.named(self.k, "fine sums", self.counters.window)
        wanted = k.variable(self._among(bins))
        with k.forever():
            first = self.place(k.count_bits("trailing", wanted.get()).to(I64) * BINS, 0)
            total = k.variable(k.constant(0, sums.type), BINS)
            with k.loop(first, first + (axis.length + 1) * BINS, _UNROLL * BINS, entered=True) as group:
                for at in range(0, _UNROLL * BINS, BINS):
                    (sums + group)[at] = total.get()
                    total.set(total.get() + (self.columns + group).load(at, BINS).to(sums.type))
            wanted.set(wanted.get() & (wanted.get() - 1))
            k.break_if(wanted.get().eq(0))
        return lambda first: (sums + axis.window * BINS).load(first, BINS) - sums.load(first, BINS)

    def _among(self, bins: Array) -> Value:
        """A bit for each bin that is named."""
        k, lanes, outputs = self.k, self.tile.lanes, self.tile.inner.outputs
        bins[outputs] = k.splat(bins[0], lanes)
        bits = k.variable(k.constant(0, I32), lanes)
        with k.loop(0, outputs, lanes, entered=True) as output:
            bits.set(bits.get() | k.constant(1, I32) << bins.load(output, lanes))
        return k.or_lanes(bits.get())
