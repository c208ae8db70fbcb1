"""What a window kernel must know of a Pool when it is generated, and the runtime arguments that it takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from poolkit.formulas.emitter import F32, F64, I32, I64, U16, ScalarType, Value, storage
from poolkit.formulas.reductions import Counted, Extremum, LongTotal, Norm, Reduction, Total
from poolkit.spec.dtypes import FLOAT64, DType, work_dtype
from poolkit.spec.post import SIGNATURES
from poolkit.spec.window import Op, Pool

Arguments = Mapping[str, Value]  # one for each entry of `WindowSignature.arguments`

# Windows are classed by these sizes, at each of which some position or sum needs wider lanes.
_TAP_CLASSES = (63, 127, 256, 2**14 - 1, 2**19 - 1, 2**31 - 1, 2**62)
_PLAIN_POWERS = range(2, 7)
# Up to this many float32 terms may be added one after another; more are added in float64.
LONGEST_FLOAT32_SUM = 256


@dataclass(frozen=True)
class WindowSignature:
    """The arithmetic of a Pool, free of sizes and constants so that many calls share one kernel."""

    op: Op
    source: DType
    result: DType
    most_taps: int
    divisor: str | None  # for an average: "valid", "padded", "window", "integer" or "number"
    exponent: float | None  # for a norm: 1, 2 or infinity, or else None and a runtime argument
    power: int | None  # a norm's small whole exponent, if float64 holds that power of every element
    where: DType | None
    skipna: bool
    no_winner: str | None  # Pool.no_winner, if there is a Pool.threshold
    has_short_windows: bool
    post: tuple[str, ...]
    post_dtypes: tuple[DType, ...]
    indices: DType | None
    argmax: DType | None
    counts: DType | None
    slopes: DType | None
    has_steep_shares: bool  # a norm's derivatives need float64, whatever the types

    @classmethod
    def of(cls, pool: Pool) -> WindowSignature:
        is_whole = isinstance(pool.constants.get("divisor"), int)
        divisor = pool.divisor if isinstance(pool.divisor, str) else "integer" if is_whole else "number"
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
            where=pool.where.dtype if pool.where else None,
            skipna=pool.skipna and pool.source.is_float,
            no_winner=None if pool.threshold is None else pool.no_winner,
            has_short_windows=pool.has_short_windows,
            post=tuple(step.name for step in pool.post),
            post_dtypes=tuple(spec.dtype for spec in pool.post_arrays),
            indices=pool.indices,
            argmax=pool.argmax,
            counts=pool.counts,
            slopes=pool.slopes,
            # A share is a ratio to the power p - 1. A high one magnifies rounding, a low one underflow.
            has_steep_shares=pool.slopes is not None and (1 != pool.p < 1.5 or 8 < pool.p < math.inf),
        )

    def arguments(self, pool: Pool) -> dict[str, float]:
        """The runtime arguments. `argument_types` has the same keys, and needs no Pool."""
        fewest = min(pool.min_count, pool.geometry.taps + 1) - 1
        known = pool.constants | {"fewest": fewest, "threshold": pool.threshold or 0}
        return {name: known[name] for name in self.argument_types}

    @property
    def argument_types(self) -> dict[str, ScalarType]:
        types = {}
        if self.has_short_windows:
            types["fill"] = F64 if self.result.is_float else storage(self.result)
            types["fewest"] = self.count_type  # the largest count that is too few
        if self.divisor in ("integer", "number"):
            types["divisor"] = I64 if self.divisor == "integer" else F64
        if self.op == "lp" and self.exponent is None:
            types["p"] = F64
        if self.no_winner:
            types["threshold"] = self.comparable_type
        for step_number, name in enumerate(self.post):
            types |= {f"post{step_number}.{n}": self.work for n in range(len(SIGNATURES[name][0]))}
        return types

    @property
    def selects(self) -> bool:
        return self.op in ("max", "min")

    @property
    def is_masked(self) -> bool:
        """Whether the data decide which taps are present, so that the reduction must count them."""
        return self.where is not None or self.skipna or self.no_winner in ("none", "zero")

    @property
    def has_costly_taps(self) -> bool:
        """Whether each tap takes a general power, which is too much code to repeat."""
        return self.op == "lp" and self.exponent is None and self.power is None

    @property
    def reports_winner(self) -> bool:
        return self.indices is not None or self.argmax is not None

    @property
    def needs_count(self) -> bool:
        return self.has_short_windows or self.divisor == "valid" or self.counts is not None

    @property
    def work(self) -> ScalarType:
        """The type that post-ops run in."""
        if self.op == "sum" and not self.source.is_float:
            return F64
        return storage(work_dtype(self.source, self.result))

    @property
    def comparable_type(self) -> ScalarType:
        return F32 if self.source.is_narrow_float else storage(self.source)

    @property
    def count_type(self) -> ScalarType:
        return I32 if self.most_taps < 2**31 else I64

    @property
    def position_type(self) -> ScalarType:
        """For tap numbers: as wide as the elements that they travel with, or wider if they must be."""
        needed = next(bits for bits in (8, 16, 32, 64) if self.most_taps < 1 << (bits - 1))
        return ScalarType("i", max(needed, self.source.bits))

    @property
    def largest_sum(self) -> float:
        """Of an integer source."""
        return self.most_taps * max(self.source.highest, -self.source.lowest)

    def float_sum_type(self, chain: int | None = None) -> ScalarType:
        """`chain` is the most additions that a term goes through; by default, one for each tap."""
        is_long = (self.most_taps if chain is None else chain) > LONGEST_FLOAT32_SUM
        return F64 if is_long or FLOAT64 in (self.source, self.result) else F32

    def reduction(
        self, arguments: Arguments, *, any_order: bool = False, gaps: bool = True, chain: int | None = None
    ) -> Reduction:
        """Ask for `any_order` to use `merge_any_order`. For `gaps` see Extremum; for `chain`, above.

        The state of a masked signature that `needs_count` starts with the count.
        """
        inner: Reduction
        if self.selects:
            has_position = self.reports_winner or (any_order and self.source.is_float)
            position = self.position_type if has_position else None
            inner = Extremum(self.source, self.op == "max", position, gaps or self.is_masked)
        elif self.op == "lp":
            inner = self._norm(arguments, chain)
        elif self.source.is_float:
            inner = Total(self.source, self.float_sum_type(chain))
        elif self.largest_sum >= 2**63 or self.divides_exactly:
            inner = LongTotal(self.source)
        elif self.source.family != "signed" and self.largest_sum < 2**16:
            inner = Total(self.source, U16)
        else:
            inner = Total(
                self.source, ScalarType("i", next(b for b in (16, 32, 64) if self.largest_sum < 1 << (b - 1)))
            )
        return Counted(inner, self.count_type) if self.is_masked and self.needs_count else inner

    @property
    def divides_exactly(self) -> bool:
        """Whether an integer average needs integer division, since float64 could round it wrongly."""
        if self.source.is_float or self.post or self.divisor in (None, "number"):
            return False
        return self.largest_sum >= 2**51

    def _norm(self, arguments: Arguments, chain: int | None) -> Reduction:
        if self.exponent == 1:
            return Total(self.source, self.float_sum_type(chain) if self.source.is_float else F64, power=1)
        if self.power:
            return Total(self.source, F64, power=self.power)
        return Norm(self.source, self.exponent or arguments["p"])
