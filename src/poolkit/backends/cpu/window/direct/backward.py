"""The direct kernel for gradients. Each element gathers from the windows over it, so it is written once,
by one thread, with no pass to zero it first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from poolkit.backends.cpu.codegen.emitter import Pointer, Variable, VectorEmitter
from poolkit.backends.cpu.window.direct.plans import Backward
from poolkit.backends.cpu.window.direct.row_gradient import (
    Phases,
    RowGradient,
    Spread,
    TargetRow,
    WindowRow,
    images,
)
from poolkit.backends.cpu.window.direct.tap_fold import Pointers
from poolkit.backends.cpu.window.direct.walk import DirectKernel, walk
from poolkit.formulas.convert import narrow
from poolkit.formulas.emitter import U64, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.windows import is_unmasked
from poolkit.spec.window import WindowProblem


def emit_backward(k: VectorEmitter, plan: Backward) -> None:
    BackwardKernel(k, plan).emit()


@dataclass(frozen=True)
class GradientRow:
    """A row of the gradient. Pooled operands still point at output 0 of every pooled axis."""

    pointers: Pointers
    positions: Mapping[int, Value] = field(default_factory=dict)  # by pooled axis
    covering: Mapping[int, tuple[Value, Value]] = field(default_factory=dict)  # the outputs over each
    segment: Value | None = None
    band: tuple[Value, Value] | None = None  # the rows along the band's axis


class BackwardKernel(DirectKernel):
    def __init__(self, k: VectorEmitter, plan: Backward) -> None:
        super().__init__(k, plan)
        self.plan = plan

    def run(self, begin: Value, end: Value, *, careful: bool) -> None:
        k, plan, nest, band_axis = self.k, self.plan, self.nest, self.lanes.band_axis
        method, rows = Phases if plan.method == "phases" else Spread, self.rows(careful=careful)
        lengths = [
            k.parameter("bands") if n == band_axis else nest.axes[n].size for n in range(self.lanes.dim)
        ]
        lengths += [k.parameter("segments")] if self.lanes.fit == "segments" else []
        with (
            walk(begin, end, lengths, GradientRow(nest.addresses), self._descend) as (place, task),
            self.steps(rows, task, place.segment, k.parameter("cells")) as step,
        ):
            for inside in method.cases(nest, plan, step.first, careful=careful):
                shares = method(nest, plan, rows, step.first, inside)
                if band_axis is None:
                    self._one_row(place, shares)
                else:
                    self._down_band(place, band_axis, shares)

    def _one_row(self, place: GradientRow, shares: RowGradient) -> None:
        totals = shares.new_totals()
        self._gather(
            place, shares, WindowRow(place.pointers, self.k.index(0)), [TargetRow(totals, place.pointers, 0)]
        )
        self._store(place.pointers, shares, totals)

    def _down_band(self, place: GradientRow, number: int, shares: RowGradient) -> None:
        """Take each row of outputs once, adding it to all the rows under it, which wait in registers."""
        k, nest, axis = self.k, self.nest, self.nest.axes[number]
        window, stride = axis.signature.window, axis.signature.stride
        assert window is not None and stride is not None and place.band is not None
        low, high = place.band
        waiting = [shares.new_totals() for _ in range(max(window, stride))]
        first, last = (k.index((row + axis.before).to(U64) // stride) for row in (low, high - 1))
        with k.loop(first - (window - 1) // stride, last + 1, entered=True) as output:
            start = output * stride - axis.before
            rows = [self._moved(place.pointers, number, start + tap, output) for tap in range(len(waiting))]
            weight = nest.tap_weight(number)
            with k.when(output.to(U64) < axis.outputs.to(U64)):
                outputs = {number: output} if number in nest.pooled else {}
                windows = WindowRow(rows[0], k.index(0), outputs, shares.weighed(None, number, output))
                targets = [TargetRow(waiting[tap], rows[tap], weight * tap) for tap in range(window)]
                self._gather(place, shares, windows, targets)
            for tap in range(stride):
                with k.when((start + tap - low).to(U64) < (high - low).to(U64)):
                    self._store(rows[tap], shares, waiting[tap])
            for tap, totals in enumerate(waiting):
                totals.set(waiting[tap + stride].get() if tap + stride < len(waiting) else shares.zeros)

    def _gather(
        self, place: GradientRow, shares: RowGradient, windows: WindowRow, targets: Sequence[TargetRow]
    ) -> None:
        newest = windows.pointers
        for number, (_, end) in place.covering.items():
            newest = self._moved(newest, number, self.k.index(0), end - 1)
        shares.prefetch(newest)
        for row in self._windows(place, sorted(place.positions), windows, shares):
            if self.plan.readers:  # the sum is made once for a task, and spares each vector a subtraction
                sums = [each._replace(tap_number=row.tap_number + each.tap_number) for each in targets]
                shares.add(replace(row, tap_number=self.k.index(0)), sums)
            else:
                shares.add(row, targets)

    def _moved(self, pointers: Pointers, number: int, position: Value, output: Value) -> dict[str, Pointer]:
        return {
            name: pointer
            + (output if WindowProblem.is_pooled(name) else position) * self.nest.stride(name, number)
            for name, pointer in pointers.items()
        }

    def _descend(self, place: GradientRow, number: int, coordinate: Value) -> GradientRow:
        nest = self.nest
        if number == self.lanes.dim:
            return replace(place, segment=coordinate)
        if number == self.lanes.band_axis:
            return replace(place, band=self.band(coordinate, nest.axes[number].size))
        is_pooled = number in nest.pooled
        pointers = self._moved(
            place.pointers, number, coordinate, self.k.index(0) if is_pooled else coordinate
        )
        if not is_pooled:
            return replace(place, pointers=pointers)
        covering = {**place.covering, number: nest.axes[number].covering(coordinate, coordinate)}
        return replace(
            place, pointers=pointers, positions={**place.positions, number: coordinate}, covering=covering
        )

    def _windows(
        self, place: GradientRow, axes: Sequence[int], outer: WindowRow, shares: RowGradient
    ) -> Iterator[WindowRow]:
        """Emits a loop over each row of outputs that has a tap on this row."""
        if not axes:
            yield outer
            return
        k, nest, number = self.k, self.nest, axes[0]
        axis = nest.axes[number]
        with contextlib.ExitStack() as nested:
            position, covering = place.positions[number], place.covering[number]
            if axis.signature.repeats:
                position, _ = nested.enter_context(images(k, axis, position, 1))
                covering = axis.covering(position, position)
            for output in self._outputs(number, *covering):
                distance, dilation = (position - axis.start(output)).to(U64), axis.dilation.to(U64)
                with k.when(None if axis.signature.dilation == 1 else (distance % dilation).eq(0)):
                    pointers = self._moved(outer.pointers, number, axis.zero, output)
                    tap_number = outer.tap_number + k.index(distance // dilation) * nest.tap_weight(number)
                    weight = shares.weighed(outer.weight, number, output)
                    inner = WindowRow(pointers, tap_number, {**outer.outputs, number: output}, weight)
                    yield from self._windows(place, axes[1:], inner, shares)

    def _outputs(self, number: int, first: Value, end: Value) -> Iterator[Value]:
        k, signature = self.k, self.plan.nest.axes[number]
        if signature.overlaps and not self.plan.readers:
            with k.loop(first, end) as output:
                yield output
            return
        for output in (
            first + step for step in range(self.plan.readers[number] if signature.overlaps else 1)
        ):
            with k.when(None if signature.whole else output < end):
                yield output

    def _store(self, pointers: Pointers, shares: RowGradient, totals: Variable[State]) -> None:
        k, lanes, signature = self.k, self.lanes, self.plan.signature
        phases = [narrow(k, shares.finished(total), self.nest.dtypes["dx"]) for total in totals.get()]
        cells = lanes.cells * len(phases)
        picks = [phase * lanes.cells + cell for cell in range(lanes.cells) for phase in range(len(phases))]
        dx = lanes.pick(k, phases, picks)
        present = None if signature.has_winners else is_unmasked(k, signature, shares.source_reader(pointers))
        if present is not None:
            dx = k.select(present, dx, 0)
        row, base, first = shares.rows["dx"], pointers["dx"], shares.first * len(phases)
        left = shares.axis.size - first
        if not self.plan.ragged or lanes.is_one_step:
            row.store(base, first, cells, dx, left if self.plan.ragged else None)
            return
        for is_last in k.branches(left < cells):
            row.store(base, first, cells, dx, left if is_last else None)
