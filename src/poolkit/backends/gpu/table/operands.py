"""A table problem's operands as kernels address them, and how a link finds its rows.

Batch axes are folded into the numbering of links and of rows, and outer and inner axes into the columns.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from poolkit.backends.gpu.codegen.builder import Builder, index_type, split
from poolkit.backends.gpu.codegen.emitter import Condition, both
from poolkit.backends.gpu.codegen.memory import DevicePointer
from poolkit.backends.gpu.codegen.views import View, layout_of
from poolkit.backends.gpu.program import GpuProgram, Setting
from poolkit.formulas.emitter import I64, U64, Value, storage
from poolkit.formulas.table import named_row
from poolkit.spec.index_map import Bags, Identity, Ids, Side
from poolkit.spec.nest import StridedLoop, merged_loops
from poolkit.spec.table import TableProblem


class TableOperands:
    """Every operand has the dimensions (*batch, *link, row, *column), with stride 0 along those it lacks."""

    def __init__(self, problem: TableProblem, setting: Setting, leader: str) -> None:
        """Columns follow the memory of the operand `leader`."""
        self.index_map, self.setting, self.sides = problem.index_map, setting, problem.sides
        index_map, specs = problem.index_map, {**problem.inputs, **problem.outputs}
        parts = {name: self._parts(name, spec.shape) for name, spec in specs.items()}

        def dimensions(sizes: Sequence[int], part: int) -> list[StridedLoop]:
            return [
                StridedLoop(size, {name: parts[name][part][d] for name in specs})
                for d, size in enumerate(sizes)
            ]

        batch = merged_loops(dimensions(index_map.batch, 0))
        link, row = merged_loops(dimensions(index_map.shape, 1)), dimensions([1], 2)
        columns = dimensions(index_map.outer + index_map.inner, 3)
        columns.sort(key=lambda column: -abs(column.strides[leader]))
        columns = merged_loops(columns) or [StridedLoop(1, dict.fromkeys(specs, 0))]
        self.batch, self.link, self.columns = ([size for size, _ in each] for each in (batch, link, columns))
        loops = batch + link + row + columns
        self.layouts = {
            name: layout_of(name, storage(spec.dtype), [loop.strides[name] for loop in loops], setting)
            for name, spec in specs.items()
        }
        row_stride = min((abs(steps[leader]) for _, steps in link + row if steps[leader]), default=math.inf)
        self.outer_columns = sum(abs(strides[leader]) > row_stride for _, strides in columns)
        self.total = math.prod(index_map.batch) * index_map.count
        self.bag_numbers: str | None = None  # a temporary with each link's bag

    def _parts(self, name: str, shape: Sequence[int]) -> tuple[Sequence[int], ...]:
        index_map = self.index_map
        steps = [step * (size > 1) for size, step in zip(shape, self.setting.strides[name], strict=True)]
        batch, steps = steps[: len(index_map.batch)], steps[len(index_map.batch) :]
        if name not in self.sides:
            columns, is_per_link = [0] * len(index_map.outer + index_map.inner), name != "offsets"
            if heads := steps[len(index_map.shape) :]:
                columns[len(index_map.outer) : len(index_map.outer) + len(heads)] = heads
                steps = steps[: len(index_map.shape)]
        else:
            rows = slice(len(index_map.outer), len(steps) - len(index_map.inner))
            columns, steps = steps[: rows.start] + steps[rows.stop :], steps[rows]
            is_per_link = isinstance(index_map.end(self.sides[name]), Identity)
        link, row = (steps, [0]) if is_per_link else ([0] * len(index_map.shape), steps)
        return batch, link, row, columns

    def rows(self, side: Side) -> int:
        """In all batches together."""
        return math.prod(self.index_map.batch) * math.prod(self.index_map.row_shape(side))

    def lanes(self, names: Iterable[str], most: int) -> int:
        """The columns that one thread can move at once in all of these operands."""
        vectors = (self.layouts[name].vector for name in names if any(self.layouts[name].strides))
        return math.gcd(self.columns[-1], most, *vectors) if self.columns[-1] else 1

    def vectors(self, lanes: int) -> list[int]:
        return [*self.columns[:-1], self.columns[-1] // lanes]

    def kernel(self, name: str, *counts: int) -> Site:
        rows = (self.rows(side) + math.prod(self.index_map.batch) for side in ("source", "target"))
        index = index_type(2 * self.total, *rows, self.index_map.columns, *counts)
        k = Builder(name, self.setting.limits.threads, index, self.setting.alignments, roomy=True)
        return Site(k, self)

    def number_bags(self, program: GpuProgram, side: Side) -> None:
        """Find each link's bag once, where many threads would otherwise each search the offsets for it."""
        end = self.index_map.end(side)
        if isinstance(end, Bags) and end.dtype and self.total:
            site = self.kernel("number_bags")
            k, ty = site.k, index_type(end.rows)
            k.exit_unless(k.item < k.size(self.total))
            bag, _ = site.row(side, site.link(k.item), True)
            self.bag_numbers = program.temporary("bags", self.total * ty.size)
            k.buffer(self.bag_numbers, writable=True).at(k.item, ty.size).store(bag.to(ty))
            program.launches.append(k.launch_items(self.total))


class LinkIndex(NamedTuple):
    """A link. For a row, only `batch` counts."""

    flat: Value  # among the links of all batches
    batch_number: Value
    batch: list[Value]
    number: Value  # within its batch
    digits: list[Value]


class Site:
    """A table problem's operands and sizes, as one kernel's arguments."""

    def __init__(self, k: Builder, table: TableOperands) -> None:
        self.k, self.table, self.index_map = k, table, table.index_map
        self.count = k.size(table.index_map.count)
        self._batch_digits, self._link_digits = k.radix(table.batch), k.radix(table.link)
        self._item_digits: Callable[[Value], list[Value]] | None = None
        self._views: dict[str, View] = {}
        self._size = functools.cache(lambda role, number: k.size(number))  # one argument for each role
        self.columns, self.lanes = [k.fixed(0)] * len(table.columns), 1
        self.vector = k.fixed(0)  # the columns' row-major number, in vectors

    def rows(self, side: Side) -> Value:
        """In one batch."""
        return self._size(side, math.prod(self.index_map.row_shape(side)))

    def view(self, name: str, *, writable: bool = False) -> View:
        if name not in self._views:
            self._views[name] = View(self.k, self.table.layouts[name], self.k.buffer(name, writable=writable))
        return self._views[name]

    def unbatch(self, flat: Value, size: Value) -> tuple[Value, Value]:
        return split(flat, size) if self.table.batch else (self.k.fixed(0), flat)

    def link(self, flat: Value) -> LinkIndex:
        batch, number = self.unbatch(flat, self.count)
        return LinkIndex(flat, batch, self._batch_digits(batch), number, self._link_digits(number))

    def in_batch(self, batch: Value) -> LinkIndex:
        zero = self.k.fixed(0)
        return LinkIndex(zero, batch, self._batch_digits(batch), zero, [zero] * len(self.table.link))

    def pointer(self, name: str, place: LinkIndex, row: Value) -> DevicePointer:
        coordinates = [*place.batch, *place.digits, row, *self.columns]
        return self.view(name).at(coordinates, [1] * (len(coordinates) - 1) + [self.lanes])

    def read(
        self, names: Iterable[str], place: LinkIndex, rows: Mapping[str, Value], when: Condition
    ) -> list[dict[str, Value]]:
        """The operands at a link whose `rows` are given by side, for each of this thread's columns."""
        loaded = {}
        for name in names:
            row = rows[self.table.sides[name]] if name in self.table.sides else self.k.fixed(0)
            loaded[name] = self.view(name).read(self.pointer(name, place, row), self.lanes, when=when)
        return [{name: values[lane] for name, values in loaded.items()} for lane in range(self.lanes)]

    def scalar(self, name: str, place: LinkIndex, row: Value, when: Condition = True) -> Value:
        return self.pointer(name, place, row).load(self.view(name).type, when=when)

    def offset(self, place: LinkIndex, bag: Value, when: Condition = True) -> Value:
        """Held to the links that exist, with the first at 0 and the last at their end, whatever is stored."""
        k = self.k
        side: Side = "source" if isinstance(self.index_map.source, Bags) else "target"
        is_inner = bag < self.rows(side)
        stored = self.scalar("offsets", place, bag, both(when, is_inner, bag > 0))
        wide = k.maximum(stored.to(I64), 0).view(U64) if stored.type.is_signed else stored.to(U64)
        return k.select(is_inner, k.as_index(k.minimum(wide, self.count.to(U64))), self.count)

    def row(self, side: Side, place: LinkIndex, when: Condition) -> tuple[Value, Condition]:
        """A link's row at one end, and whether it has one. If not, the row is 0."""
        k, end = self.k, self.index_map.end(side)
        if isinstance(end, Identity):
            return k.fixed(0), when
        if isinstance(end, Ids):
            stored = self.scalar(end.name, place, k.fixed(0), when)
            row, is_inside = named_row(k, end, stored, self.rows(side).to(I64))
            row = k.as_index(k.select(is_inside, row, 0))
            is_used = True if end.ignored is None else row.ne(self._size(f"{side} ignored", end.ignored))
            return row, both(when, is_inside, is_used)
        if end.dtype is None:
            return place.number // self.bag_length(), when
        if self.table.bag_numbers:
            ty = index_type(end.rows)
            row = k.buffer(self.table.bag_numbers).at(place.flat, ty.size).load(ty, when=when).to(k.index)
        else:
            after = k.search(k.fixed(1), self.rows(side), lambda bag: self.offset(place, bag) <= place.number)
            row = after - 1
        return row, both(when, end.rows > 0)

    def bag_length(self) -> Value:
        return self._size("bag length", self.index_map.shape[-1])

    def take_columns(self, item: Value, rows: int, lanes: int) -> Value:
        """Give this thread its columns, from its number among `rows` rows of vectors; return its row."""
        vectors, outer = self.table.vectors(lanes), self.table.outer_columns
        self._item_digits = self._item_digits or self.k.radix([*vectors[:outer], rows, *vectors[outer:]])
        digits = self._item_digits(item)
        row = digits.pop(outer)
        self.columns, self.lanes, self.vector = digits, lanes, digits[0]
        for digit, size in zip(digits[1:], vectors[1:], strict=True):
            self.vector = self.vector * self.k.size(size) + digit
        return row
