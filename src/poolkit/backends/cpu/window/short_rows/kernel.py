"""Two passes over a group of planes, which meet in a buffer that has a row for each row of outputs.

Pooling goes down the columns and then along the rows; its gradient goes the other way. So only the smaller
side is ever shuffled.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.window.direct.layout import PREFETCH_BYTES
from poolkit.backends.cpu.window.nest import NestSignature, NestValues
from poolkit.backends.cpu.window.separable.groups import constant_axis
from poolkit.backends.cpu.window.separable.shuffles import SECTION_BYTES, transposed
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import I32, TRUTH, U32, ScalarType, Value, storage
from poolkit.formulas.signature import WindowSignature
from poolkit.formulas.windows import apply_divisor, finish_window
from poolkit.spec.axis import Axis
from poolkit.spec.sizes import CACHE_LINE, ceil_div, power_of_two_at_least, round_up

MOST_PREFETCHES = 16  # in a row; more only queue for the cache's few outstanding misses

Terms = tuple[tuple[int, ...], ...]  # for each position that is written along an axis, those that it adds


@dataclass(frozen=True)
class ShortRows:
    nest: NestSignature
    signature: WindowSignature
    axes: tuple[Axis, ...]
    # The same two axes, or the rows that a single one is cut into. The last of those may overlap the others.
    height: Axis
    width: Axis
    down: Terms
    along: Terms
    sum_type: ScalarType
    lanes: int

    @property
    def buffer_pitch(self) -> int:
        return round_up(self.width.size, self.lanes)


class Rows(NamedTuple):
    """As many as a vector has lanes. Each has `length` elements, and begins `pitch` after the last."""

    address: Pointer
    type: ScalarType
    length: int
    pitch: int

    def at(self, row: int, column: int) -> Pointer:
        return self.address + (row * self.pitch + column) * self.type.size


def emit_short_rows(k: VectorEmitter, plan: ShortRows) -> None:
    ShortRowsKernel(k, plan).emit()


class ShortRowsKernel:
    def __init__(self, k: VectorEmitter, plan: ShortRows) -> None:
        self.k, self.plan = k, plan
        self.nest = NestValues(k, plan.nest, plan.signature)
        self.is_gradient = "dy" in self.nest.dtypes
        self.cells = math.prod(axis.size for axis in plan.axes)
        self.side = SECTION_BYTES // plan.sum_type.size

    def emit(self) -> None:
        k, lanes, planes = self.k, self.plan.lanes, self.nest.axes[0].size
        # A task has a plane for each lane. The last takes the remainder too, in a group that is moved back.
        end = k.select((k.end + 1) * lanes > planes, planes, k.end * lanes)
        done = k.variable(k.begin * lanes)
        with k.forever():
            count = k.clamp((end - done.get()) & -lanes, lanes, k.parameter("group"))
            first = k.minimum(done.get(), end - count)
            if self.is_gradient:
                self._each_rows(first, count, self._spread_rows)
                self._each_plane(first, count, self._spread_columns)
            else:
                self._each_plane(first, count, self._pool_columns)
                self._each_rows(first, count, functools.partial(self._pool_rows, first + count))
            done.set(first + count)
            k.break_if(first + count >= end)

    # Down the columns, a plane at a time. Vectors run on into the next row, but never off the plane.

    def _pool_columns(self, plane: Pointer, buffer: Rows) -> None:
        k, plan, dtype = self.k, self.plan, self.nest.dtypes["x"]

        @functools.cache
        def elements(row: int, column: int, lanes: int) -> Value:
            cell, held = self._row_start(row) + column, min(lanes, self.cells)
            start = min(cell, self.cells - held)
            loaded = widen(k, k.load(plane + start * dtype.size, storage(dtype), held), dtype, plan.sum_type)
            loaded = k.shuffle(loaded, [min(cell - start + lane, held - 1) for lane in range(lanes)])
            if repeated := row * plan.width.size - self._row_start(row):
                return k.select(k.vector([lane >= repeated for lane in range(lanes)], TRUTH), loaded, 0)
            return loaded

        for (output, rows), (column, lanes) in itertools.product(enumerate(plan.down), self._vectors()):
            total = self._sum([elements(row, column, lanes) for row in rows], lanes)
            k.store(buffer.at(output, column), total)

    def _spread_columns(self, plane: Pointer, buffer: Rows) -> None:
        k, plan, dtype = self.k, self.plan, self.nest.dtypes["dx"]

        @functools.cache
        def shares(output: int, column: int, lanes: int) -> Value:
            return k.load(buffer.at(output, column), plan.sum_type, lanes)

        for (row, outputs), (column, lanes) in itertools.product(enumerate(plan.down), self._vectors()):
            total = self._sum([shares(output, column, lanes) for output in outputs], lanes)
            cell = self._row_start(row) + column
            kept = k.shuffle(narrow(k, total, dtype), range(min(lanes, self.cells - cell)))
            k.store_in_order(plane + cell * dtype.size, kept)

    def _each_plane(self, first: Value, count: Value, body: Callable[[Pointer, Rows], None]) -> None:
        name = "dx" if self.is_gradient else "x"
        size = self.cells * self.nest.dtypes[name].size
        with self.k.loop(0, count, entered=True) as plane:
            address = self.nest.addresses[name] + (first + plane) * size
            if self.is_gradient or len(self.plan.axes) == 1:  # else the other pass is long enough to do it
                for line in range(0, size, CACHE_LINE):
                    self.k.prefetch(address + (line + PREFETCH_BYTES), write=self.is_gradient)
            body(address, self._buffer(plane * self.plan.height.outputs))

    def _row_start(self, row: int) -> int:
        return min(row * self.plan.width.size, self.cells - self.plan.width.size)

    def _vectors(self) -> list[tuple[int, int]]:
        """The first column and the lanes of each that a row takes."""
        length, lanes = self.plan.width.size, self.plan.lanes
        return [
            (column, min(max(power_of_two_at_least(length - column), self.side), lanes))
            for column in range(0, length, lanes)
        ]

    # Along the rows, with one in each lane.

    def _pool_rows(self, next_plane: Value, row: Value, out: Rows, buffer: Rows) -> None:
        k, plan, arguments = self.k, self.plan, self.nest.arguments
        reduction, column = plan.signature.reduction(arguments, chain=1), self._loader(buffer)

        @functools.cache
        def result(output: int) -> Value:
            self._prefetch(next_plane, row, output)
            state = (self._sum([column(at) for at in plan.along[output]], plan.lanes),)
            taps = functools.partial(self._taps, row, output)
            return finish_window(
                k, plan.signature, arguments, reduction, state, read=_unused, taps=taps, locate=_unused
            )["out"]

        self._store(out, result)

    def _prefetch(self, next_plane: Value, row: Value, output: int) -> None:
        """A column of outputs' share of the next group, since this pass would leave memory idle."""
        plan, plane_bytes = self.plan, self.cells * self.nest.dtypes["x"].size
        if len(plan.axes) == 1:
            return
        row_bytes = ceil_div(plane_bytes, plan.height.outputs)
        address = self.nest.addresses["x"] + next_plane * plane_bytes + row * row_bytes
        lines = range(0, row_bytes * plan.lanes, CACHE_LINE)
        share = min(ceil_div(len(lines), plan.width.outputs), MOST_PREFETCHES)
        for line in lines[output * share : (output + 1) * share]:
            self.k.prefetch(address + line)

    def _spread_rows(self, row: Value, dy: Rows, buffer: Rows) -> None:
        k, plan, column = self.k, self.plan, self._loader(dy)

        @functools.cache
        def share(output: int) -> Value:
            term = widen(k, column(output), self.nest.dtypes["dy"], plan.sum_type)
            taps = functools.partial(self._taps, row, output)
            term, tied = apply_divisor(plan.signature, self.nest.arguments, term, _unused, taps)
            return term if tied is None else k.select(tied, term, 0)

        self._store(buffer, lambda at: self._sum([share(output) for output in plan.along[at]], plan.lanes))

    def _each_rows(self, first: Value, count: Value, body: Callable[[Value, Rows, Rows], None]) -> None:
        """`body` takes the number of a row of outputs, the rows from there, and the buffer's."""
        name, height, width = "dy" if self.is_gradient else "out", self.plan.height, self.plan.width
        ty = storage(self.nest.dtypes[name])
        with self.k.loop(0, count * height.outputs, self.plan.lanes, entered=True) as row:
            address = self.nest.addresses[name] + (first * height.outputs + row) * (width.outputs * ty.size)
            body(row, Rows(address, ty, width.outputs, width.outputs), self._buffer(row))

    def _buffer(self, row: Value) -> Rows:
        ty, pitch = self.plan.sum_type, self.plan.buffer_pitch
        return Rows(self.k.scratch + row * (pitch * ty.size), ty, self.plan.width.size, pitch)

    def _taps(self, row: Value, column: int, counted: str) -> Value:
        k, (*outer, inner) = self.k, self.plan.axes
        taps = constant_axis(k, inner).count(k.constant(column, I32), counted)
        for axis in outer:
            outputs = (k.vector(range(self.plan.lanes), U32) + row.to(U32)) % axis.outputs
            taps *= constant_axis(k, axis).count(outputs.to(I32), counted)
        return taps

    def _loader(self, rows: Rows) -> Callable[[int], Value]:
        """Gives any column. Strips of a few are transposed together, and the last is moved back to fit."""
        k, side, lanes = self.k, self.side, self.plan.lanes
        if rows.pitch < side:
            whole = k.load(rows.address, rows.type, lanes * rows.pitch)
            return lambda column: k.shuffle(whole, range(column, whole.lanes, rows.pitch))

        @functools.cache
        def strip(first: int) -> Sequence[Value]:
            pieces = [k.load(rows.at(row, first), rows.type, side) for row in range(lanes)]
            return transposed(k, [k.join(pieces[row::side]) for row in range(side)])

        def column(number: int) -> Value:
            first = min(number - number % side, rows.pitch - side)
            return strip(first)[number - first]

        return column

    def _store(self, rows: Rows, column: Callable[[int], Value]) -> None:
        k, side, lanes = self.k, self.side, self.plan.lanes
        if rows.pitch < side:
            picks = [at * lanes + row for row in range(lanes) for at in range(rows.length)]
            k.store(rows.address, k.shuffle([column(at) for at in range(rows.length)], picks))
            return
        for start in range(0, rows.length, side):
            first = min(start, rows.pitch - side)
            square = transposed(k, [column(min(first + at, rows.length - 1)) for at in range(side)])
            for row in range(lanes):
                piece = range(row - row % side, row - row % side + side)
                k.store(rows.at(row, first), k.shuffle(square[row % side], piece))

    def _sum(self, terms: Sequence[Value], lanes: int) -> Value:
        if len(terms) > 1:
            return self._sum(terms[: len(terms) // 2], lanes) + self._sum(terms[len(terms) // 2 :], lanes)
        return terms[0] if terms else self.k.splat(self.k.constant(0, self.plan.sum_type), lanes)


def _unused(_: object) -> Value:
    raise AssertionError("a plain sum has no further operand, and no winner")
