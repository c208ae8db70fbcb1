"""Quantiles of large windows of any type, from the set of a tile's ranks that each window holds (Suomela).

A histogram over the ranks names the few words of the set to look in, and popcounts find the bit. A box's set
is that of its rows and'ed with that of its columns, so it costs the same at any size. Any other window moves
its set and its histogram along by the ends of its chords. No branch depends on the data.

Each step of the search has its own loop over a row of outputs: in one loop they are a chain of some seventy
cycles, too long for the processor to overlap with the next.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.rank.large.columns import Counters, Histograms
from poolkit.backends.cpu.window.rank.large.ordinals import Ordinals
from poolkit.backends.cpu.window.rank.large.tile import Array, Found, Row, Side, Tile
from poolkit.backends.cpu.window.rank.large.tiling import TileSignature
from poolkit.formulas.emitter import I32, I64, U64, ScalarType, Value

MOST_UNROLLED_WORDS = 8


@dataclass(frozen=True)
class BitsetSignature:
    tile: TileSignature
    word: ScalarType  # what is sorted
    counters: Counters
    words: int | None  # of the set, in a bin; None if they are a multiple of MOST_UNROLLED_WORDS
    by_columns: bool


def emit(k: VectorEmitter, signature: BitsetSignature) -> None:
    histograms = Histograms(k, signature.counters)
    with k.loop(k.begin, k.end) as task:
        tile = Tile(k, signature.tile, task)
        with k.when(tile.has_outputs):
            _Search(k, signature, histograms, tile).run()


class _Search:
    def __init__(
        self, k: VectorEmitter, signature: BitsetSignature, histograms: Histograms, tile: Tile
    ) -> None:
        self.k, self.signature, self.histograms, self.tile = k, signature, histograms, tile
        self.ordinals = Ordinals(k, tile, signature.word)
        self.words = k.index(signature.words) if signature.words else k.parameter("bin words")
        self.set_words = self.words * histograms.bins
        self.moving = Array.named(k, "moving set", U64)

    def run(self) -> None:
        tile, by_columns = self.tile, self.signature.by_columns
        tile.read()
        self.ordinals.sort()
        with self._box_rows() if by_columns else self._chord_rows() as row:
            tile.rank_row(row)
            (self._search_boxes if by_columns else self._search_chords)(row)
            for side in tile.sides():
                self._find_cells(side)

            def found(side: Side, output: Value) -> Found:
                cells = side.array("cells", I32).load(output, tile.lanes)
                return Found(side.array("found", tile.values.type).load(output, tile.lanes), cells)

            tile.write_row(row, found)

    def _flip(self, cell: Value) -> None:
        """Put a cell into the moving set or take it out."""
        rank = self.ordinals.ranks[cell].to(U64)
        self.moving[rank >> 6] ^= self.k.constant(1, U64) << (rank & 63)

    def _bin(self, cell: Value) -> Value:
        return self.ordinals.ranks[cell].to(I64) >> (self.k.count_bits("trailing", self.words) + 6)

    def _clear(self) -> None:
        self.moving.fill(self.set_words, self.k.constant(0, U64))

    # Boxes

    def _column_set(self, output: Value) -> Array:
        # A line more than a set, or all would fall on the same few places in the cache.
        return Array.named(self.k, "column sets", U64) + output * (self.set_words + 8)

    @contextlib.contextmanager
    def _box_rows(self) -> Iterator[Row]:
        k, tile, axis = self.k, self.tile, self.tile.inner

        def flip_columns(begin: Value, end: Value) -> None:
            with k.loop(begin, end) as column, k.loop(column, tile.cells, axis.length, entered=True) as cell:
                self._flip(cell)

        def move(cell: Value, column: Value, sign: int) -> Value:
            number = self._bin(cell)
            self._flip(cell)
            return number

        self._clear()
        flip_columns(k.index(0), axis.window - axis.step)
        with k.loop(0, axis.outputs, entered=True) as output:
            left = output * axis.step
            flip_columns(left + axis.window - axis.step, left + axis.window)
            with k.loop(0, self.set_words, 8, entered=True) as word:
                self._column_set(output)[word] = self.moving.load(word, 8)
            flip_columns(left, left + axis.step)
        with self.histograms.rows(tile, self._clear, move) as row:
            yield row

    def _search_boxes(self, row: Row) -> None:
        for side in self.tile.sides():
            self.histograms.locate_row(self.tile, side)
            with self.k.loop(0, self.tile.inner.outputs, entered=True) as output:
                self._find_word(side, output, self.moving, self._column_set(output))

    # Chords

    @contextlib.contextmanager
    def _chord_rows(self) -> Iterator[Row]:
        outer = self.tile.outer
        with self.k.loops([(0, axis.outputs) for axis in outer], entered=True) as outputs:
            yield Row(
                outputs, self.tile.offset([at * axis.step for at, axis in zip(outputs, outer, strict=True)])
            )

    @contextlib.contextmanager
    def _sliding(self, row: Row, move: Callable[[Value, Value | None], None]) -> Iterator[Value]:
        """Loop over a row's outputs. `move` is told of each cell that enters, and of any that leaves."""
        k, tile, axis = self.k, self.tile, self.tile.inner
        with tile.chords() as (start, end), k.loop(row.first + start, row.first + end, entered=True) as cell:
            move(cell, None)
        with k.loop(0, axis.outputs, entered=True) as output:
            yield output
            with k.when(output + 1 < axis.outputs), k.loop(0, axis.step, entered=True) as moved:
                corner = row.first + output * axis.step + moved
                with tile.chords() as (start, end):
                    move(corner + end, corner + start)

    def _search_chords(self, row: Row) -> None:
        histograms, window = self.histograms, self.k.variable(self.histograms.empty)

        def count(entering: Value, leaving: Value | None) -> None:
            change = histograms.of_one(self._bin(entering))
            window.set(
                window.get() + (change if leaving is None else change - histograms.of_one(self._bin(leaving)))
            )

        def flip(entering: Value, leaving: Value | None) -> None:
            self._flip(entering)
            if leaving is not None:
                self._flip(leaving)

        with self._sliding(row, count) as output:
            for side in self.tile.sides():
                histograms.locate(window.get(), side, output)
        self._clear()
        with self._sliding(row, flip) as output:
            for side in self.tile.sides():
                self._find_word(side, output, self.moving)

    # Searching

    def _find_word(self, side: Side, output: Value, *sets: Array) -> None:
        """From a bin and a rank in it to a word of the sets' intersection and a rank in that."""
        k, words = self.k, self.signature.words
        places, ranks = side.array("places", I32), side.array("lefts", I32)
        first = places[output].to(I64) * self.words

        def word(number: Value) -> Value:
            bits = [(members + first)[number] for members in sets]
            return bits[0] & bits[-1]

        found = k.index(0)
        if words != 1:
            state = k.variable((ranks[output], ranks[output], k.constant(0, I32)))
            unrolled = words or MOST_UNROLLED_WORDS
            with k.loop(0, self.words, unrolled, entered=True) as group:
                left, least, excess = state.get()
                for at in range(unrolled - bool(words)):
                    left -= k.count_bits("set", word(group + at)).to(I32)
                    least, excess = k.choose(left < 0, least, left, unpredictable=True), excess + (left >> 31)
                state.set((left, least, excess))
            _, least, excess = state.get()
            found = self.words - bool(words) + excess.to(I64)
            places[output], ranks[output] = first + found, least
        side.array("bits", U64)[output] = word(found)

    def _find_cells(self, side: Side) -> None:
        k, tile = self.k, self.tile
        places, cells = side.array("places", I32), side.array("cells", I32)
        with k.loop(0, tile.inner.outputs, entered=True) as output:
            bit = _nth_bit(k, side.array("bits", U64)[output], side.array("lefts", I32)[output].to(U64))
            cell = self.ordinals.cell(places[output].to(I64) * 64 + bit.to(I64))
            side.array("found", tile.values.type)[output] = tile.values[cell]
            if tile.pooling.reports_winner:
                cells[output] = cell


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
