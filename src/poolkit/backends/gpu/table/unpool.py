"""Unpooling and its gradient.

Under "set", an atomic integer maximum finds each cell's last writer. A sum is a sorted scatter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from poolkit.arrays.layout import dense_strides, memory_order
from poolkit.backends.gpu.codegen.builder import Builder, index_type
from poolkit.backends.gpu.codegen.views import View, layout_of
from poolkit.backends.gpu.program import VECTOR_BYTES, Check, GpuProgram, Setting
from poolkit.backends.gpu.table.gather_scatter import scatter
from poolkit.formulas.emitter import I64, U32, U64, ScalarType, Value, storage
from poolkit.spec.dtypes import INT64, UINT32
from poolkit.spec.index_map import Identity, Ids, IndexMap
from poolkit.spec.sizes import ceil_div
from poolkit.spec.table import GatherScatter
from poolkit.spec.unpool import Placement, Unpool


def add_placement(program: GpuProgram, problem: Placement, setting: Setting) -> None:
    _Placer(program, problem, setting)


class _Placer:
    def __init__(self, program: GpuProgram, problem: Placement, setting: Setting) -> None:
        self._problem, self._setting = problem, setting
        self._values, self._cells = math.prod(problem.shape), math.prod(problem.full_shape)
        self._strides = dict(setting.strides)
        self.program = program
        if self._values and problem.check != "none":
            program.check = self._check()
        if isinstance(problem, Unpool) and self._cells:
            if problem.reduce == "sum":
                self._add_sum()
            else:
                self._add_unpool(self._find_writers())
        elif not isinstance(problem, Unpool) and self._values:
            self._add_gradient(self._find_writers() if problem.reduce == "set" and self._cells else None)

    def _kernel(self, name: str, shape: Sequence[int], leader: str) -> tuple[Builder, list[Value]]:
        """A thread for each element of `shape`, in the memory order of the operand `leader`."""
        index = index_type(self._values, self._cells)
        k = Builder(name, self._setting.limits.threads, index, self._setting.alignments)
        k.exit_unless(k.item < k.size(math.prod(shape)))
        order = memory_order(tuple(shape), self._strides[leader])
        digits = k.digits(k.item, [shape[axis] for axis in order])
        return k, [digits[order.index(axis)] for axis in range(len(shape))]

    def _view(self, k: Builder, name: str, ty: ScalarType, *, writable: bool = False) -> View:
        layout = layout_of(name, ty, self._strides[name], self._setting)
        return View(k, layout, k.buffer(name, writable=writable))

    def _index(self, k: Builder, place: Sequence[Value]) -> tuple[Value, Value]:
        """A value's index, and whether it names a cell."""
        ty = storage(self._problem.index)
        index = self._view(k, "indices", ty).at(place).load(ty).to(I64)
        return index, index.view(U64) < k.size(math.prod(self._problem.size)).to(U64)

    def _moved(self, k: Builder, place: Sequence[Value], flat: Value, sizes: Sequence[int]) -> list[Value]:
        """`place`, with its pooled coordinates taken from a flat index."""
        pooled = dict(zip(self._problem.axes, k.digits(k.as_index(flat), sizes), strict=True))
        return [pooled.get(axis, coordinate) for axis, coordinate in enumerate(place)]

    def _cell(self, k: Builder, place: Sequence[Value]) -> tuple[list[Value], Value]:
        index, is_placed = self._index(k, place)
        return self._moved(k, place, k.select(is_placed, index, 0), self._problem.size), is_placed

    def _writer(self, k: Builder, place: Sequence[Value]) -> Value:
        """One more than a value's row-major number within its plane."""
        number = k.fixed(0)
        for axis in self._problem.axes:
            number = number * k.size(self._problem.shape[axis]) + place[axis]
        return (number + 1).to(U32)

    def _check(self) -> Check:
        k, place = self._kernel("check_indices", self._problem.shape, "indices")
        index, is_placed = self._index(k, place)
        is_bad = ~is_placed & index.ne(-1) if self._problem.index.family == "signed" else ~is_placed
        k.report(is_bad)
        return Check(k.launch_items(self._values), self._problem.check == "wait")

    def _find_writers(self) -> str:
        """A temporary with the number of each cell's last value, or 0."""
        problem, launches = self._problem, self.program.launches
        if math.prod(problem.shape[axis] for axis in problem.axes) >= UINT32.highest:
            raise ValueError(
                f"unpool: a GPU takes under 2^32 values a plane, not shape {problem.shape}. Split it."
            )
        vectors = ceil_div(4 * self._cells, VECTOR_BYTES)
        writers = self.program.temporary("writers", vectors * VECTOR_BYTES)
        order = memory_order(problem.full_shape, self._strides["full"])
        self._strides[writers] = dense_strides(problem.full_shape, 4, order)
        k = Builder("clear", self._setting.limits.threads, index_type(vectors), {})
        own = k.buffer(writers, writable=True).at(k.item, VECTOR_BYTES)
        own.store_run([k.constant(0, U32)] * 4, when=k.item < k.size(vectors))
        launches.append(k.launch_items(vectors))
        if self._values:
            k, place = self._kernel("find_writers", problem.shape, "indices")
            cell, is_placed = self._cell(k, place)
            with k.when(is_placed):
                self._view(k, writers, U32, writable=True).at(cell).atomic("max", self._writer(k, place))
            launches.append(k.launch_items(self._values))
        return writers

    def _add_unpool(self, writers: str) -> None:
        problem, ty = self._problem, storage(self._problem.dtype)
        k, cell = self._kernel("unpool", problem.full_shape, "full")
        writer = self._view(k, writers, U32).at(cell).load(U32)
        place = self._moved(k, cell, k.maximum(writer, 1) - 1, [problem.shape[axis] for axis in problem.axes])
        value = self._view(k, "values", ty).at(place).load(ty, when=writer > 0)
        self._view(k, "full", ty, writable=True).at(cell).store(value)
        self.program.launches.append(k.launch_items(self._cells))

    def _add_gradient(self, writers: str | None) -> None:
        ty = storage(self._problem.dtype)
        k, place = self._kernel("unpool_gradient", self._problem.shape, "values")
        cell, is_placed = self._cell(k, place)
        if writers:
            writer = self._view(k, writers, U32).at(cell).load(U32, when=is_placed)
            is_placed = writer.eq(self._writer(k, place))
        value = self._view(k, "full", ty).at(cell).load(ty, when=is_placed)
        self._view(k, "values", ty, writable=True).at(place).store(value)
        self.program.launches.append(k.launch_items(self._values))

    def _add_sum(self) -> None:
        """Turn indices into positions in the result, which is new and so dense, and scatter to those."""
        problem, dtype = self._problem, self._problem.dtype
        ids = self.program.temporary("cells", INT64.size * self._values)
        self._strides[ids] = dense_strides(problem.shape, INT64.size)
        if self._values:
            k, place = self._kernel("locate_cells", problem.shape, "indices")
            cell, is_placed = self._cell(k, place)
            position = k.fixed(0)
            for coordinate, stride in zip(cell, self._strides["full"], strict=True):
                position += coordinate * k.size(stride // dtype.size)
            self._view(k, ids, I64, writable=True).at(place).store(k.select(is_placed, position, -1).to(I64))
            self.program.launches.append(k.launch_items(self._values))
        gather_scatter = GatherScatter(
            IndexMap(problem.shape, Identity(), Ids(ids, INT64, self._cells, "skip")), "sum", dtype, dtype
        )
        names = {"x": "values", "out": "full"}
        strides = {"x": self._strides["values"], ids: self._strides[ids], "out": (dtype.size,)}
        alignments = {own: self._setting.alignment(name) for own, name in names.items()}
        first = len(self.program.launches)
        scatter(self.program, gather_scatter, Setting(strides, self._setting.limits, alignments))
        self.program.launches[first:] = [launch.renamed(names) for launch in self.program.launches[first:]]
