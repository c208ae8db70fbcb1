"""Vector access to the rows of a table kernel's operands, whatever their strides."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.backends.cpu.table.schedule import ELEMENTS_TOGETHER, LINKS_TOGETHER
from poolkit.backends.cpu.table.task_loop import TaskLoop
from poolkit.formulas.emitter import I32, ScalarType, Value, storage
from poolkit.spec.index_map import Side
from poolkit.spec.sizes import CACHE_LINE, floor_log2

Rows = Mapping[Side, Value]  # at the ends of one link


class Columns(NamedTuple):
    """One vector of a row. The last overlaps its neighbour, so no access needs a mask or leaves the row."""

    number: Index
    first: Index
    repeats: Index  # how many of its first lanes the vector before it has too


def groups(k: VectorEmitter, begin: Index, end: Value, size: int) -> Iterator[list[Value]]:
    """`for group in groups(...):` emits its body for `size` positions at a time, then for one at a time."""
    if size > 1:
        whole = begin + (k.maximum(end - begin, 0) & -size)
        with k.loop(begin, whole, size) as first:
            yield [first + number for number in range(size)]
        begin = whole
    with k.loop(begin, end) as position:
        yield [position]


class Frame(TaskLoop):
    _streams = False
    _upcoming: Sequence[Rows] = ()

    def row(self, name: str, number: Index) -> Pointer:
        operand, address, number = self.operands[name], self._bases[name], self.k.index(number)
        if operand.row_bytes:
            return address + number * operand.row_bytes
        for axis, position in self._positions(number, operand.row_axes, f"{name}.size"):
            address += position * self.k.parameter(f"{name}.stride{axis}")
        return address

    def scalar(self, name: str, number: Value) -> Value:
        return self.k.load(self.row(name, number), storage(self.operands[name].dtype))

    def columns(self) -> Iterator[Columns]:
        """`for columns in frame.columns():` emits its body for every vector of a row, unrolled or looped."""
        k, width, lanes = self.k, self.signature.width, self.signature.lanes
        if width is not None:
            for number, first in enumerate(range(0, width, lanes)):
                yield Columns(number, min(first, width - lanes), max(0, first + lanes - width))
            return
        upcoming, self._upcoming = self._upcoming, ()
        with k.loop(0, self.width, lanes, entered=True) as start:
            within = k.minimum(start, self.width - lanes)
            self._prefetch(upcoming, within, lanes)
            yield Columns(start >> floor_log2(lanes), within, start - within)

    def load(self, name: str, row: Value, columns: Columns) -> Value:
        k, operand, lanes = self.k, self.operands[name], self.signature.lanes
        ty, address = storage(operand.dtype), self.row(name, row)
        if operand.spacing == "repeated":
            if operand.side is None and (head_width := self.signature.head_width):
                address += k.parameter(f"{name}.run") * (columns.first // head_width)
            return k.splat(k.load(address, ty), lanes)
        if operand.spacing == "dense":
            return k.load(address + k.index(columns.first) * ty.size, ty, lanes)
        return k.join([k.load(lane, ty) for lane in self._lane_addresses(name, address, columns)])

    def store(self, name: str, row: Value, columns: Columns, value: Value) -> None:
        k, operand = self.k, self.operands[name]
        address, value = self.row(name, row), k.splat(value, self.signature.lanes)
        if operand.spacing == "repeated":
            k.store(address, k.lane(value, 0))
        elif operand.spacing == "strided":
            for number, lane in enumerate(self._lane_addresses(name, address, columns)):
                k.store(lane, k.lane(value, number))
        elif self._streams and name == "out":
            self._stream(address + k.index(columns.first) * value.type.size, value, columns)
        else:
            k.store(address + k.index(columns.first) * value.type.size, value)

    def store_outputs(self, outputs: Mapping[str, Value], row: Value, columns: Columns) -> None:
        """Those that the problem has."""
        for name, value in outputs.items():
            if name in self.operands:
                self.store(name, row, columns, value)

    def unless_repeated(self, columns: Columns, new: Value, old: Value) -> Value:
        """`old` in the lanes that the vector before has too."""
        k = self.k
        is_new = k.vector(range(self.signature.lanes), I32) >= k.index(columns.repeats).to(I32)
        return k.select(is_new, new, old)

    def _lane_addresses(self, name: str, row: Pointer, columns: Columns) -> list[Pointer]:
        stride = self.k.parameter(f"{name}.run")
        first = row + stride * columns.first
        return [first + stride * lane for lane in range(self.signature.lanes)]

    def streaming(self) -> Iterator[bool]:
        """Emit the loop's body twice: once storing "out" past the cache, for when the plan asks for that.

        The kernel must end with a fence.
        """
        k, out, width = self.k, self.operands["out"], self.signature.width or 0
        if out.spacing != "dense" or (width | self.signature.lanes) * out.dtype.size % 16:
            yield False
            return
        bits = self._bases["out"].number() | self.width * out.dtype.size
        for axis in range(out.row_axes):
            bits |= k.parameter(f"out.stride{axis}")
        for self._streams in k.branches(k.parameter("streams").ne(0) & (bits & 15).eq(0)):
            yield self._streams

    def _stream(self, address: Pointer, value: Value, columns: Columns) -> None:
        # Sixteen bytes at a time, which is all the alignment that most rows have, and as fast as memory.
        lanes = 16 // value.type.size
        for first in range(columns.repeats if isinstance(columns.repeats, int) else 0, value.lanes, lanes):
            part = self.k.shuffle(value, range(first, first + lanes))
            self.k.stream(address + first * value.type.size, part)

    def prefetch(self, *upcoming: Rows) -> None:
        """Ask for rows that are needed soon. Any row is safe, even one outside its array.

        Wide rows are asked for a vector at a time, by the next loop over columns.
        """
        if self.signature.width is None:
            self._upcoming = upcoming
        else:
            self._prefetch(upcoming, 0, self.signature.width)

    def _prefetch(self, upcoming: Sequence[Rows], first: Index, columns: int) -> None:
        for name, operand in self.operands.items():
            size, side = operand.dtype.size, operand.side
            if side is None or (operand.spacing != "dense" and self.signature.width is None):
                continue
            starts = [
                self.row(name, rows[side]) + self.k.index(first) * size for rows in upcoming if side in rows
            ]
            last = (columns - 1) * size if operand.spacing == "dense" else 0
            offsets = [*range(0, last + 1, CACHE_LINE)]
            if self.signature.width is not None and last not in offsets:
                offsets.append(last)  # a row seldom starts where a line does
            for offset, start in itertools.product(offsets, starts):
                self.k.prefetch(start + offset, write=name == "out")

    @property
    def fills_lines(self) -> bool:
        """Whether a row takes a cache line or more. Only then do consecutive rows gain by a prefetch."""
        x = self.operands["x"]
        if self.signature.width is None:
            return x.spacing == "dense"
        return self.signature.width * x.dtype.size >= CACHE_LINE

    def links_together(self, vectors: int) -> int:
        """How many to take in one pass of a loop, which pays only for rows of up to so many `vectors`."""
        width = self.signature.width
        if width == 1:
            return ELEMENTS_TOGETHER
        return LINKS_TOGETHER if width and width <= vectors * self.signature.lanes else 1

    def reader(self, rows: Rows, columns: Columns) -> Callable[[str], Value]:
        """Reads each operand at its own end of a link."""

        def read(name: str) -> Value:
            side = self.operands[name].side
            assert side is not None
            return self.load(name, rows[side], columns)

        return read

    def link_reader(self, link: Value, rows: Rows, columns: Columns | None = None) -> Callable[[str], Value]:
        """Reads what has one value for a whole link; with `columns`, the weights of their heads."""

        def read(name: str) -> Value:
            side = self.operands[name].side
            if side is None and columns is not None:
                return self.load(name, link, columns)
            return self.scalar(name, link if side is None else rows[side])

        return read

    def arguments(self, types: Mapping[str, ScalarType]) -> dict[str, Value]:
        return {name: self.k.parameter(name, ty) for name, ty in types.items()}

    def rows(self, side: Side) -> Value:
        return self.k.parameter(f"{side}.rows")
