"""What the forward loops compute at a tap and at an output: a pooling, or the tangent of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from poolkit.backends.cpu.nest import NestValues
from poolkit.backends.cpu.window.hasty import Hasty, HastyNarrow, HastyWide
from poolkit.backends.cpu.window.plans import Forward
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import F32, F64, I32, Kind, Value
from poolkit.formulas.recipe import LONGEST_FLOAT32_SUM
from poolkit.formulas.reductions import Counted, Extremum, Reduction, State, Total
from poolkit.formulas.windows import (
    Reader,
    finish_window,
    is_unmasked,
    is_winner,
    lift_tap,
    norm_share,
    output_divisor,
)
from poolkit.spec.elements import FLOAT32, FLOAT64

Counter = Callable[[str], Value]


class Pooling:
    """Taps are folded with `folding`. `settle` turns its state into one of `reduction`, which is exact."""

    lifts_elements_alone = True  # a tap's state does not depend on the output that it is for

    def __init__(self, nest: NestValues, plan: Forward) -> None:
        self.k, self.nest, self.plan, self.recipe = nest.k, nest, plan, plan.recipe
        self.reduction = self.folding = self._reduction()
        inner = self.reduction.inner if isinstance(self.reduction, Counted) else self.reduction
        self.position: Kind | None = inner.position if isinstance(inner, Extremum) else None
        # Whether a position has to be raised to that of the first element; see `Extremum.gaps`.
        self.skips_gaps = isinstance(inner, Extremum) and inner.position is not None and not inner.gaps

    def _reduction(self) -> Reduction:
        # Only a fold that sees a whole window in order can name its first element beforehand.
        any_order = not self.plan.in_order
        gaps = any_order or self.plan.sweeps
        return self.recipe.reduction(self.nest.numbers, any_order=any_order, gaps=gaps, chain=self.plan.chain)

    def merge(self, earlier: State, later: State) -> State:
        merge = self.folding.merge if self.plan.in_order else self.folding.merge_any_order
        return merge(self.k, earlier, later)

    def lift(self, read: Reader, position: Value | None) -> State:
        return lift_tap(self.k, self.recipe, self.nest.numbers, self.folding, read, position)

    def watch(self, states: Sequence[State]) -> None:
        """Takes the states of single taps, which between them hold every element that is folded."""

    def settle(self, state: State) -> State:
        return state

    def in_doubt(self) -> Value | None:
        return None

    def finish(
        self, state: State, read: Reader, taps: Counter, locate: Callable[[Value], Value]
    ) -> dict[str, Value]:
        recipe, numbers = self.recipe, self.nest.numbers
        return finish_window(
            self.k, recipe, numbers, self.reduction, state, read=read, taps=taps, locate=locate
        )


class HastyPooling(Pooling):
    folding: Hasty

    def __init__(self, nest: NestValues, plan: Forward) -> None:
        super().__init__(nest, plan)
        k, recipe, lanes = self.k, self.recipe, plan.lanes
        self.position = self.position if recipe.reports_winner else None
        self.skips_gaps = False
        kind = k, recipe.source, recipe.op == "max", lanes.count * plan.tap_cells
        if recipe.source.is_narrow_float:
            self.folding = HastyNarrow(*kind)
        else:
            self.folding = HastyWide(
                *kind, position=self.position, in_order=plan.in_order, gaps=self._has_gaps
            )

    @property
    def _has_gaps(self) -> bool:
        """Whether a fold can meet an absent tap, or begin from the state of no elements."""
        plan = self.plan
        is_looped = plan.method != "unrolled" or len(plan.unrolled_axes) < sum(
            number < plan.lanes.dim for number in self.nest.pooled
        )
        return is_looped or any(axis.clipped for axis in plan.nest.axes)

    def watch(self, states: Sequence[State]) -> None:
        self.folding.watch([state[0] for state in states])

    def settle(self, state: State) -> State:
        k, lanes, is_result = self.k, self.plan.lanes, None
        if lanes.fit == "short":
            is_result = lanes.spread(k, range(lanes.cells), I32) < self.nest.axes[lanes.dim].outputs.to(I32)
        best, *position = self.folding.settle(state, is_result)
        # An exact fold in any order has a position that nothing reads afterwards.
        return self.reduction.lift(
            k, best, position[0] if position else k.constant(0, self.recipe.position_kind)
        )

    def in_doubt(self) -> Value | None:
        return self.folding.in_doubt()


class Tangent(Pooling):
    lifts_elements_alone = False

    def __init__(self, nest: NestValues, plan: Forward) -> None:
        is_long = plan.chain > LONGEST_FLOAT32_SUM and not plan.recipe.selects
        is_wide = plan.recipe.has_steep_shares or FLOAT64 in nest.elements.values()
        self.kind = F64 if is_long or is_wide else F32
        super().__init__(nest, plan)
        self.position = self.recipe.position_kind if self.recipe.selects else None

    def _reduction(self) -> Reduction:
        return Total(FLOAT64 if self.kind == F64 else FLOAT32, self.kind)

    def _float(self, name: str, read: Reader) -> Value:
        return widen(self.k, read(name), self.nest.elements[name], self.kind)

    def lift(self, read: Reader, position: Value | None) -> State:
        k, recipe = self.k, self.recipe
        term = self._float("dx", read)
        tied = is_winner(read("codes"), position) if position is not None else is_unmasked(k, recipe, read)
        if recipe.op == "lp":
            term *= norm_share(k, recipe, self.nest.numbers, self._float("x", read), read)
        return (term if tied is None else k.select(tied, term, 0),)

    def finish(
        self, state: State, read: Reader, taps: Counter, locate: Callable[[Value], Value]
    ) -> dict[str, Value]:
        total = state[0]
        if not self.recipe.selects:
            divisor, tied = output_divisor(self.k, self.recipe, self.nest.numbers, self.kind, read, taps)
            total = total if divisor is None else total / divisor
            total = total if tied is None else self.k.select(tied, total, 0)
        return {"dy": narrow(self.k, total, self.nest.elements["dy"])}
