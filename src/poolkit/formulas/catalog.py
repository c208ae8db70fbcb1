"""Each reduction as one class: its traits, its monoid, its last step, and an element's share in it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from poolkit.formulas import elementary
from poolkit.formulas.convert import exact_type, narrow, widen
from poolkit.formulas.emitter import F64, I64, U16, Emitter, ScalarType, Value, storage
from poolkit.formulas.integers import long_to_float, long_to_integer, short_mean
from poolkit.formulas.monoids import Extremum, LongTotal, Monoid, Norm, State, Total, whole_power
from poolkit.spec.dtypes import FLOAT64, DType, sum_dtype
from poolkit.spec.reduction import Partial, ReductionTraits

if TYPE_CHECKING:
    from poolkit.formulas.signature import Arguments, WindowSignature
    from poolkit.formulas.windows import Reader
    from poolkit.spec.window import Pool


class Folding(NamedTuple):
    """How a kernel will merge states."""

    any_order: bool  # with `merge_any_order`
    gaps: bool  # see Extremum
    chain: int | None  # see `WindowSignature.float_sum_type`


@dataclass(frozen=True)
class Folded:
    """A window whose elements have all been merged."""

    signature: WindowSignature
    arguments: Arguments
    monoid: Monoid | None
    state: State
    count: Value | None
    divisor: Value | None


@dataclass(frozen=True)
class WindowReduction(ReductionTraits, ABC):
    """An instance is part of a kernel's signature: its fields are whatever else picks the code."""

    @classmethod
    def of(cls, pool: Pool) -> Self:
        return cls()

    @property
    def has_costly_taps(self) -> bool:
        """Whether a tap is too much code to repeat."""
        return False

    @property
    def has_steep_shares(self) -> bool:
        """Whether derivatives need float64, whatever the types."""
        return False

    @property
    def argument_types(self) -> dict[str, ScalarType]:
        return dict.fromkeys(self.parameters, F64)

    @abstractmethod
    def monoid(self, signature: WindowSignature, arguments: Arguments, folding: Folding) -> Monoid:
        """The start, the state of an element, and the merge."""

    @abstractmethod
    def value(self, k: Emitter, window: Folded) -> Value:
        """The last step, in whichever type holds the result without a further rounding."""

    def weighed(self, k: Emitter, state: State, read: Reader) -> State:
        """The state of an element, given what else its tap can `read`."""
        return state

    def is_empty(self, window: Folded) -> Value | None:
        """Whether a window gives `fill` although it has enough elements. None for never."""
        return None

    def stored_value(self, k: Emitter, window: Folded) -> Value:
        return narrow(k, self.value(k, window), window.signature.result)

    def record(self, k: Emitter, window: Folded) -> dict[str, Value]:
        """The values of `records`, as they are stored."""
        return {}

    def share(
        self, k: Emitter, signature: WindowSignature, arguments: Arguments, ty: ScalarType, read: Reader
    ) -> Value:
        """Where `shares_vary`: the derivative by the element "x", from the window's records or its "out".

        It must be finite where those are all 0, which is how Dask marks a short window.
        """
        raise NotImplementedError(f"{type(self).__name__} has no derivative")

    def shared(
        self, k: Emitter, signature: WindowSignature, arguments: Arguments, term: Value, read: Reader
    ) -> Value:
        return term * self.share(k, signature, arguments, term.type, read)


class Selection(ReductionTraits):
    selects, shares_vary, heavy_parts = True, False, 0

    @classmethod
    def result_dtype(cls, source: DType) -> DType:
        return source


class Last(Selection):
    table_op = "set"
    overwrites = True


class Max(Selection, WindowReduction):
    window_op, table_op = "max", "max"
    largest = True

    @classmethod
    def default_fill(cls, result: DType) -> float:
        return result.extreme(high=not cls.largest)

    def monoid(self, signature: WindowSignature, arguments: Arguments, folding: Folding) -> Monoid:
        has_position = signature.reports_winner or (folding.any_order and signature.source.is_float)
        position = signature.position_type if has_position else None
        return Extremum(signature.source, self.largest, position, folding.gaps or signature.is_masked)

    def value(self, k: Emitter, window: Folded) -> Value:
        return widen(k, window.state[0], window.signature.source, exact_type(window.signature.source))

    def stored_value(self, k: Emitter, window: Folded) -> Value:
        keeps_bits = window.signature.source == window.signature.result
        return window.state[0] if keeps_bits else super().stored_value(k, window)


class Min(Max):
    window_op, table_op = "min", "min"
    largest = False


class Linear(WindowReduction):
    is_linear, shares_vary, zero_is_neutral, heavy_parts = True, False, True, 0

    def monoid(self, signature: WindowSignature, arguments: Arguments, folding: Folding) -> Monoid:
        source = signature.source
        if source.is_float:
            return Total(source, signature.float_sum_type(folding.chain))
        # An integer average may need integer division, since float64 could round it wrongly.
        divides_whole = not signature.post and signature.divisor not in (None, "number")
        if signature.largest_sum >= (2**51 if divides_whole else 2**63):
            return LongTotal(source)
        if source.family != "signed" and signature.largest_sum < 2**16:
            return Total(source, U16)
        bits = next(bits for bits in (16, 32, 64) if signature.largest_sum < 1 << (bits - 1))
        return Total(source, ScalarType("i", bits))

    def value(self, k: Emitter, window: Folded) -> Value:
        signature, total, divisor = window.signature, window.state[0], window.divisor
        if isinstance(window.monoid, LongTotal):
            whole = None if divisor is None or divisor.type.is_float else k.maximum(divisor, 1)
            total = long_to_float(k, window.state, whole, FLOAT64 if signature.post else signature.result)
            divisor = divisor if whole is None else None
        if divisor is None:
            return total
        if not total.type.is_float:
            # Small sums divide in float32 with no wrong rounding, provided that the divisor is small too.
            is_small = signature.largest_sum < 2**22 and signature.divisor not in ("integer", "number")
            rounds_twice = signature.result.is_narrow_float and not signature.post
            total = total.to(signature.work if is_small and not rounds_twice else F64)
        return total / divisor.to(total.type)

    def stored_value(self, k: Emitter, window: Folded) -> Value:
        signature, result, divisor = window.signature, window.signature.result, window.divisor
        if signature.is_short_mean and divisor is not None and divisor.known:
            return narrow(k, short_mean(window.state[0], divisor.known), result)
        if not isinstance(window.monoid, LongTotal) or result.is_float or signature.divisor == "number":
            return super().stored_value(k, window)
        whole = None if divisor is None else k.maximum(divisor.to(I64), 1)
        return long_to_integer(k, window.state, whole, result)


class Sum(Linear):
    window_op, table_op = "sum", "sum"
    has_empty_value = True

    @classmethod
    def result_dtype(cls, source: DType) -> DType:
        return sum_dtype(source)


class Mean(Linear):
    window_op, table_op = "avg", "mean"
    divides = True


@dataclass(frozen=True)
class LpNorm(WindowReduction):
    """An element's share is sign(x) (|x| / out)^(p - 1), and 0 at 0.

    That power magnifies the result's rounding and is lost to its overflow. So it is mostly found as
    sign(x) (|x| / scale)^(p - 1) slope, where the scale is any magnitude near the window's largest, and the
    slope is the share of an element of that magnitude.
    """

    window_op = "lp"
    parameters = ("p",)
    has_empty_value = True
    spelled_out = "sum_pool(abs(x) ** p, ...) ** (1 / p)"

    exponent: float | None  # 1, 2 or infinity, or else None and a runtime argument
    power: int | None  # a small whole exponent, if float64 holds that power of every element

    @classmethod
    def of(cls, pool: Pool) -> Self:
        return cls(
            exponent=float(pool.p) if pool.p in (1, 2, math.inf) else None,
            power=int(pool.p) if pool.p in range(2, 7) and pool.source != FLOAT64 else None,
        )

    @property
    def has_costly_taps(self) -> bool:
        return self.exponent is None and self.power is None

    @property
    def has_steep_shares(self) -> bool:
        return self.has_costly_taps  # a high power of a ratio magnifies its rounding, a low one its underflow

    @property
    def argument_types(self) -> dict[str, ScalarType]:
        return {} if self.exponent else {"p": F64}

    def monoid(self, signature: WindowSignature, arguments: Arguments, folding: Folding) -> Monoid:
        source = signature.source
        if self.exponent == 1:
            return Total(source, signature.float_sum_type(folding.chain) if source.is_float else F64, power=1)
        if self.power:
            return Total(source, F64, self.power)
        return Norm(source, self.exponent or arguments["p"], _power_for(signature))

    def value(self, k: Emitter, window: Folded) -> Value:
        if isinstance(window.monoid, Norm):
            return window.monoid.value(k, window.state)
        (total,) = window.state
        if self.power == 2:
            return k.call("sqrt", total)
        return (
            _power_for(window.signature)(k, total, k.constant(1 / self.power, F64)) if self.power else total
        )

    @classmethod
    def records(cls, source: DType, work: DType) -> dict[str, DType]:
        return {"scales": work, "slopes": work}

    @classmethod
    def needs_records(cls, pool: Pool) -> bool:
        return not (pool.p in (1, math.inf) and pool.result == pool.source)

    def record(self, k: Emitter, window: Folded) -> dict[str, Value]:
        dtype = window.signature.record_dtype
        assert dtype
        ty = storage(dtype)
        if isinstance(window.monoid, Norm):
            return {"scales": window.state[0].to(ty), "slopes": window.monoid.slope(k, window.state).to(ty)}
        if not self.power:  # at p = 1 every share is whole
            return dict.fromkeys(("scales", "slopes"), k.constant(1, ty))
        # A plain sum of powers knows no largest magnitude. The norm serves; the slope undoes its rounding.
        norm = self.value(k, window)
        scale = k.minimum(norm, dtype.highest).to(ty)
        return {"scales": scale, "slopes": whole_power(scale.to(F64) / norm, self.power - 1).to(ty)}

    def share(
        self, k: Emitter, signature: WindowSignature, arguments: Arguments, ty: ScalarType, read: Reader
    ) -> Value:
        x = widen(k, read("x"), signature.source, ty)
        scale = (
            read("scales").to(ty) if signature.record_dtype else widen(k, read("out"), signature.result, ty)
        )
        ratio = x / scale
        if self.power or self.exponent == 2:
            share = math.prod([abs(ratio)] * ((self.power or 2) - 2), start=ratio)
        else:
            if self.exponent is None:
                size = _power_for(signature)(k, abs(ratio), arguments["p"] - 1)
            elif self.exponent == 1:
                size = k.select(x.is_nan(), x, 1)
            else:
                size = k.select(abs(ratio) < 1, 0, abs(ratio))
            share = k.select(x < 0, -size, size)
        if signature.record_dtype:
            share *= read("slopes").to(ty)
        return k.select(x.eq(0) | scale.eq(0), 0, share)

    @classmethod
    def partial(cls, pool: Pool) -> dict[str, Any]:
        return {}  # the records follow from the whole norm

    @classmethod
    def combine(cls, pool: Pool, a: Partial, b: Partial) -> Partial:
        high, low = np.maximum(a["out"], b["out"]), np.minimum(a["out"], b["out"])
        joint = high * (1 + (low / high) ** pool.p) ** (1 / pool.p)
        return {"out": np.where((low > 0) & (high < np.inf), joint, high)}

    @classmethod
    def conclude(cls, pool: Pool, whole: Partial) -> Partial:
        if not pool.record_dtype:
            return whole
        norms = whole["out"]
        scales = np.minimum(norms, pool.record_dtype.highest).astype(pool.record_dtype.numpy)
        slopes = np.where(norms > 0, scales / norms, 1) ** (pool.p - 1)
        return {"out": norms, "scales": scales, "slopes": slopes}


def _power_for(signature: WindowSignature) -> Callable[[Emitter, Value, Value], Value]:
    is_double = FLOAT64 in (signature.source, signature.result, signature.record_dtype)
    return elementary.power if is_double else elementary.short_power
