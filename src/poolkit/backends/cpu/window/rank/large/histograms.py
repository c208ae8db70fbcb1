"""Quantiles of large boxes of bytes, from coarse and fine histograms of columns (Perreault and Hébert).

Their method updates a window's fine histograms lazily, at a cost that depends on the image. This one adds up
the one that it needs from the columns, which are side by side in memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.rank.large.columns import Histograms
from poolkit.backends.cpu.window.rank.large.tile import Array, Found, Tile
from poolkit.backends.cpu.window.rank.large.tiling import TileSignature
from poolkit.formulas.emitter import I64, U8, ScalarType, Value
from poolkit.formulas.ranks import from_key, key_type

BINS = 16
_REGISTERS = 4  # of columns, added at a time


@dataclass(frozen=True)
class HistogramSignature:
    tile: TileSignature
    counter: ScalarType


def emit(k: VectorEmitter, signature: HistogramSignature) -> None:
    histograms = Histograms(k, signature.counter, BINS)
    with k.loop(k.begin, k.end) as task:
        tile = Tile(k, signature.tile, task)
        with k.when(tile.has_outputs):
            _emit_tile(k, tile, histograms)


def _emit_tile(k: VectorEmitter, tile: Tile, histograms: Histograms) -> None:
    source, counter, axis = tile.pooling.source, histograms.counter, tile.inner
    keys, sign = Array(k, tile.values.address, U8), 128 * key_type(source).is_signed
    fine, plane = Array.named(k, "fine", counter), k.parameter("fine columns") * BINS
    found = [
        Array.named(k, f"{side} values", U8)
        for side in ("low", "high")[: 1 + tile.pooling.formula.interpolates]
    ]

    def move(cell: Value, column: Value, sign: int) -> Value:
        key = keys[cell].to(I64)
        counts, change = fine + column * BINS + (key >> 4) * plane, histograms.of_one(key & 15)
        counts[0] = counts.load(0, BINS) + change if sign > 0 else counts.load(0, BINS) - change
        return key >> 4

    def search(output: Value, coarse: Value, rank: Value) -> Value:
        number, left = histograms.locate(coarse, rank)
        window = _added(k, fine + output * axis.step * BINS + number * plane, axis.window)
        return number * BINS + histograms.bin_of(histograms.empty + window, left)

    tile.read()
    with k.loop(0, tile.cells, k.target.vector_bytes, entered=True) as cell:
        keys[cell] = tile.keys(cell, k.target.vector_bytes)[0].view(U8) ^ sign
    with histograms.rows(tile, lambda: fine.fill(BINS * plane, k.constant(0, counter)), move) as row:
        has_pairs = tile.rank_row(row)
        with histograms.windows(tile) as (output, coarse):
            found[0][output] = search(output, coarse, tile.low[output])
            if len(found) > 1:
                with k.when(has_pairs):
                    found[1][output] = search(output, coarse, tile.high[output])

        def elements(output: Value) -> list[Found]:
            sides = [side.load(output, tile.lanes) for side in found]
            picked = (k.select(has_pairs, side, sides[0]) ^ sign for side in sides)
            return [Found(from_key(key.view(key_type(source)), source)) for key in picked]

        tile.write_row(row, elements)


def _added(k: VectorEmitter, columns: Array, count: Value) -> Value:
    """The sum of `count` histograms."""
    ty = columns.type
    lanes = max(k.target.vector_bytes // ty.size, BINS)
    group = _REGISTERS * lanes
    whole = (count * BINS - 1) & -group
    total = k.variable(k.constant(0, ty), lanes)
    for first in range(0, group, lanes):  # the last group, which may be partial
        wanted = k.vector([lane // BINS for lane in range(first, first + lanes)], ty) < (
            count - whole // BINS
        ).to(ty)
        total.set(
            total.get() + ((columns + first).load(whole, lanes) & k.select(wanted, -1, k.constant(0, ty)))
        )
    with k.loop(0, whole, group) as at:
        parts = [(columns + first).load(at, lanes) for first in range(0, group, lanes)]
        total.set(total.get() + sum(parts[1:], parts[0]))
    parts = [k.shuffle(total.get(), range(first, first + BINS)) for first in range(0, lanes, BINS)]
    return sum(parts[1:], parts[0])
