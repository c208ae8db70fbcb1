"""Replacing each cell of a tile by its rank in the tile. Equal cells rank in their own order.

What is sorted is a word: whether the cell is absent, then its key, then its number. Words of 64 bits are
compared as floats, for which processors have a minimum and a maximum.
"""

from __future__ import annotations

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.rank.large import bitonic
from poolkit.backends.cpu.window.rank.large.scratch import Array
from poolkit.backends.cpu.window.rank.large.tile import ABSENT, RankTile
from poolkit.formulas.emitter import F64, I64, U8, U32, U64, ScalarType, Value
from poolkit.spec.dtypes import DType

MOST_CELLS = 1 << 24
_ABSENT_BIT = {U32: 31, U64: 61}
_NORMAL = 1 << 61  # added to 62 bits, it makes a positive, normal float64


def word_type(source: DType, cells: int) -> ScalarType:
    return U32 if cells << source.bits <= 1 << _ABSENT_BIT[U32] else U64


def fewest_cells(target: Target) -> int:
    return bitonic.GROUP * target.vector_bytes // 4


def buffers(source: DType, cells: int) -> dict[str, int]:
    """For tiles of up to `cells`, a power of two."""
    sizes = {"words": cells * word_type(source, cells).size, "ordinals": 4 * cells, "flags": cells}
    return sizes | {"values": cells * source.size, "keys": 8 * cells * (source.size == 8)}


class Ordinals:
    def __init__(self, k: VectorEmitter, tile: RankTile, word: ScalarType) -> None:
        self.k, self._tile, self._word = k, tile, word
        self._lanes = k.target.vector_bytes // word.size
        self._words, self._keys = Array.named(k, "words", word), Array.named(k, "keys", U64)
        self.ranks = Array.named(k, "ordinals", U32)  # by cell
        self._cell_bits = 64 - k.count_bits("leading", k.maximum(tile.cells, fewest_cells(k.target)) - 1)
        self._count = k.index(1) << self._cell_bits
        self._vector_bits = self._cell_bits - (self._lanes.bit_length() - 1)
        self._vectors = k.index(1) << self._vector_bits

    def cell(self, rank: Value) -> Value:
        return self._cell_of(self._words[self._place(rank)])

    def _place(self, rank: Value) -> Value:
        return (rank & (self._vectors - 1)) * self._lanes + (rank >> self._vector_bits)

    def _cell_of(self, word: Value) -> Value:
        return (word & (self._count - 1).to(word.type)).to(I64)

    def sort(self) -> None:
        k, words = self.k, self._words
        self._pack()
        sortable = words if self._word == U32 else Array(k, words.address, F64)
        if self._tile.pooling.source.size < 8:
            bitonic.sort(k, sortable, self._vectors)
        else:
            # A word has room for only the leading bits of such a key, which nearly always decide.
            used = k.variable(_ABSENT_BIT[U64] - self._cell_bits)
            with k.forever():
                bitonic.sort(k, sortable, self._vectors)
                k.break_if(self._is_sorted())
                used.set(self._repack(used.get()))
        with k.loop(0, self._vectors, entered=True) as vector:
            for lane in range(self._lanes):
                self.ranks[self._cell_of(words[vector * self._lanes + lane])] = vector + self._vectors * lane

    def _pack(self) -> None:
        k, tile, word, lanes = self.k, self._tile, self._word, self._lanes
        (tile.flags + tile.cells).fill(self._count - tile.cells, k.constant(1 << ABSENT, U8))
        with k.loop(0, self._count, lanes, entered=True) as cell:
            key, is_absent = tile.keys(cell, lanes)
            key = key.view(key.type.unsigned) ^ (key.type.is_signed << (key.type.bits - 1))
            room = _ABSENT_BIT[word] - key.type.bits
            if room < 0:
                self._keys[cell] = key
            leading = key.to(word) << room if room >= 0 else (key >> -room) & (-self._count).to(word)
            cells = cell.to(word) + k.vector(range(lanes), word)
            packed = k.select(is_absent, 1 << _ABSENT_BIT[word], leading) | cells
            self._words[cell] = packed + _NORMAL * (word == U64)

    def _is_sorted(self) -> Value:
        k, lanes = self.k, self._lanes

        def keys(vector: Value) -> Value:
            cells = [self._cell_of(self._words[vector * lanes + lane]) for lane in range(lanes)]
            return k.join([self._keys[cell] for cell in cells])

        before = [k.splat(k.constant(0, U64), lanes), keys(self._vectors - 1)]
        previous = k.variable(k.shuffle(before, range(lanes - 1, 2 * lanes - 1)))
        descents = k.variable(k.constant(0, U64), lanes)
        with k.loop(0, self._vectors, entered=True) as vector:
            current = keys(vector)
            descents.set(descents.get() | k.select(current < previous.get(), -1, k.constant(0, U64)))
            previous.set(current)
        return ~k.any(descents.get().ne(0))

    def _repack(self, used: Value) -> Value:
        """Words that go by the first rank of their run of ties, then by the key's next bits."""
        k, bits = self.k, self._cell_bits.to(U64)
        room = _ABSENT_BIT[U64] - 2 * bits
        run, previous = k.variable(k.constant(0, U64)), k.variable(k.constant(0, U64))
        with k.loop(0, self._count, entered=True) as rank:
            word = self._words[self._place(rank)]
            cell = self._cell_of(word)
            run.set(k.select((word >> bits).eq(previous.get()), run.get(), rank.to(U64)))
            previous.set(word >> bits)
            following = self._keys[cell] << used.to(U64) >> (64 - room)
            self._words[self._place(rank)] = (
                (run.get() << room | following) << bits | cell.to(U64)
            ) + _NORMAL
        return used + room.to(I64)
