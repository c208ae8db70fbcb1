"""What the ways of folding a window's taps along the innermost axis have in common."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping

from poolkit.backends.cpu.codegen.rows import Row, Span
from poolkit.backends.cpu.window.direct.plans import Forward
from poolkit.backends.cpu.window.direct.tap_fold import OutputRow, TapFold, TapRow
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.emitter import ScalarType, Value
from poolkit.formulas.reductions import State
from poolkit.formulas.windows import Reader
from poolkit.spec.window import WindowProblem


class RowTaps(ABC):
    """The windows of one step of outputs, which begins at `first`. If `inside`, none reaches off the row."""

    def __init__(
        self,
        nest: NestValues,
        plan: Forward,
        rows: Mapping[str, Row],
        place: OutputRow,
        first: Value,
        inside: bool,
    ) -> None:
        self.k, self.nest, self.plan, self.lanes = nest.k, nest, plan, plan.lanes
        self.rows, self.place, self.first, self.inside = rows, place, first, inside
        self.axis = nest.axes[plan.lanes.dim]
        self.origin = self.axis.start(first)
        is_pooled = plan.lanes.dim in nest.pooled
        self.tap_weight = nest.tap_weight(plan.lanes.dim) if is_pooled else self.k.index(1)

    @classmethod
    def cases(cls, nest: NestValues, plan: Forward, first: Value, *, careful: bool) -> Iterator[bool]:
        """Emits a branch for each value that `inside` can take at run time."""
        yield True

    @abstractmethod
    def reduce(self, fold: TapFold) -> State:
        """The state of each output's whole window."""

    @abstractmethod
    def count(self, counted: str) -> Value:
        """Each output's taps along this axis; see `AxisValues.taps`."""

    def starts(self, ty: ScalarType) -> Value:
        """The position of each output's first tap."""
        return self.origin.to(ty) + self.lanes.spread(self.k, range(self.lanes.cells), ty) * (
            self.axis.stride.to(ty)
        )

    def read_output(self, name: str) -> Value:
        return self.rows[name].load(self.place.pointers[name], self.first, self.lanes.cells)

    def _spans(self, row: TapRow, first: Value, cells: int, inside: bool) -> Callable[[str], Span]:
        return functools.cache(
            lambda name: self.rows[name].span(row.pointers[name], first, cells, inside=inside)
        )

    def _prefetch(self, row: TapRow, first: Value, cells: int) -> None:
        for name, operand in self.rows.items():
            if row.is_new and not WindowProblem.is_pooled(name):
                operand.prefetch(row.pointers[name], first, cells)

    def _lift(
        self,
        fold: TapFold,
        read_source: Reader,
        position: Callable[[ScalarType], Value],
        cell: int | None = None,
    ) -> State:
        """A tap of every output of the step, or several taps of one `cell`."""

        def read(name: str) -> Value:
            if not WindowProblem.is_pooled(name):
                return read_source(name)
            return (
                self.read_output(name)
                if cell is None
                else self.lanes.pick(self.k, self.read_output(name), [cell])
            )

        ty = fold.arithmetic.position
        return fold.arithmetic.lift(read, position(ty) if ty else None)
