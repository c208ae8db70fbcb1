"""The direct kernel for pooling and its tangent: every output folds its own taps in registers."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.window.direct.across_outputs import AcrossOutputs
from poolkit.backends.cpu.window.direct.across_taps import AcrossTaps, AcrossUnevenTaps, part_of
from poolkit.backends.cpu.window.direct.arithmetic import Counter, FastMaxPooling, Pooling, Tangent
from poolkit.backends.cpu.window.direct.plans import Forward
from poolkit.backends.cpu.window.direct.row_taps import RowTaps
from poolkit.backends.cpu.window.direct.tap_fold import OutputRow, TapFold
from poolkit.backends.cpu.window.direct.walk import DirectKernel, VectorStep, walk
from poolkit.formulas.emitter import I32, TRUTH, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.windows import source_position, tap_numbers
from poolkit.spec.window import WindowProblem

_METHODS: dict[str, type[RowTaps]] = {
    "unrolled": AcrossOutputs,
    "looped": AcrossOutputs,
    "taps": AcrossTaps,
    "uneven": AcrossUnevenTaps,
}


def emit_forward(k: VectorEmitter, plan: Forward) -> None:
    ForwardKernel(k, plan).emit()


class ForwardKernel(DirectKernel):
    def __init__(self, k: VectorEmitter, plan: Forward) -> None:
        super().__init__(k, plan)
        self.plan = plan
        self.exact = (Tangent if "dx" in self.nest.dtypes else Pooling)(self.nest, plan)
        self.makes_parts = plan.split_axis is not None and not plan.joins
        # The grid of tasks, outermost first: each level is an axis's number or a name.
        self.levels: list[int | str] = [
            *(["part"] if self.makes_parts else []),
            *range(plan.lanes.dim),
            *(["segment"] if plan.lanes.fit == "segments" else []),
        ]

    def run(self, begin: Value, end: Value, *, careful: bool) -> None:
        self._run(self.exact, begin, end, careful=careful)

    def speculate(self, begin: Value, end: Value) -> Value:
        arithmetic = FastMaxPooling(self.nest, self.plan)
        self._run(arithmetic, begin, end, careful=False)
        return arithmetic.needs_exact()

    def _run(self, arithmetic: Pooling, begin: Value, end: Value, *, careful: bool) -> None:
        plan, nest, rows = self.plan, self.nest, self.rows(careful=careful)
        method = _METHODS[plan.method]
        lengths = [self._length(level) for level in self.levels]
        with (
            walk(begin, end, lengths, OutputRow(nest.addresses), self._descend) as (whole, task),
            self._sweeps(whole) as sweep,
            self.steps(rows, task, whole.segment, nest.axes[self.lanes.dim].outputs) as step,
        ):
            for inside in method.cases(nest, plan, step.first, careful=careful):
                with self._band(sweep, rolls=plan.rolls and not careful) as place:
                    taps = method(nest, plan, rows, step.first, inside, place)
                    if plan.joins:
                        self._finish(taps, step, self._join_parts(task, step))
                    else:
                        self._pool(taps, TapFold(arithmetic, place, careful=careful), whole, task, step)

    def _pool(self, taps: RowTaps, fold: TapFold, whole: OutputRow, task: Value, step: VectorStep) -> None:
        """One vector of outputs."""
        place, state = taps.place, taps.reduce(fold)
        with contextlib.ExitStack() as nested:
            if fold.rolls and place.band:
                nested.enter_context(self.k.when(place.outputs[self.nest.pooled[0]] >= place.band[0]))
            state = fold.arithmetic.finalize(state)
            state = nested.enter_context(self._after_last_sweep(whole, place, step, state))
            if self.makes_parts:
                self.k.store_parts(self._part_address(task, step), state, self.lanes.count)
            else:
                self._finish(taps, step, state)

    def _length(self, level: int | str) -> Value:
        if level == self.lanes.band_axis:
            return self.k.parameter("bands")
        return self.nest.axes[level].outputs if isinstance(level, int) else self.k.parameter(f"{level}s")

    def _descend(self, place: OutputRow, level: int, coordinate: Value) -> OutputRow:
        number = self.levels[level]
        if isinstance(number, str):
            return replace(place, part=coordinate) if number == "part" else replace(place, segment=coordinate)
        if number == self.lanes.band_axis:
            return replace(place, band=self.band(coordinate, self.nest.axes[number].outputs))
        return self._at(place, number, coordinate)

    @contextlib.contextmanager
    def _band(self, place: OutputRow, *, rolls: bool) -> Iterator[OutputRow]:
        number = self.lanes.band_axis
        if number is None or place.band is None:
            yield place
            return
        signature = self.plan.nest.axes[number]
        early = ((signature.window or 0) - 1) // (signature.stride or 1) if rolls else 0
        with self.k.loop(place.band[0] - early, place.band[1], entered=True) as output:
            yield self._at(place, number, output)

    def _at(self, place: OutputRow, number: int, coordinate: Value) -> OutputRow:
        nest = self.nest
        is_pooled = number in nest.pooled
        pointers = {
            name: pointer + coordinate * nest.stride(name, number)
            if WindowProblem.is_pooled(name) or not is_pooled
            else pointer
            for name, pointer in place.pointers.items()
        }
        if not is_pooled:
            return replace(place, pointers=pointers)
        place = replace(place, pointers=pointers, outputs={**place.outputs, number: coordinate})
        if self.makes_parts and number == self.plan.split_axis:
            return place.with_taps(number, part_of(nest, place, place.taps_along(nest, number)))
        return place

    def _finish(self, taps: RowTaps, step: VectorStep, state: State) -> None:
        k, plan, signature = self.k, self.plan, self.plan.signature
        outputs, ty = taps.place.outputs, signature.count_type

        def count(counted: str, *, is_full: bool = False) -> Value:
            if not is_full:
                return taps.count(counted).to(ty) * self.nest.count(outputs, counted).to(ty)
            rows = math.prod(plan.known(number)[0] for number in outputs)
            if signature.is_short_mean:
                return k.constant(rows * plan.known()[0], ty)
            return taps.count(counted).to(ty) * rows

        # Full windows are worth a branch: a constant divisor keeps a mean of bytes in narrow lanes, and one
        # that is the same down a band is found only once.
        is_banded = plan.rolls and signature.divisor in ("valid", "padded") and not signature.is_masked
        is_known = all(axis.window and axis.stride and axis.dilation for axis in plan.nest.axes)
        if not (is_known and (signature.is_short_mean or is_banded)):
            self._store(taps, step, state, count)
            return
        for is_full in k.branches(self._has_full_windows(taps)):
            self._store(taps, step, state, functools.partial(count, is_full=is_full))

    def _has_full_windows(self, taps: RowTaps) -> Value:
        ends = {number: (output, output) for number, output in taps.place.outputs.items()}
        if self.plan.signature.is_short_mean and (not taps.inside or self.plan.method != "unrolled"):
            ends[self.lanes.dim] = taps.first, taps.first + (self.lanes.cells - 1)
        is_full = self.k.constant(True, TRUTH)
        for number, (first, last) in ends.items():
            axis = self.nest.axes[number]
            if axis.signature.clipped:
                reach = (axis.window - 1) * axis.dilation
                is_full &= (axis.start(first) >= 0) & (axis.start(last) + reach < axis.size)
        return is_full

    def _store(self, taps: RowTaps, step: VectorStep, state: State, count: Counter) -> None:
        k, row = self.k, taps.place
        outputs = self.exact.finish(
            state, taps.read_output, count, lambda tap_number: self._locate(taps, tap_number)
        )
        if "accumulate" in self.plan.signature.post:
            is_done = self.lanes.numbers(k, I32) < step.repeated.to(I32)
            outputs["out"] = k.select(is_done, taps.read_output("out"), outputs["out"])
        kept = taps.axis.outputs if self.lanes.fit == "short" else None
        # The result goes last: LLVM would move the others' work past its branch on streaming, and spill.
        for name, value in reversed(outputs.items()):
            taps.rows[name].store(row.pointers[name], step.first, self.lanes.cells, value, kept)

    def _locate(self, taps: RowTaps, tap_number: Value) -> Value:
        """The flat position of the element that a tap number stands for."""
        k, nest, ty = self.k, self.nest, self.plan.index_type
        windows = [nest.axes[number].window.to(ty) for number in nest.pooled]
        flat = k.constant(0, ty)
        for number, tap in zip(
            nest.pooled, tap_numbers(k, self.plan.signature, tap_number, windows, ty), strict=True
        ):
            axis, along_lanes = nest.axes[number], number == self.lanes.dim
            start = taps.starts(ty) if along_lanes else axis.start(taps.place.outputs[number]).to(ty)
            position = start + tap * axis.dilation.to(ty)
            if axis.signature.repeats:
                position = source_position(k, axis.signature.edge, position, axis.size.to(ty))
            flat = flat * axis.size.to(ty) + position
        return flat

    # Windows of many rows. Their states wait in memory between sweeps, or between tasks.

    @contextlib.contextmanager
    def _sweeps(self, row: OutputRow) -> Iterator[OutputRow]:
        if not self.plan.sweeps:
            yield row
            return
        k, number = self.k, self.nest.pooled[0]
        first, last = row.taps_along(self.nest, number)
        with k.loop(first, last, k.parameter("sweep"), entered=True) as tap:
            yield row.with_taps(number, (tap, k.minimum(tap + k.parameter("sweep"), last)))

    @contextlib.contextmanager
    def _after_last_sweep(
        self, row: OutputRow, sweep: OutputRow, step: VectorStep, state: State
    ) -> Iterator[State]:
        if not self.plan.sweeps:
            yield state
            return
        k, number = self.k, self.nest.pooled[0]
        address = k.scratch + step.number * self._state_bytes
        total, (first, last) = k.variable(state), row.taps_along(self.nest, number)
        with k.when(sweep.taps[number][0] > first):
            total.set(self.exact.merge(self._restore(address), state))
        for is_early in k.branches(sweep.taps[number][1] < last):
            if is_early:
                k.store_parts(address, total.get(), self.lanes.count)
            else:
                yield total.get()

    def _join_parts(self, task: Value, step: VectorStep) -> State:
        k = self.k
        total = k.variable(self.exact.reduction.start(k), self.lanes.count)
        with k.loop(0, k.parameter("parts"), entered=True) as part:
            address = self._part_address(part * k.parameter("tasks") + task, step)
            total.set(self.exact.merge(total.get(), self._restore(address)))
        return total.get()

    def _part_address(self, task: Value, step: VectorStep) -> Pointer:
        slot = task * self.k.parameter("steps") + step.number
        return self.k.operand(len(self.nest.dtypes)) + slot * self._state_bytes

    @property
    def _state_bytes(self) -> int:
        return sum(part.type.size for part in self.exact.reduction.start(self.k)) * self.lanes.count

    def _restore(self, address: Pointer) -> State:
        types = (part.type for part in self.exact.reduction.start(self.k))
        return self.k.load_parts(address, types, self.lanes.count)
