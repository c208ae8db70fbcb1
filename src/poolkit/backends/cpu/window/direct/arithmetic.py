"""What the forward loops compute at a tap and at an output: a pooling, or the tangent of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from poolkit.backends.cpu.window.direct.plans import Forward
from poolkit.backends.cpu.window.fast_max import FastMax, NarrowFastMax, Watcher, WideWatcher
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import F32, F64, I32, ScalarType, Value
from poolkit.formulas.monoids import Counted, Extremum, Monoid, State, Total
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM
from poolkit.formulas.windows import (
    Reader,
    apply_divisor,
    finish_window,
    lift_tap,
    tangent_term,
    with_padding,
)
from poolkit.spec.dtypes import FLOAT32, FLOAT64

Counter = Callable[[str], Value]


class Pooling:
    """Taps are folded with `folding`. `finalize` turns its state into one of `reduction`, which is exact."""

    lifts_elements_alone = True  # a tap's state does not depend on the output that it is for

    def __init__(self, nest: NestValues, plan: Forward) -> None:
        self.k, self.nest, self.plan, self.signature = nest.k, nest, plan, plan.signature
        self.reduction = self.folding = self._reduction()
        inner = self.reduction.inner if isinstance(self.reduction, Counted) else self.reduction
        self.position: ScalarType | None = inner.position if isinstance(inner, Extremum) else None
        # Whether a position has to be raised to that of the first element; see `Extremum.gaps`.
        self.skips_gaps = isinstance(inner, Extremum) and inner.position is not None and not inner.gaps

    def _reduction(self) -> Monoid:
        # Only a fold that sees a whole window in order can name its first element beforehand.
        any_order = not self.plan.in_order
        gaps = any_order or self.plan.sweeps
        return self.signature.reduction(
            self.nest.arguments, any_order=any_order, gaps=gaps, chain=self.plan.chain
        )

    def merge(self, earlier: State, later: State) -> State:
        merge = self.folding.merge if self.plan.in_order else self.folding.merge_any_order
        return merge(self.k, earlier, later)

    def lift(self, read: Reader, position: Value | None) -> State:
        return lift_tap(self.k, self.signature, self.nest.arguments, self.folding, read, position)

    def watch(self, states: Sequence[State]) -> None:
        """Takes the states of single taps, which between them hold every element that is folded."""

    def finalize(self, state: State) -> State:
        return state

    def finish(
        self, state: State, read: Reader, taps: Counter, locate: Callable[[Value], Value]
    ) -> dict[str, Value]:
        signature, arguments = self.signature, self.nest.arguments
        state = with_padding(self.k, signature, arguments, self.reduction, state, taps)
        return finish_window(
            self.k, signature, arguments, self.reduction, state, read=read, taps=taps, locate=locate
        )


class FastMaxPooling(Pooling):
    def __init__(self, nest: NestValues, plan: Forward) -> None:
        super().__init__(nest, plan)
        k, signature, lanes = self.k, self.signature, plan.lanes
        self.position = self.position if signature.reports_winner else None
        self.skips_gaps = False
        source, largest = signature.source, bool(signature.formula.largest)
        count = lanes.count * plan.tap_cells
        if source.is_narrow_float:
            self._watcher: Watcher = NarrowFastMax(k, source, largest, count)
        else:
            fast = FastMax(source, largest, self.position, self._has_gaps, plan.in_order)
            self._watcher = WideWatcher(k, fast, count)
        self.folding = self._watcher.reduction

    @property
    def _has_gaps(self) -> bool:
        """Whether a fold can meet an absent tap, or begin from the state of no elements."""
        plan = self.plan
        is_looped = plan.method != "unrolled" or len(plan.unrolled_axes) < sum(
            number < plan.lanes.dim for number in self.nest.pooled
        )
        return is_looped or any(axis.clipped for axis in plan.nest.axes)

    def watch(self, states: Sequence[State]) -> None:
        self._watcher.watch([state[0] for state in states])

    def finalize(self, state: State) -> State:
        k, lanes, is_result = self.k, self.plan.lanes, None
        if lanes.fit == "short":
            is_result = lanes.numbers(k, I32) < self.nest.axes[lanes.dim].outputs.to(I32)
        best, *position = self._watcher.finalize(state, is_result)
        if self.plan.nest.ranks[lanes.dim] is None and not self.plan.rolls:  # a step of many loads
            self._watcher.settle()
        # An exact fold in any order has a position that nothing reads afterwards.
        return self.reduction.lift(
            k, best, position[0] if position else k.constant(0, self.signature.position_type)
        )

    def needs_exact(self) -> Value:
        return self._watcher.needs_exact()


class Tangent(Pooling):
    lifts_elements_alone = False

    def __init__(self, nest: NestValues, plan: Forward) -> None:
        is_long = plan.chain > LONGEST_FLOAT32_SUM and not plan.signature.has_winners
        is_wide = plan.signature.formula.has_steep_shares or FLOAT64 in nest.dtypes.values()
        self.type = F64 if is_long or is_wide else F32
        super().__init__(nest, plan)
        self.position = self.signature.position_type if self.signature.has_winners else None

    def _reduction(self) -> Monoid:
        return Total(FLOAT64 if self.type == F64 else FLOAT32, self.type)

    def lift(self, read: Reader, position: Value | None) -> State:
        k = self.k
        dx = widen(k, read("dx"), self.nest.dtypes["dx"], self.type)
        term, tied = tangent_term(k, self.signature, self.nest.arguments, dx, read, position)
        return (term if tied is None else k.select(tied, term, 0),)

    def finish(
        self, state: State, read: Reader, taps: Counter, locate: Callable[[Value], Value]
    ) -> dict[str, Value]:
        total, tied = apply_divisor(self.signature, self.nest.arguments, state[0], read, taps)
        total = total if tied is None else self.k.select(tied, total, 0)
        return {"dy": narrow(self.k, total, self.nest.dtypes["dy"])}
