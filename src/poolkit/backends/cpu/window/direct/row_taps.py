"""What the ways of folding a window's taps along the innermost axis have in common."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from poolkit.backends.cpu.window.direct.plans import Forward
from poolkit.backends.cpu.window.direct.rows import Loader
from poolkit.backends.cpu.window.direct.tap_fold import OutputRow, TapFold, TapRow
from poolkit.backends.cpu.window.direct.walk import StepCode
from poolkit.formulas.emitter import ScalarType, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.windows import Reader
from poolkit.spec.window import WindowProblem


@dataclass(eq=False)
class RowTaps(StepCode[Forward]):
    """The windows of one step of outputs, in the row at `place`."""

    place: OutputRow

    def __post_init__(self) -> None:
        super().__post_init__()
        self.origin = self.axis.start(self.first)

    @abstractmethod
    def reduce(self, fold: TapFold) -> State:
        """The state of each output's whole window."""

    @abstractmethod
    def count(self, counted: str) -> Value:
        """Each output's taps along this axis; see `AxisValues.taps`."""

    def starts(self, ty: ScalarType) -> Value:
        """The position of each output's first tap."""
        return self.origin.to(ty) + self.lanes.numbers(self.k, ty) * self.axis.stride.to(ty)

    def read_output(self, name: str) -> Value:
        return self.rows[name].load(self.place.pointers[name], self.first, self.lanes.cells)

    def _spans(self, row: TapRow, first: Value, cells: int, inside: bool) -> Callable[[str], Loader]:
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
            outputs = self.read_output(name)
            return outputs if cell is None else self.lanes.pick(self.k, outputs, [cell])

        ty = fold.arithmetic.position
        return fold.arithmetic.lift(read, position(ty) if ty else None)
