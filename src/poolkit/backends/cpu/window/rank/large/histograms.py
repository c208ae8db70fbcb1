"""Quantiles of large boxes of bytes, from coarse and fine histograms of columns (Perreault and Hébert).

Their method updates a window's fine histograms lazily, at a cost that depends on the image. This one adds up
the one that it needs from the columns, which are side by side in memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.rank.large.columns import Histograms
from poolkit.backends.cpu.window.rank.large.tile import Array, Found, Side, Tile
from poolkit.backends.cpu.window.rank.large.tiling import TileSignature
from poolkit.formulas.emitter import I32, I64, U8, ScalarType, Value
from poolkit.formulas.ranks import from_key, key_type

BINS = 16
GROUP = 8  # columns that are added at a time
MOST_UNROLLED_GROUPS = 3


@dataclass(frozen=True)
class HistogramSignature:
    tile: TileSignature
    counter: ScalarType
    groups: int | None  # across a window, unless there are too many to unroll


def emit(k: VectorEmitter, signature: HistogramSignature) -> None:
    histograms = Histograms(k, signature.counter, BINS)
    with k.loop(k.begin, k.end) as task:
        tile = Tile(k, signature.tile, task)
        with k.when(tile.has_outputs):
            _emit_tile(k, signature, tile, histograms)


def _emit_tile(k: VectorEmitter, signature: HistogramSignature, tile: Tile, histograms: Histograms) -> None:
    source, counter, axis = tile.pooling.source, signature.counter, tile.inner
    keys, sign = Array(k, tile.values.address, U8), 128 * key_type(source).is_signed
    fine, pitch = Array.named(k, "fine", counter), k.parameter("fine columns")

    def move(cell: Value, column: Value, sign: int) -> Value:
        key = keys[cell].to(I64)
        counts, change = fine + column * BINS + (key & -BINS) * pitch, histograms.of_one(key & (BINS - 1))
        counts[0] = counts.load(0, BINS) + change if sign > 0 else counts.load(0, BINS) - change
        return key >> 4

    def found(side: Side, output: Value) -> Found:
        key = side.array("places", I32).load(output, tile.lanes).to(U8) ^ sign
        return Found(from_key(key.view(key_type(source)), source))

    tile.read()
    with k.loop(0, tile.cells, k.target.vector_bytes, entered=True) as cell:
        keys[cell] = tile.keys(cell, k.target.vector_bytes)[0].view(U8) ^ sign
    columns = _Columns(k, signature, axis.window)
    with histograms.rows(tile, lambda: fine.fill(BINS * BINS * pitch, k.constant(0, counter)), move) as row:
        tile.rank_row(row)
        for side in tile.sides():
            histograms.locate_row(tile, side)
            places, lefts = side.array("places", I32), side.array("lefts", I32)
            with k.loop(0, axis.outputs, entered=True) as output:
                lowest = places[output].to(I64) * BINS
                window = columns.added(fine + output * axis.step * BINS + lowest * pitch)
                places[output] = lowest + histograms.bin_of(window, lefts[output])
        tile.write_row(row, found)


class _Columns:
    """Adds up the histograms across a window, in groups of which the last is masked."""

    def __init__(self, k: VectorEmitter, signature: HistogramSignature, window: Value) -> None:
        self._k, self._groups, ty = k, signature.groups, signature.counter
        self._lanes = max(k.target.vector_bytes // ty.size, BINS)
        self._last = k.index((self._groups - 1) * GROUP) if self._groups else (window - 1) & -GROUP
        # Through memory, or LLVM would compare again for each window.
        self._masks = Array.named(k, "masks", ty)
        with k.loop(0, GROUP, entered=True) as column:
            self._masks[column * BINS] = k.splat((self._last + column - window) >> 63, BINS)
        self._held = self._group(self._masks)

    def _group(self, first: Array) -> list[Value]:
        return [first.load(at, self._lanes) for at in range(0, GROUP * BINS, self._lanes)]

    def added(self, columns: Array) -> Value:
        k = self._k
        last = zip(self._group(columns + self._last * BINS), self._held, strict=True)
        total = k.variable(_sum([counts & mask for counts, mask in last]))
        if self._groups:
            for group in range(self._groups - 1):
                total.set(total.get() + _sum(self._group(columns + group * GROUP * BINS)))
        else:
            with k.loop(0, self._last * BINS, GROUP * BINS, entered=True) as first:
                total.set(total.get() + _sum(self._group(columns + first)))
        return _sum([k.shuffle(total.get(), range(at, at + BINS)) for at in range(0, self._lanes, BINS)])


def _sum(parts: list[Value]) -> Value:
    return sum(parts[1:], parts[0])
