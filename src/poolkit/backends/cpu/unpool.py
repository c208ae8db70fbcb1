"""Unpooling and its gradient.

An index never leaves its plane (the pooled axes), so a task that owns whole planes needs no atomics, and
meets repeated indices in row-major order. Where an unpooled axis is innermost in memory, as in
channels-last, a task takes a run of neighbouring planes together: its *lanes*.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from poolkit.backends.base import Kernel
from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch, Varying, kernel_of
from poolkit.backends.cpu.target import Target
from poolkit.formulas.convert import narrow
from poolkit.formulas.emitter import F64, I64, U8, U64, Value, storage
from poolkit.formulas.integers import long_to_integer
from poolkit.formulas.monoids import LongTotal, Total
from poolkit.spec.dtypes import DType
from poolkit.spec.nest import StridedLoop, merged_loops
from poolkit.spec.problem import Strides
from poolkit.spec.sizes import CACHE_LINE, ceil_div
from poolkit.spec.unpool import Placement, Unpool

ENOUGH_TASKS = 16  # with fewer planes than this, the lanes are shared out too
OPERANDS = ("values", "indices", "full")

Addresses = dict[str, Pointer]


@dataclass(frozen=True)
class UnpoolSignature:
    places: bool  # False for the gradient
    reduce: str
    dtype: DType
    index: DType
    has_lanes: bool
    depths: tuple[tuple[str, int], ...]  # the loops in each nest


def prepare(problem: Placement, strides: Mapping[str, Strides], target: Target) -> Kernel:
    def loops(axes: Sequence[int], shape: Sequence[int], *names: str) -> list[StridedLoop]:
        each = (StridedLoop(shape[n], {name: strides[name][n] for name in names}) for n in axes)
        return merged_loops(each) or [StridedLoop(1, dict.fromkeys(OPERANDS, 0))]

    shape, full_shape, cells = problem.shape, problem.full_shape, math.prod(problem.size)
    by_memory = sorted(range(len(shape)), key=lambda number: -abs(strides["full"][number]))
    by_memory = [number for number in by_memory if full_shape[number] != 1]
    nests = {
        "plane": loops([n for n in by_memory if n not in problem.axes], shape, *OPERANDS),
        "value": loops(problem.axes, shape, "values", "indices"),
        "cell": loops(problem.axes, full_shape, "full"),
        "clear": loops([n for n in by_memory if n in problem.axes], full_shape, "full"),
    }
    has_lanes = bool(by_memory) and by_memory[-1] not in problem.axes
    lanes = nests["plane"].pop() if has_lanes else StridedLoop(1, dict.fromkeys(OPERANDS, 0))
    planes = math.prod(loop.size for loop in nests["plane"])
    places = isinstance(problem, Unpool)
    depths = tuple((name, len(nest)) for name, nest in nests.items())
    signature = UnpoolSignature(places, problem.reduce, problem.dtype, problem.index, has_lanes, depths)

    cell_bytes = _scratch_per_cell(signature)
    share = 0 if cell_bytes > 1 else lanes.size * planes // ENOUGH_TASKS  # sums keep their scratch small
    run = max(1, min(lanes.size, max(share, CACHE_LINE // problem.dtype.size)))  # threads seldom share a line
    runs = ceil_div(lanes.size, run)
    parameters = {"cells": cells, "run": run, "runs": runs}
    for name, nest in {**nests, "lane": [lanes]}.items():
        for depth, loop in enumerate(nest):
            parameters[f"{name}{depth}"] = loop.size
            parameters |= {f"{name}{depth}.{operand}": stride for operand, stride in loop.strides.items()}
    specs = (*problem.inputs.values(), *problem.outputs.values())
    moved = sum(math.prod(spec.shape) * spec.dtype.size for spec in specs)
    tasks = planes * runs
    # The batch may shrink if it leads the planes, and has not merged with the lanes.
    if varies := bool(tasks and problem.lengths and by_memory[:1] == [0] and nests["plane"]):
        tasks = Varying(tasks, "batch", tasks // problem.shape[0])
    launch = KernelLaunch(_emit, signature, parameters, target, tasks, moved, cell_bytes * cells * run)
    name, schedule = "unpool" if places else "unpool_gradient", {"planes a task": run, "tasks": tasks}
    return kernel_of(problem, name, "each task owns whole planes", [launch], schedule, varies=varies)


def _scratch_per_cell(signature: UnpoolSignature) -> int:
    """A sum keeps a wide total for each cell, and the gradient of "set" a flag."""
    if signature.reduce == "set":
        return 0 if signature.places else 1
    return (8 if signature.dtype.is_float else 16) if signature.places else 0


def _emit(k: VectorEmitter, signature: UnpoolSignature) -> None:
    with k.loop(k.begin, k.end, entered=True) as number:
        task = _Task(k, signature, number)
        if cell_bytes := _scratch_per_cell(signature):
            k.fill(k.scratch, task.cells * task.lanes * cell_bytes, k.constant(0, U8))
        if not signature.places:
            _emit_gradient(k, task, signature)
        elif signature.reduce == "set":
            task.clear_full()
            with task.values() as (at, index, lane), k.when(index >= 0):
                k.store(task.cell(index, lane), k.load(at, storage(signature.dtype)))
        else:
            _emit_sum(k, task, signature)


def _emit_sum(k: VectorEmitter, task: _Task, signature: UnpoolSignature) -> None:
    dtype = signature.dtype
    total = Total(dtype, F64) if dtype.is_float else LongTotal(dtype)

    def load_total(address: Pointer) -> tuple[Value, ...]:
        return k.load_parts(address, (part.type for part in total.start(k)), 1)

    with task.values() as (at, index, lane), k.when(index >= 0):
        address, term = task.scratch(index, lane), total.lift(k, k.load(at, storage(dtype)))
        k.store_parts(address, total.merge(k, load_total(address), term), 1)
    with k.loop(0, task.cells) as index, k.loop(0, task.lanes, entered=True) as lane:
        state = load_total(task.scratch(index, lane))
        result = narrow(k, state[0], dtype) if dtype.is_float else long_to_integer(k, state, None, dtype)
        k.store(task.cell(index, lane), result)


def _emit_gradient(k: VectorEmitter, task: _Task, signature: UnpoolSignature) -> None:
    ty = storage(signature.dtype).unsigned
    # Backwards, the first value to reach a cell is the one that was written last.
    with task.values(backwards=signature.reduce == "set") as (at, index, lane):
        gradient = k.variable(k.constant(0, ty))
        with k.when(index >= 0):
            gradient.set(k.load(task.cell(index, lane), ty))
            if signature.reduce == "set":
                flag = task.scratch(index, lane)
                gradient.set(k.select(k.load(flag, U8).eq(0), gradient.get(), 0))
                k.store(flag, k.constant(1, U8))
        k.store(at, gradient.get())


class _Task:
    """One task's planes, and the walks over them."""

    def __init__(self, k: VectorEmitter, signature: UnpoolSignature, number: Value) -> None:
        self._k, self._signature, self._depths = k, signature, dict(signature.depths)
        self.cells, self.lanes = k.parameter("cells"), k.index(1)
        names = OPERANDS if signature.places else OPERANDS[::-1]
        self._bases = {name: k.operand(position) for position, name in enumerate(names)}
        if signature.has_lanes:
            first, number = number % k.parameter("runs") * k.parameter("run"), number // k.parameter("runs")
            self.lanes = k.minimum(k.parameter("lane0") - first, k.parameter("run"))
            self._bases = self._moved(self._bases, "lane0", first)
        self._bases = self._at(self._bases, "plane", number)

    def _moved(self, addresses: Addresses, loop: str, steps: Value) -> Addresses:
        return {name: at + steps * self._k.parameter(f"{loop}.{name}") for name, at in addresses.items()}

    def _at(self, addresses: Addresses, nest: str, flat: Value) -> Addresses:
        for depth in reversed(range(1, self._depths[nest])):
            size = self._k.parameter(f"{nest}{depth}")
            addresses, flat = self._moved(addresses, f"{nest}{depth}", flat % size), flat // size
        return self._moved(addresses, f"{nest}0", flat) if self._depths[nest] else addresses

    @contextlib.contextmanager
    def _walk(
        self, nest: str, depth: int, names: Sequence[str], backwards: bool = False
    ) -> Iterator[Addresses]:
        addresses = {name: self._bases[name] for name in names}
        sizes = {f"{nest}{number}": self._k.parameter(f"{nest}{number}") for number in range(depth)}
        with self._k.loops((0, size) for size in sizes.values()) as steps:
            for (loop, size), step in zip(sizes.items(), steps, strict=True):
                addresses = self._moved(addresses, loop, size - 1 - step if backwards else step)
            yield addresses

    @contextlib.contextmanager
    def values(self, *, backwards: bool = False) -> Iterator[tuple[Pointer, Value, Value]]:
        """Each value's address, checked index and lane."""
        k, dtype = self._k, self._signature.index
        with (
            self._walk("value", self._depths["value"], ("values", "indices"), backwards) as first,
            k.loop(0, self.lanes, entered=True) as lane,
        ):
            at = self._moved(first, "lane0", lane)
            index = k.load(at["indices"], storage(dtype)).to(I64)
            lowest = -1 if dtype.family == "signed" else 0
            k.fail_if((index - lowest).view(U64) >= (self.cells - lowest).view(U64), 1)
            yield at["values"], index, lane

    def cell(self, index: Value, lane: Value) -> Pointer:
        return self._at(self._moved({"full": self._bases["full"]}, "lane0", lane), "cell", index)["full"]

    def scratch(self, index: Value, lane: Value) -> Pointer:
        return self._k.scratch + (index * self.lanes + lane) * _scratch_per_cell(self._signature)

    def clear_full(self) -> None:
        k, dtype, depth = self._k, self._signature.dtype, self._depths["clear"]
        has_lanes = self._signature.has_lanes
        innermost = "lane0" if has_lanes else f"clear{depth - 1}"
        count, stride = self.lanes if has_lanes else k.parameter(innermost), k.parameter(f"{innermost}.full")
        with self._walk("clear", depth if has_lanes else depth - 1, ("full",)) as at:
            for is_dense in k.branches(stride.eq(dtype.size)):
                if is_dense:
                    k.fill(at["full"], count, k.constant(0, storage(dtype)))
                    continue
                with k.loop(0, count) as step:
                    k.store(at["full"] + step * stride, k.constant(0, storage(dtype)))
