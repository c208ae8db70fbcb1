"""What a window kernel must know of a Pool when it is generated, and the runtime arguments that it takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from poolkit.formulas.catalog import Folding, WindowReduction
from poolkit.formulas.convert import exact_type
from poolkit.formulas.emitter import F32, F64, I32, I64, ScalarType, Value, storage
from poolkit.formulas.monoids import Counted, Monoid
from poolkit.spec.dtypes import FLOAT64, DType, work_dtype
from poolkit.spec.post import SIGNATURES
from poolkit.spec.window import Pool

Arguments = Mapping[str, Value]  # one for each entry of `WindowSignature.arguments`

# Windows are classed by these sizes, at each of which some position or sum needs wider lanes.
_TAP_CLASSES = (63, 127, 256, 2**14 - 1, 2**19 - 1, 2**31 - 1, 2**62)
# Up to this many float32 terms may be added one after another; more are added in float64.
LONGEST_FLOAT32_SUM = 256


@dataclass(frozen=True)
class WindowSignature:
    """The arithmetic of a Pool, free of sizes and constants so that many calls share one kernel."""

    formula: WindowReduction
    source: DType
    result: DType
    most_taps: int
    divisor: str | None  # for an average: "valid", "padded", "window", "integer" or "number"
    where: DType | None
    skipna: bool
    no_winner: str | None  # Pool.no_winner, if there is a Pool.threshold
    has_short_windows: bool
    post: tuple[str, ...]
    post_dtypes: tuple[DType, ...]
    indices: DType | None
    argmax: DType | None
    counts: DType | None
    record_dtype: DType | None
    has_cval: bool
    has_footprint: bool

    @classmethod
    def of(cls, pool: Pool) -> WindowSignature:
        is_whole = isinstance(pool.constants.get("divisor"), int)
        divisor = pool.divisor if isinstance(pool.divisor, str) else "integer" if is_whole else "number"
        return cls(
            formula=cast(type[WindowReduction], pool.reduction).of(pool),
            source=pool.source,
            result=pool.result,
            most_taps=next(size for size in _TAP_CLASSES if pool.geometry.taps <= size),
            divisor=divisor if pool.reduction.divides else None,
            where=pool.where.dtype if pool.where else None,
            skipna=pool.skipna and pool.source.is_float,
            no_winner=None if pool.threshold is None else pool.no_winner,
            has_short_windows=pool.has_short_windows,
            post=tuple(step.name for step in pool.post),
            post_dtypes=tuple(spec.dtype for spec in pool.post_arrays),
            indices=pool.indices,
            argmax=pool.argmax,
            counts=pool.counts,
            record_dtype=pool.record_dtype,
            has_cval=pool.geometry.has_constant_edge,
            has_footprint=pool.geometry.footprint is not None,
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
        if self.has_cval:
            types["cval"] = F64 if self.source.is_float else storage(self.source)
        types |= self.formula.argument_types
        if self.no_winner:
            types["threshold"] = exact_type(self.source)
        for step_number, name in enumerate(self.post):
            types |= {f"post{step_number}.{n}": self.work for n in range(len(SIGNATURES[name][0]))}
        return types

    @property
    def selects(self) -> bool:
        return self.formula.selects

    @property
    def has_winners(self) -> bool:
        return self.selects or self.formula.interpolates

    @property
    def is_masked(self) -> bool:
        """Whether the data decide which taps are present, so that the reduction must count them."""
        return self.where is not None or self.skipna or self.no_winner in ("none", "zero")

    @property
    def reports_winner(self) -> bool:
        return self.indices is not None or self.argmax is not None

    @property
    def reads_out(self) -> bool:
        return "accumulate" in self.post

    @property
    def needs_count(self) -> bool:
        is_read = self.formula.needs_count or self.divisor == "valid"
        return is_read or self.has_short_windows or self.counts is not None

    @property
    def work(self) -> ScalarType:
        """The type that post-ops run in."""
        if self.formula.is_linear and not self.formula.divides and not self.source.is_float:
            return F64
        return storage(work_dtype(self.source, self.result))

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

    @property
    def is_short_mean(self) -> bool:
        """Whether it averages bytes to integers, over a count of taps, which needs only 16-bit lanes."""
        is_counted = self.divisor in ("valid", "padded", "window") and self.formula.is_linear
        is_bytes = self.source.family != "signed" and not self.source.is_float and self.largest_sum < 2**15
        return is_counted and is_bytes and not (self.result.is_float or self.post or self.is_masked)

    def float_sum_type(self, chain: int | None = None) -> ScalarType:
        """`chain` is the most additions that a term goes through; by default, one for each tap."""
        is_long = (self.most_taps if chain is None else chain) > LONGEST_FLOAT32_SUM
        return F64 if is_long or FLOAT64 in (self.source, self.result) else F32

    def reduction(
        self, arguments: Arguments, *, any_order: bool = False, gaps: bool = True, chain: int | None = None
    ) -> Monoid:
        """See `Folding`. The state of a masked signature that `needs_count` starts with the count."""
        inner = self.formula.monoid(self, arguments, Folding(any_order, gaps, chain))
        return Counted(inner, self.count_type) if self.is_masked and self.needs_count else inner
