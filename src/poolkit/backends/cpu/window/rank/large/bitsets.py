"""Quantiles of large windows of any type, from the set of a tile's ranks that each window holds (Suomela).

A histogram over the ranks names the few words of the set to look in, and popcounts find the bit. A box's set
is that of its rows and'ed with that of its columns, so it costs the same at any size. Any other window moves
its set and its histogram along by the ends of its chords. No branch depends on the data.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.rank.large.columns import Histograms
from poolkit.backends.cpu.window.rank.large.ordinals import Ordinals
from poolkit.backends.cpu.window.rank.large.tile import Array, Found, Row, Tile
from poolkit.backends.cpu.window.rank.large.tiling import TileSignature
from poolkit.formulas.emitter import I32, I64, U64, ScalarType, Value

MOST_UNROLLED_WORDS = 8


@dataclass(frozen=True)
class BitsetSignature:
    tile: TileSignature
    word: ScalarType  # what is sorted
    counter: ScalarType
    bins: int
    words: int | None  # of the set, in a bin; None if they are a multiple of MOST_UNROLLED_WORDS
    by_columns: bool


class _Window(NamedTuple):
    output: Value
    histogram: Value
    word: Callable[[Value], Value]  # of its set


class _Kernel:
    def __init__(
        self, k: VectorEmitter, signature: BitsetSignature, histograms: Histograms, tile: Tile
    ) -> None:
        self.k, self.signature, self.histograms, self.tile = k, signature, histograms, tile
        self.ordinals = Ordinals(k, tile, signature.word)
        self.words = k.index(signature.words) if signature.words else k.parameter("bin words")
        self.set_words = self.words * signature.bins
        self.moving = Array.named(k, "moving set", U64)
        sides = ("low", "high")[: 1 + tile.pooling.formula.interpolates]
        self.values = [Array.named(k, f"{side} values", tile.values.type) for side in sides]
        self.cells = [Array.named(k, f"{side} cells", I32) for side in sides]

    def run(self) -> None:
        k, tile, by_columns = self.k, self.tile, self.signature.by_columns
        tile.read()
        self.ordinals.sort()
        with self._box_rows() if by_columns else self._chord_rows() as row:
            has_pairs = tile.rank_row(row)
            with self._box_windows() if by_columns else self._chord_windows(row) as window:
                self._record(0, window, tile.low)
                if len(self.values) > 1:
                    with k.when(has_pairs):
                        self._record(1, window, tile.high)

            def found(output: Value) -> list[Found]:
                def load(sides: list[Array], side: int) -> Value:
                    address = k.select(has_pairs, sides[side].address, sides[0].address)
                    return (Array(k, address, sides[0].type)).load(output, tile.lanes)

                return [
                    Found(load(self.values, side), load(self.cells, side)) for side in range(len(self.values))
                ]

            tile.write_row(row, found)

    def _flip(self, members: Array, cell: Value) -> Value:
        """Put a cell into a set or take it out. Returns its bin."""
        k, rank = self.k, self.ordinals.ranks[cell].to(U64)
        members[rank >> 6] ^= k.constant(1, U64) << (rank & 63)
        return rank >> (k.count_bits("trailing", self.words) + 6).to(U64)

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
                self._flip(self.moving, cell)

        self._clear()
        flip_columns(k.index(0), axis.window - axis.step)
        with k.loop(0, axis.outputs, entered=True) as output:
            left = output * axis.step
            flip_columns(left + axis.window - axis.step, left + axis.window)
            with k.loop(0, self.set_words, 8, entered=True) as word:
                self._column_set(output)[word] = self.moving.load(word, 8)
            flip_columns(left, left + axis.step)
        with self.histograms.rows(tile, self._clear, lambda cell, *_: self._flip(self.moving, cell)) as row:
            yield row

    @contextlib.contextmanager
    def _box_windows(self) -> Iterator[_Window]:
        with self.histograms.windows(self.tile) as (output, histogram):
            yield _Window(output, histogram, lambda word: self.moving[word] & self._column_set(output)[word])

    # Chords

    @contextlib.contextmanager
    def _chord_rows(self) -> Iterator[Row]:
        tile = self.tile
        with self.k.loops([(0, axis.outputs) for axis in tile.outer], entered=True) as outputs:
            yield Row(
                outputs, tile.offset([at * axis.step for at, axis in zip(outputs, tile.outer, strict=True)])
            )

    @contextlib.contextmanager
    def _chord_windows(self, row: Row) -> Iterator[_Window]:
        k, tile, step = self.k, self.tile, self.tile.inner.step
        histogram = k.variable(self.histograms.empty)

        def flipped(cell: Value) -> Value:
            return self.histograms.of_one(self._flip(self.moving, cell))

        self._clear()
        with tile.chords() as (start, end), k.loop(row.first + start, row.first + end, entered=True) as cell:
            histogram.set(histogram.get() + flipped(cell))
        with k.loop(0, tile.inner.outputs, entered=True) as output:
            yield _Window(output, histogram.get(), self.moving.__getitem__)
            with k.when(output + 1 < tile.inner.outputs), k.loop(0, step, entered=True) as moved:
                corner = row.first + output * step + moved
                with tile.chords() as (start, end):
                    histogram.set(histogram.get() + (flipped(corner + end) - flipped(corner + start)))

    # Searching

    def _record(self, side: int, window: _Window, ranks: Array) -> None:
        cell = self.ordinals.cell(self._search(window, ranks[window.output]))
        self.values[side][window.output] = self.tile.values[cell]
        if self.tile.pooling.reports_winner:
            self.cells[side][window.output] = cell

    def _search(self, window: _Window, rank: Value) -> Value:
        """From a rank in the window to one in the tile."""
        k = self.k
        number, left = self.histograms.locate(window.histogram, rank)
        word = first = number * self.words
        if self.signature.words != 1:
            # Arithmetic on signs and a table, since LLVM turns selects in a loop into branches.
            lefts, state = Array.named(k, "lefts", I64), k.variable((left, k.index(0)))
            unrolled = self.signature.words or MOST_UNROLLED_WORDS
            with k.loop(0, self.words, unrolled, entered=True) as group:
                left, passed = state.get()
                for at in range(unrolled):
                    lefts[group + at] = left
                    if at + 1 != self.signature.words:
                        left -= k.count_bits("set", window.word(first + group + at)).to(I64)
                        passed += 1 + (left >> 63)
                state.set((left, passed))
            word, left = first + state.get()[1], lefts[state.get()[1]]
        return word * 64 + _nth_bit(k, window.word(word), left.to(U64)).to(I64)


def _nth_bit(k: VectorEmitter, word: Value, rank: Value) -> Value:
    # Before Zen 3, AMD's deposit takes a few cycles for each bit.
    if k.target.has("bmi2") and k.target.cpu not in ("bdver4", "znver1", "znver2"):
        return k.count_bits(
            "trailing", k.intrinsic("x86.bmi.pdep.64", U64, 1, k.constant(1, U64) << rank, word)
        )
    place = k.constant(0, U64)
    for width in (32, 16, 8, 4, 2, 1):
        below = k.count_bits("set", (word >> place) & ((1 << width) - 1))
        is_above = ((below - rank - 1).to(I64) >> 63).to(U64)
        rank, place = rank - (below & is_above), place + (is_above & width)
    return place


def emit(k: VectorEmitter, signature: BitsetSignature) -> None:
    histograms = Histograms(k, signature.counter, signature.bins)
    with k.loop(k.begin, k.end) as task:
        tile = Tile(k, signature.tile, task)
        with k.when(tile.has_outputs):
            _Kernel(k, signature, histograms, tile).run()
