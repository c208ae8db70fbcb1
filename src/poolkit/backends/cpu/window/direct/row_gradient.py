"""What a step of gradient elements gathers from one row of outputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, Variable, VectorEmitter
from poolkit.backends.cpu.window.direct.arithmetic import Counter
from poolkit.backends.cpu.window.direct.plans import Backward
from poolkit.backends.cpu.window.direct.walk import StepCode, between
from poolkit.backends.cpu.window.footprint import FootprintValues
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.axes import AxisValues
from poolkit.formulas.convert import widen
from poolkit.formulas.emitter import U64, ScalarType, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.windows import Reader, apply_divisor, apply_share, both, winner_terms
from poolkit.spec.window import WindowProblem


@dataclass(frozen=True)
class WindowRow:
    """A row of outputs, and the tap along the walked axes that ties it to the row being written."""

    pointers: Mapping[str, Pointer]
    tap_number: Value
    outputs: Mapping[int, Value] = field(default_factory=dict)
    weight: Value | None = None  # under `divides_last`: the whole window over these outputs' divisor


class TargetRow(NamedTuple):
    """A row of the gradient that is being added to."""

    totals: Variable[State]  # one for each phase
    pointers: Mapping[str, Pointer]
    tap_number: Index  # what its place along the band adds to the tap number


@contextlib.contextmanager
def images(k: VectorEmitter, axis: AxisValues, first: Value, cells: int) -> Iterator[tuple[Value, Value]]:
    """Loop over `first`, and then each padding position that stands for one of `cells` elements from it.

    Yields the position, and the element's distance from `first`, or -1 the first time.
    """
    padding = axis.before + k.maximum(axis.after, 0)
    is_near_an_end = (first <= padding) | (first + cells >= axis.size - padding)
    runs, run = axis.copies(first, first + cells)
    with k.loop(-1, k.select(is_near_an_end, runs, 0), entered=True) as number:
        low, high = run(number)
        with k.loop(k.select(number < 0, first, low), k.select(number < 0, first + 1, high)) as position:
            distance = k.variable(number)
            with k.when(number >= 0):
                distance.set(axis.source(position) - first)
            yield position, distance.get()


class RowGradient(StepCode[Backward]):
    """The running totals of one step of elements."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.signature, self.type = self.plan.signature, self.plan.sum_type
        self.phases = (self.axis.signature.stride or 1) if self.plan.method == "phases" else 1
        self.zeros = (self.k.constant(0, self.type),) * self.phases
        is_shaped = self.signature.has_footprint and not self.signature.has_winners
        self.footprint = FootprintValues(self.nest) if is_shaped else None

    @abstractmethod
    def add(self, windows: WindowRow, targets: Sequence[TargetRow]) -> None: ...

    def prefetch(self, pointers: Mapping[str, Pointer]) -> None:
        """Takes the one row of outputs, among those that the step reads, that no earlier row has read."""

    def new_totals(self) -> Variable[State]:
        return self.k.variable(self.zeros, self.lanes.count)

    def finished(self, total: Value) -> Value:
        if not self.plan.divides_last:
            return total
        divisor = self.nest.arguments.get("divisor")
        if divisor is None:
            divisor = self.nest.tap_weight(self.nest.pooled[0]) * self.nest.axes[self.nest.pooled[0]].window
        return total / divisor.to(self.type)

    def source_reader(self, pointers: Mapping[str, Pointer]) -> Reader:
        first, cells, inside = self.first * self.phases, self.lanes.cells * self.phases, not self.plan.ragged
        return lambda name: self.rows[name].load(pointers[name], first, cells, inside=inside)

    def _is_weighed(self, axis: AxisValues) -> bool:
        counts_taps = self.signature.divisor in ("valid", "padded")
        return self.plan.divides_last and counts_taps and axis.signature.clipped

    def weighed(self, weight: Value | None, number: int, output: Value) -> Value | None:
        """`weight`, with the factor of one more axis. Away from the ends that is 1, and costs no division."""
        k, axis, counted = self.k, self.nest.axes[number], self.signature.divisor or ""
        if not self._is_weighed(axis):
            return weight
        product = k.constant(1, self.type) if weight is None else weight

        def times_factor() -> Value:
            return product * (axis.window.to(self.type) / axis.count(output, counted).to(self.type))

        if self.plan.readers and number != self.lanes.band_axis:  # which is then made once for a task
            return times_factor()
        held, interior = k.variable(product), k.parameter(f"interior{number}")
        with k.when((output - interior).to(U64) >= k.parameter(f"interiors{number}", U64)):
            held.set(times_factor())
        return held.get()

    def _float(self, name: str, stored: Value) -> Value:
        return widen(self.k, stored, self.nest.dtypes[name], self.type)

    def _seed(
        self, windows: WindowRow, read: Reader, count: Counter, output: Value
    ) -> tuple[Value, Value | None]:
        """What outputs pass to each of their taps, and whether they do (None for true)."""
        signature = self.signature
        dy = self._float("dy", read("dy"))
        if self.plan.divides_last:
            if self._is_weighed(self.axis) and not (self.inside and self.plan.method == "phases"):
                dy *= self.axis.window.to(self.type) / count(signature.divisor or "").to(self.type)
            return dy if windows.weight is None else dy * windows.weight, None

        def taps(counted: str) -> Value:
            if self.footprint and counted != "valid":  # which was saved, if it matters
                outputs = {**windows.outputs, self.lanes.dim: output}
                ranges = {n: self.nest.axes[n].taps(at, counted) for n, at in outputs.items()}
                return self.footprint.count(ranges, output).to(signature.count_type)
            total = self.nest.count(windows.outputs, counted)
            return count(counted).to(signature.count_type) * total.to(signature.count_type)

        return apply_divisor(signature, self.nest.arguments, dy, read, taps)

    def _winners(self, windows: WindowRow, term: Value, read: Reader) -> list[tuple[Value | None, Value]]:
        """Each winner's tap number less the walked axes' share, in lanes as wide as the totals, and its
        term. Where every tap has a share, None and the whole term."""
        if not self.signature.has_winners:
            return [(None, term)]
        ty = ScalarType("i", max(self.type.bits, self.signature.position_type.bits))
        terms = winner_terms(self.signature, term, read)
        return [(winner.to(ty) - windows.tap_number.to(ty), own) for winner, own in terms]

    def _in_footprint(
        self, windows: WindowRow, target: TargetRow, tap: Value, tied: Value | None
    ) -> Value | None:
        """`tied`, less the taps along the lanes that a footprint leaves out."""
        if self.footprint is None:
            return tied
        k, first = self.k, windows.tap_number + target.tap_number
        tap = k.minimum(tap.to(tap.type.unsigned), (self.axis.window - 1).to(tap.type.unsigned))
        return both(tied, self.footprint.has(first + tap.to(first.type) * self.tap_weight))

    def _share(self, target: TargetRow, phase: int, term: Value, tied: Value | None, read: Reader) -> Value:
        k = self.k

        def read_tap(name: str) -> Value:
            if WindowProblem.is_pooled(name):
                return read(name)
            cells = range(phase, self.lanes.cells * self.phases, self.phases)
            return self.lanes.pick(k, self.source_reader(target.pointers)(name), cells)

        term = apply_share(k, self.signature, self.nest.arguments, term, read_tap)
        # AVX-512 can mask an addition, and LLVM sees one only in adding the true neutral number.
        return term if tied is None else k.select(tied, term, -0.0 if k.target.name == "avx512" else 0.0)

    def _accumulate(self, target: TargetRow, shares: Sequence[tuple[int, Value]]) -> None:
        totals = list(target.totals.get())
        for phase in range(self.phases):
            terms = [share for number, share in shares if number == phase]
            if terms and not self.signature.has_winners:
                terms = [sum(terms[1:], terms[0])]  # which is the same for every target
            totals[phase] = sum(terms, totals[phase])
        target.totals.set(tuple(totals))


class Phases(RowGradient):
    """Polyphase form: element `stride * cell + phase` reads outputs at fixed distances from `cell`."""

    @staticmethod
    def _shifts(plan: Backward) -> dict[int, list[tuple[int, int]]]:
        """For each distance from a cell to an output, the phases that it reaches and their taps."""
        window, stride, dilation = plan.known()
        shifts: dict[int, list[tuple[int, int]]] = {}
        for tap in reversed(range(window)):
            cell, phase = divmod(tap * dilation - plan.lead, stride)
            shifts.setdefault(-cell, []).append((phase, tap))
        return shifts

    @staticmethod
    def _lowest_output(nest: NestValues, plan: Backward, first: Value) -> Value:
        axis = nest.axes[plan.lanes.dim]
        return first + (axis.before - plan.lead) // axis.stride + min(Phases._shifts(plan))

    @classmethod
    def cases(cls, nest: NestValues, plan: Backward, first: Value, *, careful: bool) -> Iterator[bool]:
        k, number = nest.k, plan.lanes.dim
        if plan.always_inside or careful or plan.lanes.keeps_masks:
            yield plan.always_inside
            return
        shifts = cls._shifts(plan)
        offset = cls._lowest_output(nest, plan, first) - k.parameter(f"interior{number}")
        reach = plan.lanes.cells + max(shifts) - min(shifts)
        yield from k.branches((offset >= 0) & (offset + reach <= k.parameter(f"interiors{number}")))

    def prefetch(self, pointers: Mapping[str, Pointer]) -> None:
        for name in filter(WindowProblem.is_pooled, self.rows):
            self.rows[name].prefetch(pointers[name], self.first, self.lanes.cells)

    def add(self, windows: WindowRow, targets: Sequence[TargetRow]) -> None:
        k, lanes, shifts = self.k, self.lanes, self._shifts(self.plan)
        lowest = self._lowest_output(self.nest, self.plan, self.first)
        reach = lanes.cells + max(shifts) - min(shifts)
        spans = {
            name: row.span(windows.pointers[name], lowest, reach, inside=self.inside)
            for name, row in self.rows.items()
            if WindowProblem.is_pooled(name)
        }
        shares: list[list[tuple[int, Value]]] = [[] for _ in targets]
        for shift, taps in shifts.items():
            offset = shift - min(shifts)

            def read(name: str, offset: int = offset) -> Value:
                return spans[name](offset, lanes.cells)

            count = functools.partial(self._count, lowest + offset)
            term, tied = self._seed(windows, read, count, lowest + offset)
            if not self.inside:
                tied = both(tied, self._exist(lowest + offset))
            for argmax, part in self._winners(windows, term, read):
                if argmax is not None and tied is not None:
                    part = k.select(tied, part, 0)
                for (target, found), (phase, tap) in itertools.product(
                    zip(targets, shares, strict=True), taps
                ):
                    if argmax is None:
                        is_tied = self._in_footprint(windows, target, k.index(tap), tied)
                    else:
                        is_tied = self._is_argmax(argmax, self.tap_weight * tap + target.tap_number)
                    found.append((phase, self._share(target, phase, part, is_tied, read)))
        for target, found in zip(targets, shares, strict=True):
            self._accumulate(target, found)

    def _is_argmax(self, argmax: Value, tap_number: Value) -> Value:
        # Beside a constant, LLVM compares the bytes and then widens every answer, unless it has AVX-512.
        return argmax.eq(
            (tap_number if self.k.target.name == "avx512" else self.k.opaque(tap_number)).to(argmax.type)
        )

    def _exist(self, first: Value) -> Value:
        """Which of a step's outputs from `first` are in the row."""
        ends = (self.k.clamp(end - first, 0, self.lanes.cells) for end in (self.axis.zero, self.axis.outputs))
        return between(self.lanes.numbers(self.k, self.type.signed), *ends)


class Spread(RowGradient):
    """Each output near the step is repeated across the lanes, and kept in those that are its taps."""

    def add(self, windows: WindowRow, targets: Sequence[TargetRow]) -> None:
        k, cells, ty = self.k, self.lanes.cells, self.plan.offset_type
        distances = self.lanes.numbers(k, ty)
        if not self.axis.signature.repeats:
            self._add_outputs(windows, targets, self.first, self.first + (cells - 1), distances, None)
            return
        with images(k, self.axis, self.first, cells) as (position, element):
            is_padding = element >= 0
            last = k.select(is_padding, position, position + (cells - 1))
            reached = ~is_padding | distances.eq(element.to(ty))
            self._add_outputs(windows, targets, position, last, k.select(is_padding, 0, distances), reached)

    def _add_outputs(
        self,
        windows: WindowRow,
        targets: Sequence[TargetRow],
        first: Value,
        last: Value,
        distances: Value,
        reached: Value | None,
    ) -> None:
        k, axis, lanes = self.k, self.axis, self.lanes
        with (
            contextlib.nullcontext(axis.zero)
            if axis.signature.whole
            else k.loop(*axis.covering(first, last)) as output
        ):

            def read(name: str) -> Value:
                cell = self.rows[name].load(windows.pointers[name], output, 1)
                return lanes.pick(k, cell, [0] * lanes.cells)

            term, tied = self._seed(windows, read, lambda counted: axis.count(output, counted), output)
            ty = distances.type.unsigned
            tap = distances.to(ty) + (first - axis.start(output)).to(ty)
            if not axis.signature.whole:
                extent = (axis.length(output) - 1) * axis.dilation + 1
                tied = both(both(tied, reached), tap < extent.to(ty))
            if axis.signature.dilation != 1:
                tied = both(tied, (tap % axis.dilation.to(ty)).eq(0))
                tap //= axis.dilation.to(ty)
            for argmax, part in self._winners(windows, term, read):
                for target in targets:
                    wins = None
                    if argmax is not None:
                        own = k.index(target.tap_number).to(argmax.type)
                        wins = argmax.eq(tap.to(argmax.type) * self.tap_weight.to(argmax.type) + own)
                    is_tied = self._in_footprint(windows, target, tap, both(tied, wins))
                    self._accumulate(target, [(0, self._share(target, 0, part, is_tied, read))])
