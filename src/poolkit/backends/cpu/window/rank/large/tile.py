"""A tile inside a kernel: copying it in, counting what its windows lack, and writing its results.

Edges, masks, NaN, dilation and layout end here. A method sees a dense box of cells in which every window is
whole, and in which absent cells need only rank last.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.backends.cpu.window.footprint import read_row
from poolkit.backends.cpu.window.rank.large.tiling import TileSignature
from poolkit.formulas.emitter import I32, I64, TRUTH, U8, U32, ScalarType, Value, storage
from poolkit.formulas.ranks import Picked, finish_ranked, highest_key, quantile_ranks, tie_key, to_key
from poolkit.formulas.reductions import is_nan
from poolkit.formulas.windows import padding_element, source_position, tap_numbers
from poolkit.spec.axis import REPEATING, Edge
from poolkit.spec.dtypes import BOOL

# The bits of a cell's flags. The first three are counted in each window, if the tile needs that.
ABSENT, NAN, NEGATIVE, CONSTANT = range(4)


@dataclass(frozen=True)
class Array:
    """Elements in scratch memory."""

    k: VectorEmitter
    address: Pointer
    type: ScalarType

    @classmethod
    def named(cls, k: VectorEmitter, name: str, ty: ScalarType) -> Array:
        return cls(k, k.scratch + k.parameter(f"{name}.at"), ty)

    def __add__(self, index: Index) -> Array:
        offset = index.to(I64) if isinstance(index, Value) else index
        return Array(self.k, self.address + offset * self.type.size, self.type)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Index, value: Value) -> None:
        self.k.store((self + index).address, value.to(self.type))

    def load(self, index: Index, lanes: int) -> Value:
        return self.k.load((self + index).address, self.type, lanes)

    def gather(self, indices: Value) -> Value:
        return self.k.join([self[self.k.lane(indices, lane)] for lane in range(indices.lanes)])

    def fill(self, count: Index, value: Value) -> None:
        lanes = self.k.target.vector_bytes // self.type.size
        with self.k.loop(0, count, lanes) as at:
            self[at] = self.k.splat(value, lanes)


class TileAxis:
    """Counts are of this tile, and a position is along the array's axis."""

    def __init__(self, k: VectorEmitter, dim: int, edge: Edge, number: Value, *, is_strided: bool) -> None:
        def parameter(name: str) -> Value:
            return k.parameter(f"{name}{dim}")

        self.k, self.dim, self.edge = k, dim, edge
        self.size, self.window, self.dilation = map(parameter, ("size", "window", "dilation"))
        self.phases, most = parameter("tile.phases"), parameter("tile.outputs")
        self.step = parameter("tile.step") if is_strided else k.index(1)
        self.first_output = number // self.phases * most * self.phases + number % self.phases
        left = (parameter("outputs") - self.first_output + self.phases - 1) // self.phases
        self.outputs = k.minimum(left, most)
        self.length = (self.outputs - 1) * self.step + self.window
        self._start = self.first_output * parameter("stride") - parameter("before")
        self.data = self._cells_before(k.index(0)), self._cells_before(self.size)
        self.present = (
            self.data if edge == "omit" else (k.index(0), self._cells_before(self.size + parameter("after")))
        )

    def _cells_before(self, position: Value) -> Value:
        return self.k.clamp((position - self._start + self.dilation - 1) // self.dilation, 0, self.length)

    def position(self, cell: Value) -> Value:
        return self._start + cell * self.dilation

    def source(self, cell: Value) -> Value:
        """The element that a cell holds, or any if it holds none."""
        edge = self.edge if self.edge in REPEATING else "nearest"
        return source_position(self.k, edge, self.position(cell), self.size)


class Row(NamedTuple):
    """A row of a tile's outputs."""

    outputs: Sequence[Value]  # its place in the tile, along the outer axes
    first: Value  # the cell at which its first window starts


@dataclass(frozen=True)
class Side:
    """The lower or the higher of the two order statistics that a quantile lies between."""

    k: VectorEmitter
    number: Index  # 0 or 1

    def array(self, name: str, ty: ScalarType) -> Array:
        """What is known of it, for each output of a row."""
        return Array.named(self.k, name, ty) + self.k.parameter("side") * self.number


class Found(NamedTuple):
    """An order statistic of each window in a vector."""

    value: Value
    cell: Value | None = None  # if the kernel reports winners


def _inside(cell: Value, bounds: tuple[Value, Value]) -> Value:
    return (cell >= bounds[0].to(cell.type)) & (cell < bounds[1].to(cell.type))


def has_flag(flags: Value, bit: int) -> Value:
    return (flags & (1 << bit)).ne(0)


class Tile:
    """`slot` moves what must last until `write_row`, by that many outputs, if a task has several tiles."""

    def __init__(self, k: VectorEmitter, signature: TileSignature, number: Value, slot: Index = 0) -> None:
        self.k, self.signature, self.pooling = k, signature, signature.pooling
        self.lanes = k.target.vector_bytes // 4
        self._dtypes = dict(signature.operands)
        self._arguments = {name: k.parameter(name, ty) for name, ty in self.pooling.argument_types.items()}
        self._places: dict[int, Value] = {}
        for dim in range(signature.dims - 1, 0, -1):
            self._places[dim], number = (
                number % k.parameter(f"tiles{dim}"),
                number // k.parameter(f"tiles{dim}"),
            )
        self._places[0] = number
        self.axes = [
            TileAxis(
                k,
                dim,
                edge,
                self._places.pop(dim),
                is_strided=signature.is_strided or dim != signature.cuts[-1][0],
            )
            for dim, edge in signature.cuts
        ]
        *self.outer, self.inner = self.axes
        self.pitches = [
            math.prod((axis.length for axis in self.axes[n + 1 :]), start=k.index(1))
            for n in range(len(self.axes))
        ]
        self.cells = self.pitches[0] * self.axes[0].length
        self.values = Array.named(k, "values", storage(self.pooling.source))
        self.flags = Array.named(k, "flags", U8)
        self._slot = slot
        self._chords = Array.named(k, "chords", U32)

        source = self.pooling.source
        counted = [ABSENT] + [NAN] * (source.is_float and not self.pooling.skipna)
        counted += [NEGATIVE] * (source.is_float and self.pooling.reports_winner)
        self._counts = {bit: Array.named(k, f"counts{bit}", I32) + slot for bit in counted}
        self._seen, self._has_pairs = k.variable(k.constant(0, U8)), k.variable(k.constant(True, TRUTH))

    @property
    def has_outputs(self) -> Value:
        """Some phases of a dilated axis end before others."""
        truths = [axis.outputs > 0 for axis in self.axes]
        return truths[0] & truths[-1] & truths[len(truths) // 2]

    def _stride(self, name: str, dim: int) -> Value:
        return self.k.parameter(f"{name}.stride{dim}")

    def _address(self, name: str, places: Sequence[Value]) -> Pointer:
        """Of a row of an operand, given its place along the outer axes."""
        address = self.k.operand(list(self._dtypes).index(name))
        for dim, place in (
            *self._places.items(),
            *zip((axis.dim for axis in self.outer), places, strict=True),
        ):
            address += place * self._stride(name, dim)
        return address

    def offset(self, places: Sequence[Value]) -> Value:
        return sum(
            (place * pitch for place, pitch in zip(places, self.pitches, strict=False)), self.k.index(0)
        )

    # Reading

    def read(self) -> None:
        """Fill `values` and `flags`, and get ready to count."""
        k = self.k
        seen = k.variable(k.constant(0, U8), 2 * self.lanes)
        with k.loops([(0, axis.length) for axis in self.outer], entered=True) as cells:
            first, sources = (
                self.offset(cells),
                [axis.source(cell) for axis, cell in zip(self.outer, cells, strict=True)],
            )
            self._copy_row("x", sources, self.values + first)
            if self.pooling.where:
                self._copy_row("where", sources, self._mask)
            is_cut = self.inner.data[1] - self.inner.data[0] < self.inner.length
            is_cut |= self.inner.present[1] < self.inner.length
            for axis, cell in zip(self.outer, cells, strict=True):
                is_cut |= ~(_inside(cell, axis.data) & _inside(cell, axis.present))
            for is_at_edge in k.branches(is_cut):
                with k.loop(0, self.inner.length, 2 * self.lanes, entered=True) as column:
                    seen.set(seen.get() | self._flag_cells(cells if is_at_edge else None, column, first))
        self._seen.set(k.or_lanes(seen.get()))
        if self.signature.has_footprint:
            self._list_chords()
        for bit in self._counts:
            with k.when(has_flag(self._seen.get(), bit)):
                self._sum_flags(bit)

    @property
    def _mask(self) -> Array:
        return Array.named(self.k, "mask", storage(self._dtypes["where"]))

    def _copy_row(self, name: str, sources: Sequence[Value], into: Array) -> None:
        k, axis, ty = self.k, self.inner, into.type
        row, stride, (begin, end) = self._address(name, sources), self._stride(name, axis.dim), axis.data
        start, step, lanes = (
            row + axis.position(k.index(0)) * stride,
            stride * axis.dilation,
            k.target.vector_bytes // ty.size,
        )
        for is_dense in k.branches(step.eq(ty.size) & (end - begin >= lanes)):
            with k.loop(begin, end, lanes if is_dense else 1) as cell:
                if is_dense:
                    cell = k.minimum(cell, end - lanes)
                    into[cell] = k.load(start + cell * ty.size, ty, lanes)
                    if self.outer:  # the processor does not foresee short rows: ask for the next tile's
                        k.prefetch(start + (cell + axis.outputs * axis.step) * ty.size, level=2)
                else:
                    into[cell] = k.load(start + cell * step, ty)
        if axis.edge in REPEATING:
            with k.loop(end - begin, axis.length) as number:
                cell = k.select(number < end, number - (end - begin), number)
                into[cell] = k.load(row + axis.source(cell) * stride, ty)

    def _flag_cells(self, outer: Sequence[Value] | None, column: Value, first: Value) -> Value:
        """Set a vector of flags, and return those that must be counted. `outer` places a row at an edge."""
        k, source, lanes = self.k, self.pooling.source, 2 * self.lanes
        x, constant = self.values.load(first + column, lanes), None
        present = is_real = k.splat(k.constant(True, TRUTH), lanes)
        if outer is not None:
            columns = column.to(I32) + k.vector(range(lanes), I32)
            is_real = columns < self.inner.length.to(I32)
            for axis, cell in zip(self.axes, (*outer, columns), strict=True):
                present &= _inside(cell, axis.present)
                if axis.edge == "constant":
                    is_off = ~_inside(cell, axis.data)
                    constant = is_off if constant is None else constant | is_off
        if self.pooling.where:
            unmasked = self._mask.load(column, lanes).ne(0)
            present &= unmasked if constant is None else unmasked | constant
        truths = {}
        if constant is not None:
            self.values[first + column] = x = k.select(
                constant, padding_element(k, self.pooling, self._arguments), x
            )
            truths[CONSTANT] = constant
        if self.pooling.skipna:
            present &= ~is_nan(x, source)
        elif source.is_float:
            truths[NAN] = present & is_nan(x, source)
        truths[ABSENT] = ~present & is_real
        flags = sum((truth.to(U8) << bit for bit, truth in truths.items()), k.constant(0, U8))
        wanted = flags
        if NEGATIVE in self._counts:  # only to give a zero its sign, since winners rank both zeros alike
            key = to_key(k, x, source)
            wanted |= (present & key.eq(-1)).to(U8) << NEGATIVE
            flags |= (present & (key < 0)).to(U8) << NEGATIVE
        self.flags[first + column] = flags
        return wanted

    def keys(self, cell: Value, lanes: int) -> tuple[Value, Value]:
        """Sort keys, which are highest for NaN and for absent cells; and which cells are absent."""
        k, source, flags = self.k, self.pooling.source, self.flags.load(cell, lanes)
        key = to_key(k, self.values.load(cell, lanes), source)
        key = tie_key(k, key, source) if self.pooling.reports_winner else key
        is_last = (flags & (1 << ABSENT | 1 << NAN)).ne(0)
        return k.select(is_last, highest_key(key.type), key), has_flag(flags, ABSENT)

    def _list_chords(self) -> None:
        k = self.k
        with k.loop(0, k.parameter("chords"), entered=True) as number:
            *places, length = read_row(k, k.operand(len(self._dtypes)), number, len(self.axes) + 1)
            start = self.offset(places)
            self._chords[2 * number], self._chords[2 * number + 1] = start, start + length

    @contextlib.contextmanager
    def chords(self) -> Iterator[tuple[Value, Value]]:
        """Loop over a window's runs of cells, each from its start to its end."""
        k = self.k
        if self.signature.has_footprint:
            with k.loop(0, 2 * k.parameter("chords"), 2, entered=True) as at:
                yield self._chords[at].to(I64), self._chords[at + 1].to(I64)
        else:
            with k.loops([(0, axis.window) for axis in self.outer], entered=True) as taps:
                yield self.offset(taps), self.offset(taps) + self.inner.window

    # Counting

    def _sum_flags(self, bit: int) -> None:
        """A summed-area table, in which each row carries on from the end of the one above."""
        k, sums, pitch = self.k, Array.named(self.k, f"sums{bit}", I32), self.inner.length
        if self.outer:
            sums.fill(pitch, k.constant(0, I32))
        total = k.variable(k.constant(0, I32))
        with k.loop(0, self.cells + 1, entered=True) as cell:
            (sums + pitch)[cell] = total.get() + sums[cell] if self.outer else total.get()
            total.set(total.get() + ((self.flags[cell].to(I32) >> bit) & 1))

    def _count_row(self, bit: int, first: Value) -> None:
        k, counts, pitch, step = self.k, self._counts[bit], self.inner.length, self.inner.step
        sums = Array.named(k, f"sums{bit}", I32) + first
        with k.loop(0, (self.inner.outputs - 1) * step + 1, self.lanes, entered=True) as column:
            count = k.variable(k.constant(0, I32), self.lanes)

            def add_block(start: Value, end: Value, rows: Index) -> None:
                def across(row: Array) -> Value:
                    return (row + end).load(column, self.lanes) - (row + start).load(column, self.lanes)

                below = across(sums + rows * pitch)
                count.set(count.get() + (below - across(sums) if self.outer else below))

            if self.signature.has_footprint or not self.outer:
                with self.chords() as (start, end):
                    add_block(start, end, 1)
            else:
                with k.loops([(0, axis.window) for axis in self.outer[:-1]], entered=True) as planes:
                    add_block(
                        self.offset(planes), self.offset(planes) + self.inner.window, self.outer[-1].window
                    )
            counts[column] = count.get()
        if self.signature.is_strided:
            with k.loop(0, self.inner.outputs) as output:
                counts[output] = counts[output * step]

    def _count(self, output: Value) -> tuple[Value, Value | None]:
        """How many elements a vector of windows holds, and whether a NaN is one."""
        count = self.k.parameter("taps", I32) - self._counts[ABSENT].load(output, self.lanes)
        return count, self._counts[NAN].load(output, self.lanes).ne(0) if NAN in self._counts else None

    @property
    def usual_ranks(self) -> tuple[Value, Value]:
        """In a window that lacks nothing."""
        return quantile_ranks(self.k, self.pooling, self._arguments, self.k.parameter("taps", I32))[:2]

    def is_irregular(self, output: Value) -> Value:
        """Whether each of a vector of windows lacks an element."""
        return self._counts[ABSENT].load(output, self.lanes).ne(0)

    def rank_row(self, row: Row) -> None:
        """Fill each side's "ranks". Rows must come in order."""
        k, outputs, seen = self.k, self.inner.outputs, self._seen.get()
        ranks = [Side(k, number).array("ranks", I32) + self._slot for number in range(2)]
        with k.when(row.first.eq(0)):
            for counts in self._counts.values():
                counts.fill(outputs, k.constant(0, I32))
            for array, rank in zip(ranks, usual := self.usual_ranks, strict=True):
                array.fill(outputs, rank)
            self._has_pairs.set(usual[0].ne(usual[1]))
        with k.when(self.is_flagged):
            for bit in self._counts:
                with k.when(has_flag(seen, bit)):
                    self._count_row(bit, row.first)
            differs = k.variable(k.constant(0, I32), self.lanes)
            with k.loop(0, outputs, self.lanes, entered=True) as output:
                count, has_nan = self._count(output)
                low, high, _ = quantile_ranks(k, self.pooling, self._arguments, count)
                if has_nan is not None and self.pooling.reports_winner:
                    low, high = (k.select(has_nan, count - 1, rank) for rank in (low, high))
                ranks[0][output], ranks[1][output] = low, high
                differs.set(differs.get() | k.select(self._is_output(output), low ^ high, 0))
            self._has_pairs.set(k.any(differs.get().ne(0)))

    @property
    def is_flagged(self) -> Value:
        """Whether any cell has a flag that is counted."""
        return self._seen.get().ne(0)

    def sides(self) -> Iterator[Side]:
        """Emits a loop's body for the lower side, and for the higher in rows where that differs."""
        yield Side(self.k, 0)
        if self.pooling.formula.interpolates:
            with self.k.when(self._has_pairs.get()):
                yield Side(self.k, 1)

    def _is_output(self, output: Value) -> Value:
        return self.k.vector(range(self.lanes), I32) < (self.inner.outputs - output).to(I32)

    # Writing

    def write_row(self, row: Row, found: Callable[[Side, Value], Found]) -> None:
        """`found` gives a vector of order statistics, from an output on."""
        k, axis, lanes = self.k, self.inner, self.lanes
        places = [
            each.first_output + at * each.phases for each, at in zip(self.outer, row.outputs, strict=True)
        ]
        sides = [Side(k, 0), Side(k, self._has_pairs.get().to(I64))][: 1 + self.pooling.formula.interpolates]
        with k.loop(0, axis.outputs, lanes, entered=True) as output:

            def transfer(name: str, value: Value | None = None) -> Value:
                ty, stride = storage(self._dtypes[name]), self._stride(name, axis.dim)
                step, left = stride * axis.phases, axis.outputs - output
                start = self._address(name, places) + axis.first_output * stride + output * step
                held = Array(k, k.stack(lanes * ty.size), ty)
                for is_ragged in k.branches(step.ne(ty.size) | (left < lanes)):
                    if not is_ragged:
                        k.store(
                            *((held.address, k.load(start, ty, lanes)) if value is None else (start, value))
                        )
                        continue
                    if value is not None:
                        held[0] = value
                    with k.loop(0, k.minimum(left, lanes), entered=True) as lane:
                        if value is None:
                            held[lane] = k.load(start + lane * step, ty)
                        else:
                            k.store(start + lane * step, held[lane])
                return held.load(0, lanes) if value is None else value

            for name, value in self._finish(
                row, output, [found(side, output) for side in sides], transfer
            ).items():
                transfer(name, k.splat(value, lanes))

    def _finish(
        self, row: Row, output: Value, found: Sequence[Found], read: Callable[[str], Value]
    ) -> dict[str, Value]:
        k, pooling, (count, has_nan) = self.k, self.pooling, self._count(output)
        *ranks, fraction = quantile_ranks(k, pooling, self._arguments, count)
        values, taps, cells = [each.value for each in found], None, []
        if pooling.source == BOOL:
            values = [k.minimum(value, 1) for value in values]  # any non-zero byte is true
        if NEGATIVE in self._counts:
            negatives = self._counts[NEGATIVE].load(output, self.lanes)
            values = [
                self._signed(value, rank < negatives) for value, rank in zip(values, ranks, strict=False)
            ]
        if pooling.reports_winner:
            cells = [
                k.select(self._is_output(output), each.cell, 0) for each in found if each.cell is not None
            ]
            first = (row.first + output * self.inner.step).to(I32)
            first += k.vector(range(self.lanes), I32) * self.inner.step.to(I32)
            numbers = [self._tap_number(cell - first) for cell in cells]
            taps = numbers[0], numbers[-1]
        results = finish_ranked(
            k,
            pooling,
            self._arguments,
            Picked(values[0], values[1] if len(values) > 1 else None, fraction, taps),
            count=count,
            has_nan=has_nan,
            read=read,
            locate=lambda _: self._locate(cells[0]),
        )
        if cells and any(axis.edge == "constant" for axis in self.axes):
            for name, cell in {"indices": cells[0], "argmax": cells[0], "upper": cells[-1]}.items():
                if name in results:
                    results[name] = k.select(has_flag(self.flags.gather(cell), CONSTANT), -1, results[name])
        return results

    def _signed(self, value: Value, is_negative: Value) -> Value:
        bits = value.view(value.type.unsigned)
        zero = is_negative.to(bits.type) << (bits.type.bits - 1)
        return self.k.select((bits << 1).eq(0), zero, bits).view(value.type)

    def _coordinates(self, cell: Value) -> list[Value]:
        return tap_numbers(self.k, self.pooling, cell, [axis.length.to(I32) for axis in self.axes], I32)

    def _tap_number(self, distance: Value) -> Value:
        number = self.k.constant(0, I32)
        for axis, tap in zip(self.axes, self._coordinates(distance), strict=True):
            number = number * axis.window.to(I32) + tap
        return number

    def _locate(self, cell: Value) -> Value:
        position = self.k.index(0)
        for axis, at in zip(self.axes, self._coordinates(cell), strict=True):
            position = position * axis.size + axis.source(at.to(I64))
        return position
