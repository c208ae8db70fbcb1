"""What a window kernel must know of a Pool when it is generated, and the numbers it takes at run time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from poolkit.formulas.emitter import F32, F64, I32, I64, U16, Kind, Value, storage
from poolkit.formulas.reductions import Counted, Extremum, LongTotal, Norm, Reduction, Total
from poolkit.spec.elements import FLOAT64, Element, work_element
from poolkit.spec.post import SIGNATURES
from poolkit.spec.window import Op, Pool

Numbers = Mapping[str, Value]  # one for each entry of `Recipe.numbers`

# Windows are classed by these sizes, at each of which some position or sum needs wider lanes.
_TAP_CLASSES = (63, 127, 256, 2**14 - 1, 2**19 - 1, 2**31 - 1, 2**62)
_PLAIN_POWERS = range(2, 7)
# Up to this many float32 terms may be added one after another; more are added in float64.
LONGEST_FLOAT32_SUM = 256


@dataclass(frozen=True)
class Recipe:
    """The arithmetic of a Pool, free of sizes and constants so that many calls share one kernel."""

    op: Op
    source: Element
    result: Element
    most_taps: int
    divisor: str | None  # for an average: "valid", "padded", "window", "integer" or "number"
    exponent: float | None  # for a norm: 1, 2 or infinity, or else None and a run-time number
    power: int | None  # a norm's small whole exponent, if float64 holds that power of every element
    where: Element | None
    skipna: bool
    beyond: str | None  # Pool.missing, if there is a Pool.beyond
    has_short_windows: bool
    post: tuple[str, ...]
    post_elements: tuple[Element, ...]
    indices: Element | None
    codes: Element | None
    counts: Element | None
    slopes: Element | None
    has_steep_shares: bool  # a norm's derivatives need float64, whatever the types

    @classmethod
    def of(cls, pool: Pool) -> Recipe:
        if isinstance(given := pool.divisor, str):
            divisor: str = given
        else:
            divisor = "integer" if 0 < given < 2**40 and given == int(given) else "number"
        return cls(
            op=pool.op,
            source=pool.source,
            result=pool.result,
            most_taps=next(size for size in _TAP_CLASSES if pool.geometry.taps <= size),
            divisor=divisor if pool.op == "avg" else None,
            exponent=float(pool.p) if pool.op == "lp" and pool.p in (1, 2, math.inf) else None,
            power=int(pool.p)
            if pool.op == "lp" and pool.p in _PLAIN_POWERS and pool.source != FLOAT64
            else None,
            where=pool.where.element if pool.where else None,
            skipna=pool.skipna and pool.source.is_float,
            beyond=None if pool.beyond is None else pool.missing,
            has_short_windows=pool.has_short_windows,
            post=tuple(step.name for step in pool.post),
            post_elements=tuple(spec.element for spec in pool.post_arrays),
            indices=pool.indices,
            codes=pool.codes,
            counts=pool.counts,
            slopes=pool.slopes,
            # A share is a ratio to the power p - 1. A high one magnifies rounding, a low one underflow.
            has_steep_shares=pool.slopes is not None and (1 != pool.p < 1.5 or 8 < pool.p < math.inf),
        )

    def numbers(self, pool: Pool) -> dict[str, float]:
        """The run-time numbers. `number_kinds` has the same keys, and needs no Pool."""
        constants = {
            f"post{step_number}.{number}": constant
            for step_number, step in enumerate(pool.post)
            for number, constant in enumerate(step.constants)
        }
        min_count = min(pool.min_count, pool.geometry.taps + 1)
        known = {"fill": pool.fill_value, "fewest": min_count - 1, "p": pool.p, "beyond": pool.beyond}
        known |= {"divisor": pool.divisor, **constants}  # type: ignore[dict-item]
        return {name: known[name] for name in self.number_kinds}  # type: ignore[misc]

    @property
    def number_kinds(self) -> dict[str, Kind]:
        kinds = {}
        if self.has_short_windows:
            kinds["fill"] = F64 if self.result.is_float else storage(self.result)
            kinds["fewest"] = self.count_kind  # the largest count that is too few
        if self.divisor in ("integer", "number"):
            kinds["divisor"] = I64 if self.divisor == "integer" else F64
        if self.op == "lp" and self.exponent is None:
            kinds["p"] = F64
        if self.beyond:
            kinds["beyond"] = self.comparable_kind
        for step_number, name in enumerate(self.post):
            kinds |= {f"post{step_number}.{n}": self.work for n in range(len(SIGNATURES[name][0]))}
        return kinds

    @property
    def selects(self) -> bool:
        return self.op in ("max", "min")

    @property
    def is_masked(self) -> bool:
        """Whether the data decide which taps are present, so that the reduction must count them."""
        return self.where is not None or self.skipna or self.beyond in ("none", "zero")

    @property
    def has_costly_taps(self) -> bool:
        """Whether each tap takes a general power, which is too much code to repeat."""
        return self.op == "lp" and self.exponent is None and self.power is None

    @property
    def reports_winner(self) -> bool:
        return self.indices is not None or self.codes is not None

    @property
    def needs_count(self) -> bool:
        return self.has_short_windows or self.divisor == "valid" or self.counts is not None

    @property
    def work(self) -> Kind:
        """The kind that post-ops run in."""
        if self.op == "sum" and not self.source.is_float:
            return F64
        return storage(work_element(self.source, self.result))

    @property
    def comparable_kind(self) -> Kind:
        return F32 if self.source.is_narrow_float else storage(self.source)

    @property
    def count_kind(self) -> Kind:
        return I32 if self.most_taps < 2**31 else I64

    @property
    def position_kind(self) -> Kind:
        """For tap numbers: as wide as the elements that they travel with, or wider if they must be."""
        needed = next(bits for bits in (8, 16, 32, 64) if self.most_taps < 1 << (bits - 1))
        return Kind("i", max(needed, self.source.bits))

    @property
    def largest_sum(self) -> float:
        """Of an integer source."""
        return self.most_taps * max(self.source.highest, -self.source.lowest)

    def float_sum_kind(self, chain: int | None = None) -> Kind:
        """`chain` is the most additions that a term goes through; by default, one for each tap."""
        is_long = (self.most_taps if chain is None else chain) > LONGEST_FLOAT32_SUM
        return F64 if is_long or FLOAT64 in (self.source, self.result) else F32

    def reduction(
        self, numbers: Numbers, *, any_order: bool = False, gaps: bool = True, chain: int | None = None
    ) -> Reduction:
        """Ask for `any_order` to use `merge_any_order`. For `gaps` see Extremum; for `chain`, above.

        The state of a masked recipe that `needs_count` starts with the count.
        """
        inner: Reduction
        if self.selects:
            has_position = self.reports_winner or (any_order and self.source.is_float)
            position = self.position_kind if has_position else None
            inner = Extremum(self.source, self.op == "max", position, gaps or self.is_masked)
        elif self.op == "lp":
            inner = self._norm(numbers, chain)
        elif self.source.is_float:
            inner = Total(self.source, self.float_sum_kind(chain))
        elif self.largest_sum >= 2**63 or self.divides_exactly:
            inner = LongTotal(self.source)
        elif self.source.family != "signed" and self.largest_sum < 2**16:
            inner = Total(self.source, U16)
        else:
            inner = Total(
                self.source, Kind("i", next(b for b in (16, 32, 64) if self.largest_sum < 1 << (b - 1)))
            )
        return Counted(inner, self.count_kind) if self.is_masked and self.needs_count else inner

    @property
    def divides_exactly(self) -> bool:
        """Whether an integer average needs integer division, since float64 could round it wrongly."""
        if self.source.is_float or self.post or self.divisor in (None, "number"):
            return False
        return self.largest_sum >= 2**51

    def _norm(self, numbers: Numbers, chain: int | None) -> Reduction:
        if self.exponent == 1:
            return Total(self.source, self.float_sum_kind(chain) if self.source.is_float else F64, power=1)
        if self.power:
            return Total(self.source, F64, power=self.power)
        return Norm(self.source, self.exponent or numbers["p"])
