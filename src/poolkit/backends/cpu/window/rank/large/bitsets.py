"""Quantiles of large windows of any type, from the set of a tile's ranks that each window holds (Suomela).

A histogram over the ranks names the few words of the set to look in, and popcounts find the bit. No branch
depends on the data. (A cursor that follows the result is a little faster on a noisy series, and many times
slower on one that alternates.) Each step has its own loop over a row of outputs: in one loop they are a chain
of some seventy cycles, too long to overlap with the next.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.rank.large.columns import Counters, Histograms
from poolkit.backends.cpu.window.rank.large.counts import Counts
from poolkit.backends.cpu.window.rank.large.ordinals import Ordinals
from poolkit.backends.cpu.window.rank.large.results import Found, write_row
from poolkit.backends.cpu.window.rank.large.scratch import Array, Side
from poolkit.backends.cpu.window.rank.large.tile import RankTile, TileRow
from poolkit.backends.cpu.window.rank.large.tiling import RankTileSignature
from poolkit.formulas.emitter import I32, I64, U64, ScalarType, Value

MOST_UNROLLED_WORDS = 8
_LINE = 8  # words


@dataclass(frozen=True)
class BitsetSignature:
    tile: RankTileSignature
    word: ScalarType  # what is sorted
    counters: Counters
    words: int | None  # of the set, in a bin; None if they are a multiple of MOST_UNROLLED_WORDS
    by_columns: bool


def emit(k: VectorEmitter, signature: BitsetSignature) -> None:
    histograms = Histograms(k, signature.counters)
    with k.loop(k.begin, k.end) as task:
        tile = RankTile(k, signature.tile, task)
        with k.when(tile.has_outputs):
            (_ColumnSearch if signature.by_columns else _ChordSearch)(k, signature, tile, histograms).run()


class _Search(ABC):
    def __init__(
        self, k: VectorEmitter, signature: BitsetSignature, tile: RankTile, histograms: Histograms
    ) -> None:
        self.k, self.tile, self.histograms = k, tile, histograms
        self.counts, self.ordinals = Counts(tile), Ordinals(k, tile, signature.word)
        self._known_words = signature.words
        self._words = k.index(signature.words) if signature.words else k.parameter("bin words")
        self.moving, self.set_words = Array.named(k, "moving set", U64), self._words * histograms.bins

    def run(self) -> None:
        tile = self.tile

        def found(side: Side, output: Value) -> Found:
            cells = side.array("cells", I32).load(output, tile.lanes) if tile.pooling.reports_winner else None
            return Found(side.array("found", tile.values.type).load(output, tile.lanes), cells)

        self.counts.start(tile.read())
        self.ordinals.sort()
        with self.rows() as row:
            self.counts.move_to(row)
            self.find_words(row)
            for side in self.counts.sides():
                self._find_cells(side)
            write_row(self.counts, row, found)

    @abstractmethod
    def rows(self) -> AbstractContextManager[TileRow]:
        """Loop over the tile's rows of outputs."""

    @abstractmethod
    def find_words(self, row: TileRow) -> None:
        """For each output, note a word's number in "places", its "bits", and the rank in it in "lefts"."""

    def _find_cells(self, side: Side) -> None:
        k, tile = self.k, self.tile
        with k.loop(0, tile.inner.outputs, entered=True) as output:
            bit = _nth_bit(k, side.array("bits", U64)[output], side.array("lefts", I32)[output].to(U64))
            cell = self.ordinals.cell(side.array("places", I32)[output].to(I64) * 64 + bit.to(I64))
            side.array("found", tile.values.type)[output] = tile.values[cell]
            if tile.pooling.reports_winner:
                side.array("cells", I32)[output] = cell

    def clear(self) -> None:
        self.moving.fill(self.set_words, self.k.constant(0, U64))

    def flip(self, cell: Value) -> Value:
        """Put a cell into the moving set or take it out. Returns its rank."""
        rank = self.ordinals.ranks[cell].to(U64)
        self.moving[rank >> 6] ^= self.k.constant(1, U64) << (rank & 63)
        return rank.to(I64)

    def bin_of(self, rank: Value) -> Value:
        return rank.to(I64) >> (self.k.count_bits("trailing", self._words) + 6)

    def find_word(self, side: Side, output: Value, *sets: Array) -> None:
        """From a bin and a rank in it to a word of the sets' intersection and a rank in that."""
        k, known = self.k, self._known_words
        places, lefts = side.array("places", I32), side.array("lefts", I32)
        first = places[output].to(I64) * self._words

        def word(number: Value) -> Value:
            bits = [(members + first)[number] for members in sets]
            return bits[0] & bits[-1]

        found = k.index(0)
        if known != 1:
            state = k.variable((lefts[output], lefts[output], k.constant(0, I32)))
            unrolled = known or MOST_UNROLLED_WORDS
            with k.loop(0, self._words, unrolled, entered=True) as group:
                left, least, excess = state.get()
                for at in range(unrolled - bool(known)):  # the last word of all need not be counted
                    left -= k.count_bits("set", word(group + at)).to(I32)
                    least, excess = k.choose(left < 0, least, left, unpredictable=True), excess + (left >> 31)
                state.set((left, least, excess))
            _, least, excess = state.get()
            found = self._words - bool(known) + excess.to(I64)
            places[output], lefts[output] = first + found, least
        side.array("bits", U64)[output] = word(found)


class _ColumnSearch(_Search):
    """A box holds the ranks that its rows and its columns share, so it costs the same at any size."""

    def _column_set(self, output: Value) -> Array:
        # A line more than a set, or all would fall on the same few places in the cache.
        return Array.named(self.k, "column sets", U64) + output * (self.set_words + _LINE)

    @contextlib.contextmanager
    def rows(self) -> Iterator[TileRow]:
        k, tile, axis = self.k, self.tile, self.tile.inner

        def flip_columns(begin: Value, end: Value) -> None:
            with k.loop(begin, end) as column, k.loop(column, tile.cells, axis.length, entered=True) as cell:
                self.flip(cell)

        self.clear()
        flip_columns(k.index(0), axis.window - axis.step)
        with k.loop(0, axis.outputs, entered=True) as output:
            left = output * axis.step
            flip_columns(left + axis.window - axis.step, left + axis.window)
            with k.loop(0, self.set_words, _LINE, entered=True) as word:
                self._column_set(output)[word] = self.moving.load(word, _LINE)
            flip_columns(left, left + axis.step)
        with self.histograms.rows(tile, self.clear, lambda cell, *_: self.bin_of(self.flip(cell))) as row:
            yield row

    def find_words(self, row: TileRow) -> None:
        for side in self.counts.sides():
            self.histograms.locate_row(self.tile, side)
            with self.k.loop(0, self.tile.inner.outputs, entered=True) as output:
                self.find_word(side, output, self.moving, self._column_set(output))


class _ChordSearch(_Search):
    """Any window moves its histogram and its set along by the ends of its chords."""

    @contextlib.contextmanager
    def rows(self) -> Iterator[TileRow]:
        outer = self.tile.outer
        with self.k.loops([(0, axis.outputs) for axis in outer], entered=True) as outputs:
            corner = [at * axis.step for at, axis in zip(outputs, outer, strict=True)]
            yield TileRow(outputs, self.tile.offset(corner))

    @contextlib.contextmanager
    def _sliding(self, row: TileRow, move: Callable[[Value, int], object]) -> Iterator[Value]:
        """Loop over a row's outputs. `move(cell, sign)` is told of each cell that enters or leaves."""
        k, tile, axis = self.k, self.tile, self.tile.inner
        with tile.chords() as (start, end), k.loop(row.first + start, row.first + end, entered=True) as cell:
            move(cell, 1)
        with k.loop(0, axis.outputs, entered=True) as output:
            yield output
            with k.when(output + 1 < axis.outputs), k.loop(0, axis.step, entered=True) as moved:
                corner = row.first + output * axis.step + moved
                with tile.chords() as (start, end):
                    move(corner + end, 1)
                    move(corner + start, -1)

    def find_words(self, row: TileRow) -> None:
        histograms, window = self.histograms, self.k.variable(self.histograms.empty)

        def count(cell: Value, sign: int) -> None:
            change = histograms.of_one(self.bin_of(self.ordinals.ranks[cell]))
            window.set(window.get() + change if sign > 0 else window.get() - change)

        with self._sliding(row, count) as output:
            for side in self.counts.sides():
                histograms.locate(window.get(), side, output)
        self.clear()
        with self._sliding(row, lambda cell, _: self.flip(cell)) as output:
            for side in self.counts.sides():
                self.find_word(side, output, self.moving)


def _nth_bit(k: VectorEmitter, word: Value, rank: Value) -> Value:
    # Before Zen 3, AMD's deposit takes a few cycles for each bit.
    if k.target.has("bmi2") and k.target.cpu not in ("bdver4", "znver1", "znver2"):
        alone = k.intrinsic("x86.bmi.pdep.64", U64, 1, k.constant(1, U64) << rank, word)
        return k.count_bits("trailing", alone)
    place = k.constant(0, U64)
    for width in (32, 16, 8, 4, 2, 1):
        below = k.count_bits("set", (word >> place) & ((1 << width) - 1))
        is_above = ((below - rank - 1).to(I64) >> 63).to(U64)
        rank, place = rank - (below & is_above), place + (is_above & width)
    return place
