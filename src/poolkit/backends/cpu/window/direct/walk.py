"""The loops that every direct kernel shares: over its tasks, and along a row in vector steps."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.direct.plans import Direct, Forward
from poolkit.backends.cpu.window.direct.rows import Row
from poolkit.backends.cpu.window.direct.staging import StagedResult
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.axes import taps_between
from poolkit.formulas.emitter import I32, TRUTH, U64, ScalarType, Value

RowT = TypeVar("RowT")
PlanT = TypeVar("PlanT", bound=Direct)


class VectorStep(NamedTuple):
    first: Value  # cell
    repeated: Value  # leading cells that the previous step did as well
    number: Value  # within the task


@dataclass(eq=False)
class StepCode(ABC, Generic[PlanT]):
    """The work of one vector step from cell `first`. If `inside`, none of its windows reaches off the row."""

    nest: NestValues
    plan: PlanT
    rows: Mapping[str, Row]
    first: Value
    inside: bool

    def __post_init__(self) -> None:
        nest, self.lanes = self.nest, self.plan.lanes
        self.k, self.axis = nest.k, nest.axes[self.lanes.dim]
        self.tap_weight = nest.tap_weight(self.lanes.dim)

    @classmethod
    def cases(cls, nest: NestValues, plan: PlanT, first: Value, *, careful: bool) -> Iterator[bool]:
        """Emits a branch for each value that `inside` can take at run time."""
        yield True

    def _bounds(self, first: Value, counted: str) -> tuple[Value, Value]:
        """`AxisValues.bounds`, relative to the start of output `first` and held to a step's reach."""
        k, axis = self.k, self.axis
        reach = axis.window * axis.dilation + axis.stride * self.lanes.cells
        low, high = (k.clamp(bound - axis.start(first), 0, reach) for bound in axis.bounds(counted))
        return low, k.maximum(high, low)

    def _taps(self, first: Value, counted: str, starts: Value, length: Value) -> tuple[Value, Value]:
        """`AxisValues.taps` of windows that begin `starts` after that of output `first`."""
        limits = (*self._bounds(first, counted), length, self.axis.dilation)
        return taps_between(self.k, starts, *(each.to(starts.type) for each in limits))

    def _count(self, first: Value, counted: str, ty: ScalarType = I32) -> Value:
        """The taps of each of a step's outputs from `first`, along this axis."""
        if self.inside or counted == "window" or not self.axis.signature.clipped:
            return self.axis.window
        starts = self.lanes.numbers(self.k, ty) * self.axis.stride.to(ty)
        low, high = self._taps(first, counted, starts, self.axis.window)
        return high - low


def between(numbers: Value, low: Value, high: Value) -> Value:
    """Whether each is in [low, high). Shifted by half the range, one signed comparison tests both bounds."""
    ty, half = numbers.type, 1 << (numbers.type.bits - 1)
    return numbers - low.to(ty) + half < (high - low).to(ty) + half


class DirectKernel(ABC):
    """Takes its tasks a group at a time, through a fast path that holds no rare case.

    That path reads past the ends of rows, and may use `FastMax`. The groups at the ends of an operand, and
    any that need the exact rules, go through a second, careful copy of the loops: small, and slower. Where
    that would be far slower, the exact rules have a fast path too, which takes all that is left of the range.
    """

    def __init__(self, k: VectorEmitter, plan: Direct) -> None:
        self.k, self.lanes = k, plan.lanes
        self.nest = NestValues(k, plan.nest, plan.signature)
        self._speculates = isinstance(plan, Forward) and plan.fast_max
        self._has_exact_path = isinstance(plan, Forward) and plan.has_exact_path
        self._is_narrow = plan.signature.source.is_narrow_float  # its exact rules would take every register

    @abstractmethod
    def run(self, begin: Value, end: Value, *, careful: bool) -> None:
        """Do a range of tasks."""

    def speculate(self, begin: Value, end: Value) -> Value:
        """`run` with `FastMax`. Returns whether the tasks need the exact rules."""
        raise NotImplementedError

    def emit(self) -> None:
        if self.lanes.unchecked or self.lanes.staged or self._speculates:
            self._in_groups()
        else:
            self.run(self.k.begin, self.k.end, careful=False)
        if self.lanes.streamed or self.lanes.staged:
            self.k.fence()

    def _in_groups(self) -> None:
        k = self.k
        safe_begin, safe_end = k.parameter("safe_begin"), k.parameter("safe_end")
        position, is_exact = k.variable(k.begin), k.variable(k.constant(not self._speculates, TRUTH))
        staged = StagedResult(self.nest, self.lanes.staged) if self.lanes.staged else None
        with k.forever():
            begin = position.get()
            is_safe = (begin >= safe_begin) & (begin < safe_end)
            limit = k.select(begin < safe_begin, safe_begin, k.select(is_safe, safe_end, k.end))
            # A range begins with a single task, so that little is lost on data that are full of NaN.
            group = k.select(begin.eq(k.begin), 1, k.parameter("group"))
            end = k.minimum(k.minimum(begin + group, limit), k.end)
            if staged:
                staged.open(begin)
            needs_care = k.variable(~is_safe)
            if self._speculates:
                with k.when(is_safe & ~is_exact.get()):
                    (is_exact if self._has_exact_path else needs_care).set(self.speculate(begin, end))
            if self._has_exact_path or not self._speculates:
                with k.when(is_safe & is_exact.get(), rarely=self._speculates and self._is_narrow):
                    self.run(begin, end, careful=False)
            if self.lanes.unchecked or not self._has_exact_path:
                with k.when(needs_care.get(), rarely=True):
                    self.run(begin, end, careful=True)
            if staged:
                staged.flush(end)
            position.set(end)
            k.break_if(end >= k.end)

    def rows(self, *, careful: bool) -> dict[str, Row]:
        return {name: Row(self.nest, name, self.lanes, careful=careful) for name in self.nest.dtypes}

    def band(self, number: Value, length: Value) -> tuple[Value, Value]:
        low = number * self.k.parameter("band")
        return low, self.k.minimum(low + self.k.parameter("band"), length)

    @contextlib.contextmanager
    def steps(
        self, rows: Mapping[str, Row], task: Value, segment: Value | None, length: Value
    ) -> Iterator[VectorStep]:
        """Cover a task's cells in whole steps. The last is moved back to end with them, and needs no mask."""
        k, cells = self.k, self.lanes.cells
        for readahead in filter(None, (row.readahead for row in rows.values())):
            readahead.keep_pace(task)
        low, high = k.index(0), length
        if self.lanes.is_one_step:
            yield VectorStep(low, low, low)
            return
        if segment is not None:
            # A row's last segment takes the remainder too, so each holds a whole step.
            low = segment * k.parameter("segment")
            high = k.select(segment.eq(k.parameter("segments") - 1), length, low + k.parameter("segment"))
        with k.loop(low, high, cells, entered=True) as at:
            first = at if cells == 1 else k.minimum(at, high - cells)
            yield VectorStep(first, at - first, (at - low) >> (cells.bit_length() - 1))


@contextlib.contextmanager
def walk(
    begin: Value,
    end: Value,
    lengths: Sequence[Value],
    root: RowT,
    descend: Callable[[RowT, int, Value], RowT],
) -> Iterator[tuple[RowT, Value]]:
    """Visit tasks, which are the points of a grid in row-major order; yields a place and a task.

    `descend(place, level, coordinate)` is emitted for the outer levels once per run of the last.
    """
    if not lengths:
        yield root, begin
        return
    k = begin.k
    assert isinstance(k, VectorEmitter)
    rest, coordinates = begin.to(U64), []
    for length in reversed(lengths[1:]):
        coordinates.append(k.variable(k.index(rest % length.to(U64))))
        rest //= length.to(U64)
    *outer, last = k.variable(k.index(rest)), *reversed(coordinates)
    task = k.variable(begin)
    with k.forever():
        place = root
        for level, coordinate in enumerate(outer):
            place = descend(place, level, coordinate.get())
        first = last.get()
        origin = task.get() - first
        stop = k.minimum(lengths[-1], end - origin)
        with k.loop(first, stop, entered=True) as position:
            yield descend(place, len(outer), position), origin + position
        task.set(origin + stop)
        k.break_if(task.get() >= end)
        last.set(k.index(0))
        carry = k.index(1)
        for coordinate, length in reversed(list(zip(outer, lengths, strict=False))):
            advanced = coordinate.get() + carry
            wraps = advanced.eq(length)
            coordinate.set(k.select(wraps, 0, advanced))
            carry = k.index(wraps)
