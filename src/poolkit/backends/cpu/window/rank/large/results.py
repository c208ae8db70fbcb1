"""From the order statistics that a method has found for a row of a tile, to the results in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Pointer
from poolkit.backends.cpu.window.rank.large.counts import Counts
from poolkit.backends.cpu.window.rank.large.scratch import Array, Side
from poolkit.backends.cpu.window.rank.large.tile import CONSTANT, NEGATIVE, TileRow, has_flag
from poolkit.formulas.emitter import I32, I64, Value, storage
from poolkit.formulas.ranks import Picked, finish_ranked, quantile_ranks
from poolkit.formulas.windows import tap_numbers
from poolkit.spec.dtypes import BOOL


class Found(NamedTuple):
    """An order statistic of each window in a vector."""

    value: Value
    cell: Value | None = None  # if the kernel reports winners


def write_row(counts: Counts, row: TileRow, found: Callable[[Side, Value], Found]) -> None:
    """`found` gives a vector of order statistics, from an output on."""
    k, tile, has_pairs = counts.k, counts.tile, counts.has_pairs.get()

    def write(*sides: Side) -> None:
        with k.loop(0, tile.inner.outputs, tile.lanes, entered=True) as output:
            _Vector(counts, row, output).write([found(side, output) for side in sides])

    if not tile.pooling.formula.interpolates:
        write(Side(k, 0))
    elif tile.pooling.source.is_float and not tile.pooling.post:  # worth a copy that does not interpolate
        for is_pair in k.branches(has_pairs):
            write(*(Side(k, number) for number in range(1 + is_pair)))
    else:
        write(Side(k, 0), Side(k, has_pairs.to(I64)))


class _Vector:
    """Of outputs, which may reach past the end of the row."""

    def __init__(self, counts: Counts, row: TileRow, output: Value) -> None:
        self.k, self.counts, self.tile, self.row, self.output = counts.k, counts, counts.tile, row, output
        self._left = self.tile.inner.outputs - output

    def write(self, found: Sequence[Found]) -> None:
        k, tile, pooling = self.k, self.tile, self.tile.pooling
        count, has_nan = self.counts.elements(self.output)
        *ranks, fraction = quantile_ranks(k, pooling, tile.arguments, count)
        low, *high = (self._exact(each.value, rank) for each, rank in zip(found, ranks, strict=False))
        cells = [
            k.select(tile.is_output(self.output), each.cell, 0) for each in found if each.cell is not None
        ]
        taps = (self._tap_number(cells[0]), self._tap_number(cells[-1])) if cells else None
        picked = Picked(low, high[0], fraction, taps) if high else Picked(low, taps=taps)
        results = finish_ranked(
            k,
            pooling,
            tile.arguments,
            picked,
            count=count,
            has_nan=has_nan,
            read=self._load,
            locate=lambda _: self._position(cells[0]),
        )
        is_padded = any(axis.edge == "constant" for axis in tile.axes)
        for name, value in results.items():
            if is_padded and name in ("indices", "argmax", "upper"):
                flags = tile.flags.gather(cells[-1 if name == "upper" else 0])
                value = k.select(has_flag(flags, CONSTANT), -1, value)
            self._store(name, k.splat(value, tile.lanes))

    def _exact(self, value: Value, rank: Value) -> Value:
        """An element, where its key stood for more than one pattern of bits."""
        if self.tile.pooling.source == BOOL:
            return self.k.minimum(value, 1)
        if not self.tile.signs_zeros:
            return value
        bits = value.view(value.type.unsigned)
        negatives = self.counts.of[NEGATIVE].load(self.output, value.lanes)
        zero = (rank < negatives).to(bits.type) << (bits.type.bits - 1)
        return self.k.select((bits << 1).eq(0), zero, bits).view(value.type)

    # Winners

    def _coordinates(self, cell: Value) -> list[Value]:
        return tap_numbers(
            self.k, self.tile.pooling, cell, [axis.length.to(I32) for axis in self.tile.axes], I32
        )

    def _tap_number(self, cell: Value) -> Value:
        k, tile = self.k, self.tile
        outputs = self.output.to(I32) + k.vector(range(tile.lanes), I32)
        first, number = self.row.first.to(I32) + outputs * tile.inner.step.to(I32), k.constant(0, I32)
        for axis, tap in zip(tile.axes, self._coordinates(cell - first), strict=True):
            number = number * axis.window.to(I32) + tap
        return number

    def _position(self, cell: Value) -> Value:
        position = self.k.index(0)
        for axis, at in zip(self.tile.axes, self._coordinates(cell), strict=True):
            position = position * axis.size + axis.source(at.to(I64))
        return position

    # Memory

    def _place(self, name: str) -> tuple[Pointer, Value, Array]:
        """An operand's first lane, the bytes to its next, and room for the vector."""
        k, tile, ty = self.k, self.tile, storage(self.tile.dtypes[name])
        outputs = zip(tile.axes, (*self.row.outputs, self.output), strict=True)
        start = tile.address(name, [axis.first_output + at * axis.phases for axis, at in outputs])
        return start, tile.stride(name) * tile.inner.phases, Array(k, k.stack(tile.lanes * ty.size), ty)

    def _load(self, name: str) -> Value:
        k, lanes, (start, step, held) = self.k, self.tile.lanes, self._place(name)
        for is_whole in k.branches(step.eq(held.type.size) & (self._left >= lanes)):
            if is_whole:
                held[0] = k.load(start, held.type, lanes)
            else:
                with k.loop(0, k.minimum(self._left, lanes), entered=True) as lane:
                    held[lane] = k.load(start + lane * step, held.type)
        return held.load(0, lanes)

    def _store(self, name: str, value: Value) -> None:
        k, (start, step, held) = self.k, self._place(name)
        for is_whole in k.branches(step.eq(held.type.size) & (self._left >= value.lanes)):
            if is_whole:
                k.store(start, value)
            else:
                held[0] = value
                with k.loop(0, k.minimum(self._left, value.lanes), entered=True) as lane:
                    k.store(start + lane * step, held[lane])
