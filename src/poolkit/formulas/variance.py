"""Variance and standard deviation, as accurate far from zero as near it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from poolkit.formulas.catalog import Folded, Folding, WindowReduction
from poolkit.formulas.convert import widen
from poolkit.formulas.emitter import F64, I32, I64, U64, Emitter, ScalarType, Value, storage
from poolkit.formulas.monoids import Additive, Monoid, State
from poolkit.spec.dtypes import FLOAT64, DType
from poolkit.spec.reduction import Partial

if TYPE_CHECKING:
    from poolkit.formulas.signature import Arguments, WindowSignature
    from poolkit.formulas.windows import Reader
    from poolkit.spec.window import Pool

# An outlier for a pivot magnifies rounding by up to the count. In longer windows float64 data would show it.
LONGEST_ABOUT_AN_ELEMENT = 2**14


class Deviations(NamedTuple):
    """A window's mean is pivot + offset, in two parts so that no deviation from it is lost to rounding."""

    pivot: Value
    offset: Value
    squares: Value  # the sum of the squared deviations
    scaled: Value  # that times the count, which takes no division


def is_long_integer(dtype: DType) -> bool:
    return not dtype.is_float and dtype.size == 8


def signed_distance(k: Emitter, x: Value, pivot: Value) -> Value:
    """x - pivot as a float. 64-bit integers are subtracted first, since no float holds them."""
    if x.type.is_float:
        return x - pivot
    return k.select(x < pivot, -(pivot - x).view(U64).to(F64), (x - pivot).view(U64).to(F64))


@dataclass(frozen=True)
class ShiftedSums(Monoid):
    """The count, a pivot, and the sums of the distances from it and of their squares (Chan, Golub, LeVeque).

    The pivot is one of the elements, so little can cancel, and merging needs no division. If `recentres` it
    follows the mean instead, which is Chan's merge with the mean's rounding error carried along.
    """

    dtype: DType
    recentres: bool

    @property
    def is_costly(self) -> bool:
        return True

    def shared_parts(self, k: Emitter) -> dict[int, Value]:
        return dict.fromkeys((2, 3), k.constant(-0.0, F64))

    @property
    def _pivot_type(self) -> ScalarType:
        return storage(self.dtype) if is_long_integer(self.dtype) else F64

    def start(self, k: Emitter) -> State:
        zero = k.constant(0, F64)
        return zero, k.constant(0, self._pivot_type), zero, zero

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        zero = k.constant(-0.0, F64)  # adding this one compiles to nothing
        return k.constant(1, F64), widen(k, stored, self.dtype, self._pivot_type), zero, zero

    def _about(self, k: Emitter, state: State, pivot: Value) -> State:
        count, old, total, squares = state
        shift = signed_distance(k, old, pivot)
        moved = k.call("fma", count, shift, total)
        return count, pivot, moved, k.call("fma", shift, total + moved, squares)

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        pivot = k.select(earlier[0].eq(0), later[1], earlier[1])
        if self.recentres:
            rest = k.call("fma", later[0], later[1] - pivot, earlier[2] + later[2])
            pivot += rest / k.maximum(earlier[0] + later[0], 1)
            earlier = self._about(k, earlier, pivot)
        later = self._about(k, later, pivot)
        return earlier[0] + later[0], pivot, earlier[2] + later[2], earlier[3] + later[3]

    def repeated(self, k: Emitter, element: State, count: Value) -> State:
        return (element[0] * count.to(F64), *element[1:])

    def spread(self, k: Emitter, state: State, count: Value) -> Deviations:
        _, pivot, total, squares = state
        if self.dtype.is_float:
            total += pivot - pivot  # NaN for a lone infinity

        def less(whole: Value, part: Value) -> Value:
            rest = k.maximum(k.constant(0, F64), whole - part)
            if self.dtype != FLOAT64:
                return rest
            # The squares of finite elements can overflow, and then cancel to NaN.
            return k.select(~(whole < math.inf) & (abs(total) < math.inf), math.inf, rest)

        offset = total * (1 / count)
        return Deviations(pivot, offset, less(squares, total * offset), less(count * squares, total * total))


@dataclass(frozen=True)
class IntegerSums(Additive):
    """The exact sums of the elements and of their squares."""

    dtype: DType
    type: ScalarType
    wide: ScalarType  # holds the square of any sum exactly
    parts = 2

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        x = widen(k, stored, self.dtype, self.type)
        return x, x * x

    def spread(self, k: Emitter, state: State, count: Value) -> Deviations:
        total, squares = (part.to(self.wide) for part in state)
        pivot = k.call("rint", total.to(F64) / count)
        offset = (total.to(F64) - pivot * count) / count
        scaled = (count.to(self.wide) * squares - total * total).to(F64)
        return Deviations(pivot, offset, scaled / count, scaled)


class Variance(WindowReduction):
    """An element's share is its deviation from the mean, over the window's recorded scale."""

    window_op = "var"
    parameters = ("ddof",)
    needs_count = fills_nan = True
    heavy_parts = 4
    spelled_out = "avg_pool(x * x, ...) - avg_pool(x, ...) ** 2"

    def monoid(self, signature: WindowSignature, arguments: Arguments, folding: Folding) -> Monoid:
        source = signature.source
        if not source.is_float and (bound := signature.largest_sum**2) < 2**63:
            ty = I32 if bound < 2**31 * signature.most_taps else I64
            return IntegerSums(source, ty, F64 if bound < 2**53 else I64)
        is_precise = self.result_dtype(source) == FLOAT64 and not is_long_integer(source)
        return ShiftedSums(source, is_precise and signature.most_taps > LONGEST_ABOUT_AN_ELEMENT)

    def _spread(self, k: Emitter, window: Folded) -> tuple[Deviations, Value]:
        """With the degrees of freedom."""
        assert isinstance(window.monoid, ShiftedSums | IntegerSums) and window.count is not None
        count = k.maximum(window.count, 1).to(F64)
        return window.monoid.spread(k, window.state, count), count - window.arguments["ddof"]

    def value(self, k: Emitter, window: Folded) -> Value:
        spread, freedom = self._spread(k, window)
        return spread.scaled / (freedom * (freedom + window.arguments["ddof"]))

    @classmethod
    def records(cls, source: DType, work: DType) -> dict[str, DType]:
        return {"pivots": source if is_long_integer(source) else work, "offsets": work, "scales": work}

    def _scale(self, k: Emitter, window: Folded, freedom: Value) -> Value:
        return freedom * 0.5

    def record(self, k: Emitter, window: Folded) -> dict[str, Value]:
        assert window.signature.record_dtype
        (pivot, offset, *_), freedom = self._spread(k, window)
        values = {"pivots": pivot, "offsets": offset, "scales": self._scale(k, window, freedom)}
        dtypes = self.records(window.signature.source, window.signature.record_dtype)
        return {name: values[name].to(storage(dtype)) for name, dtype in dtypes.items()}

    def share(
        self, k: Emitter, signature: WindowSignature, arguments: Arguments, ty: ScalarType, read: Reader
    ) -> Value:
        pivot, scale = read("pivots"), read("scales").to(ty)
        distance = signed_distance(k, widen(k, read("x"), signature.source, pivot.type), pivot).to(ty)
        return k.select(scale.eq(0), 0, (distance - read("offsets").to(ty)) / scale)

    @classmethod
    def partial(cls, pool: Pool) -> dict[str, Any]:
        return super().partial(pool) | {"op": Variance.window_op, "ddof": 0}

    @classmethod
    def combine(cls, pool: Pool | None, a: Partial, b: Partial) -> Partial:
        pivots = np.where(a["counts"] > 0, a["pivots"], b["pivots"])
        exact = np.float64 if pivots.dtype.kind == "f" else object
        shift = (b["pivots"].astype(exact) - pivots).astype(np.float64)
        gap = shift + b["offsets"] - a["offsets"]  # between the means
        left, right = (each["counts"] / np.maximum(a["counts"] + b["counts"], 1) for each in (a, b))
        out = left * a["out"] + right * b["out"] + (left * gap) * (right * gap)
        return {"out": out, "pivots": pivots, "offsets": a["offsets"] + right * gap}

    @classmethod
    def conclude(cls, pool: Pool, whole: Partial) -> Partial:
        freedom = whole["counts"] - pool.ddof
        return {**whole, "out": whole["out"] * (whole["counts"] / freedom), "scales": freedom / 2}


class Deviation(Variance):
    window_op = "std"
    spelled_out = f"({Variance.spelled_out}) ** 0.5"

    def value(self, k: Emitter, window: Folded) -> Value:
        return k.call("sqrt", super().value(k, window))

    def _scale(self, k: Emitter, window: Folded, freedom: Value) -> Value:
        return freedom * self.value(k, window)

    @classmethod
    def conclude(cls, pool: Pool, whole: Partial) -> Partial:
        variances = super().conclude(pool, whole)
        out = np.sqrt(variances["out"])
        return {**variances, "out": out, "scales": 2 * variances["scales"] * out}
