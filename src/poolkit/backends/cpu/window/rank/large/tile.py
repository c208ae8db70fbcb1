"""A tile inside a kernel: where it lies, and copying it in.

Edges, masks, NaN, dilation and layout end here. A method sees a dense box of cells in which every window is
whole, and in which absent cells need only rank last.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.window.footprint import read_row
from poolkit.backends.cpu.window.rank.large.scratch import Array
from poolkit.backends.cpu.window.rank.large.tiling import RankTileSignature
from poolkit.formulas.emitter import I32, I64, TRUTH, U8, U32, Value, storage
from poolkit.formulas.monoids import is_nan
from poolkit.formulas.ranks import highest_key, tie_key, to_key
from poolkit.formulas.windows import padding_element, source_position
from poolkit.spec.axis import REPEATING, Edge

# The bits of a cell's flags. The first three are counted in each window, if the tile needs that.
ABSENT, NAN, NEGATIVE, CONSTANT = range(4)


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


class TileRow(NamedTuple):
    """A row of a tile's outputs."""

    outputs: Sequence[Value]  # its place in the tile, along the outer axes
    first: Value  # the cell at which its first window starts


def _inside(cell: Value, bounds: tuple[Value, Value]) -> Value:
    return (cell >= bounds[0].to(cell.type)) & (cell < bounds[1].to(cell.type))


def has_flag(flags: Value, bit: int) -> Value:
    return (flags & (1 << bit)).ne(0)


class RankTile:
    def __init__(self, k: VectorEmitter, signature: RankTileSignature, number: Value) -> None:
        self.k, self.signature, self.pooling = k, signature, signature.pooling
        self.lanes = k.target.vector_bytes // I32.size  # of outputs
        self.dtypes = dict(signature.operands)
        self.arguments = {name: k.parameter(name, ty) for name, ty in self.pooling.argument_types.items()}
        self._places: dict[int, Value] = {}  # along the axes that are not pooled
        for dim in range(signature.dims - 1, 0, -1):
            tiles = k.parameter(f"tiles{dim}")
            self._places[dim], number = number % tiles, number // tiles
        self._places[0] = number
        self.axes: list[TileAxis] = []
        for dim, edge in signature.cuts:
            is_strided = signature.is_strided or dim != signature.cuts[-1][0]
            self.axes.append(TileAxis(k, dim, edge, self._places.pop(dim), is_strided=is_strided))
        *self.outer, self.inner = self.axes
        self.cells = self.offset([self.axes[0].length])
        self.values = Array.named(k, "values", storage(self.pooling.source))
        self.flags, self._chords = Array.named(k, "flags", U8), Array.named(k, "chords", U32)
        # Winners rank the two zeros alike, so a count of negative elements gives a zero result its sign.
        self.signs_zeros = self.pooling.source.is_float and self.pooling.reports_winner

    @property
    def has_outputs(self) -> Value:
        """Some phases of a dilated axis end before others."""
        return functools.reduce(operator.and_, (axis.outputs > 0 for axis in self.axes))

    def is_output(self, first: Value) -> Value:
        """For each of a vector of places along the row."""
        return self.k.vector(range(self.lanes), I32) < (self.inner.outputs - first).to(I32)

    def stride(self, name: str) -> Value:
        """Along the rows."""
        return self.k.parameter(f"{name}.stride{self.inner.dim}")

    def address(self, name: str, places: Sequence[Value]) -> Pointer:
        """In an operand, given a place along the first of the tile's axes."""
        address = self.k.operand(list(self.dtypes).index(name))
        pooled = {axis.dim: place for axis, place in zip(self.axes, places, strict=False)}
        for dim, place in (self._places | pooled).items():
            address += place * self.k.parameter(f"{name}.stride{dim}")
        return address

    def offset(self, places: Sequence[Value]) -> Value:
        """The cell at a place along the first of the tile's axes."""
        cell = self.k.index(0)
        for number, axis in enumerate(self.axes):
            cell = cell * axis.length + (places[number] if number < len(places) else 0)
        return cell

    def read(self) -> Value:
        """Fill `values` and `flags`. Returns the flags that need counting."""
        k = self.k
        seen = k.variable(k.constant(0, U8), 2 * self.lanes)
        with k.loops([(0, axis.length) for axis in self.outer], entered=True) as cells:
            first = self.offset(cells)
            sources = [axis.source(cell) for axis, cell in zip(self.outer, cells, strict=True)]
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
        if self.signature.has_footprint:
            self._list_chords()
        return k.or_lanes(seen.get())

    @property
    def _mask(self) -> Array:
        return Array.named(self.k, "mask", storage(self.dtypes["where"]))

    def _copy_row(self, name: str, sources: Sequence[Value], into: Array) -> None:
        k, axis, ty = self.k, self.inner, into.type
        row, stride, (begin, end) = self.address(name, sources), self.stride(name), axis.data
        start, step = row + axis.position(k.index(0)) * stride, stride * axis.dilation
        lanes = k.target.vector_bytes // ty.size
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
            x = k.select(constant, padding_element(k, self.pooling, self.arguments), x)
            self.values[first + column], truths[CONSTANT] = x, constant
        if self.pooling.skipna:
            present &= ~is_nan(x, source)
        elif source.is_float:
            truths[NAN] = present & is_nan(x, source)
        truths[ABSENT] = ~present & is_real
        flags = sum((truth.to(U8) << bit for bit, truth in truths.items()), k.constant(0, U8))
        wanted = flags
        if self.signs_zeros:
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
            *places, length = read_row(k, k.operand(len(self.dtypes)), number, len(self.axes) + 1)
            start = self.offset(places)
            self._chords[2 * number], self._chords[2 * number + 1] = start, start + length

    @contextlib.contextmanager
    def chords(self, *, of_first_rows: bool = False) -> Iterator[tuple[Value, Value]]:
        """Loop over a window's runs of cells, from start to end; or over the first in each plane of a box."""
        k = self.k
        if self.signature.has_footprint:
            with k.loop(0, 2 * k.parameter("chords"), 2, entered=True) as at:
                yield self._chords[at].to(I64), self._chords[at + 1].to(I64)
        else:
            axes = self.outer[: len(self.outer) - of_first_rows]
            with k.loops([(0, axis.window) for axis in axes], entered=True) as taps:
                yield self.offset(taps), self.offset(taps) + self.inner.window
