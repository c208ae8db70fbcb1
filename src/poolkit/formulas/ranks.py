"""Quantiles and modes, which need a window's elements all at once: their sort keys, ranks and last steps.

A kernel finds the one or two order statistics that `quantile_ranks` names, in any way, and hands them to
`finish_ranked`. So every kernel gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from poolkit.formulas.catalog import Folded, Folding, Selection, WindowReduction
from poolkit.formulas.convert import convert, exact_type, narrow, widen
from poolkit.formulas.emitter import F32, F64, U64, Emitter, ScalarType, Value, storage
from poolkit.formulas.monoids import Monoid, is_nan
from poolkit.formulas.windows import Reader, both, finish_window
from poolkit.spec.dtypes import BOOL, FLOAT32, FLOAT64, DType

if TYPE_CHECKING:
    from poolkit.formulas.signature import Arguments, WindowSignature
    from poolkit.spec.window import Pool


def key_type(dtype: DType) -> ScalarType:
    return storage(dtype).signed if dtype.is_float else storage(dtype)


def highest_key(ty: ScalarType) -> int:
    """What stands for an absent tap. It may tie with an element, but no rank below the count reaches it."""
    return (1 << (ty.bits - ty.is_signed)) - 1


def to_key(k: Emitter, stored: Value, dtype: DType) -> Value:
    """An integer that sorts as the element does, with -0.0 just below 0.0. NaN lands beyond either end."""
    if dtype.is_float:
        return _flip_negatives(stored.view(key_type(dtype)))
    return k.minimum(stored, 1) if dtype == BOOL else stored


def from_key(key: Value, dtype: DType) -> Value:
    return _flip_negatives(key).view(storage(dtype)) if dtype.is_float else key


def tie_key(k: Emitter, key: Value, dtype: DType) -> Value:
    """With the two zeros made equal, as they are when equal elements are ranked in window order."""
    return k.select(key.eq(-1), 0, key) if dtype.is_float else key


def _flip_negatives(bits: Value) -> Value:
    return bits ^ ((bits >> (bits.type.bits - 1)) & highest_key(bits.type))


def known_ranks(count: int, q: float, method: str) -> tuple[int, int, float]:
    """`quantile_ranks`, for a count that is known when the kernel is generated."""
    place = max(count - 1, 0) * q
    low, high = math.floor(place), math.ceil(place)
    if method in ("linear", "midpoint"):
        return low, high, place - low if method == "linear" else (high - low) / 2
    rank = {"lower": low, "higher": high, "nearest": round(place)}[method]
    return rank, rank, 0.0


def quantile_ranks(
    k: Emitter, signature: WindowSignature, arguments: Arguments, count: Value
) -> tuple[Value, Value, Value | None]:
    """The two ranks, from 0 and in the count's type, and how far from the first to the second the result is.

    The ranks are equal or consecutive. The fraction is None if it is 0 or a half, as the ranks then tell.
    """
    formula = signature.formula
    assert isinstance(formula, Quantile)
    method, last = formula.method, k.maximum(count, 1) - 1
    if formula.is_median:
        low, high = last >> 1, last - (last >> 1)
    else:
        place = last.to(F64) * arguments["q"]
        below = k.call("rint" if method == "nearest" else "floor", place)
        low = below.to(count.type)
        high = low + (below < place).to(count.type)
        if method in ("linear", "nearest"):
            return (low, high, place - below) if method == "linear" else (low, low, None)
    if method == "nearest":  # a tie goes to the even rank
        low = high = k.select((low & 1).eq(0), low, high)
    return high if method == "higher" else low, low if method == "lower" else high, None


class Picked(NamedTuple):
    """What a kernel has found in a window. For a mode, or a quantile of one element, `low` alone."""

    low: Value  # as stored
    high: Value | None = None  # equal to `low` if the two ranks are
    fraction: Value | None = None  # from `quantile_ranks`
    # If the signature `reports_winner`: their signed tap numbers, or for both that of the window's last NaN.
    taps: tuple[Value, Value] | None = None


@dataclass(frozen=True)
class Keys:
    """Signed keys that say all that a network needs: absent taps sort last, but for NaN that propagates."""

    signature: WindowSignature

    @property
    def type(self) -> ScalarType:
        return key_type(self.signature.source).signed

    @property
    def keeps_nan(self) -> bool:
        return self.signature.source.is_float and not self.signature.skipna

    @property
    def lowest(self) -> int:
        return ~highest_key(self.type)

    @property
    def absent(self) -> int:
        return highest_key(self.type) - self.keeps_nan

    def _flipped(self, key: Value) -> Value:
        return key if key_type(self.signature.source).is_signed else key ^ (1 << (key.type.bits - 1))

    def unmasked(self, k: Emitter, stored: Value) -> tuple[Value, Value | None]:
        """An element's key, and whether it is present (None for true)."""
        source = self.signature.source
        key = self._flipped(to_key(k, stored, source)).view(self.type)
        if not source.is_float:
            return key, None
        nan = is_nan(stored, source)
        return k.select(nan, highest_key(self.type), key), None if self.keeps_nan else ~nan

    def element(self, k: Emitter, read: Reader) -> tuple[Value, Value | None]:
        key, present = self.unmasked(k, read("x"))
        if not self.signature.where:
            return key, present
        is_shown = read("where").ne(0)
        return k.select(is_shown, key, self.absent), both(present, is_shown)

    def has_nan(self, largest: Value | None) -> Value | None:
        return None if largest is None else largest.eq(highest_key(self.type))

    def decoded(self, picked: Picked) -> Picked:
        def stored(key: Value) -> Value:
            return from_key(self._flipped(key).view(key_type(self.signature.source)), self.signature.source)

        high = None if picked.high is None else stored(picked.high)
        return picked._replace(low=stored(picked.low), high=high)


class Winner(NamedTuple):
    """Finds the tap of a picked key in two passes: `skip` from `rank`, then `visit` in window order."""

    source: DType
    key: Value
    rank: Value

    @classmethod
    def of(cls, k: Emitter, keys: Keys, key: Value, rank: Value, largest: Value | None) -> Winner:
        if largest is not None and (has_nan := keys.has_nan(largest)) is not None:  # the last one wins
            key, rank = k.select(has_nan, largest, key), k.select(has_nan, highest_key(rank.type), rank)
        return cls(keys.signature.source, tie_key(k, key, keys.signature.source), rank)

    def skip(self, rank: Value, key: Value) -> Value:
        """Leaves the rank among equal keys."""
        return rank - (tie_key(key.k, key, self.source) < self.key).to(rank.type)

    def visit(
        self, state: tuple[Value, Value], key: Value, present: Value | None, tap_number: Value
    ) -> tuple[Value, Value]:
        """The state is the equal keys still to pass, and the winner so far."""
        k, (left, winner) = key.k, state
        is_equal = tie_key(k, key, self.source).eq(self.key)
        is_equal = is_equal if present is None else is_equal & present
        return left - is_equal.to(left.type), k.select(
            is_equal & (left >= 0), tap_number.to(winner.type), winner
        )


def finish_ranked(
    k: Emitter,
    signature: WindowSignature,
    arguments: Arguments,
    picked: Picked,
    *,
    count: Value,
    has_nan: Value | None,
    read: Reader,
    locate: Callable[[Value], Value],
    on_padding: Callable[[Value], Value] | None = None,
) -> dict[str, Value]:
    """`finish_window`, given how many elements are present and whether a NaN that propagates is one."""
    low, high, fraction, taps = picked
    if has_nan is not None:
        nan = narrow(k, k.constant(math.nan, F32), signature.source)
        low, high = k.select(has_nan, nan, low), high if high is None else k.select(has_nan, nan, high)
        fraction = fraction if fraction is None else k.select(has_nan, 0, fraction)
    state = (low, low if high is None else high, *([] if fraction is None else [fraction]))
    outputs = finish_window(
        k,
        signature,
        arguments,
        None,
        (*state, *reversed(taps or ())),
        read=read,
        taps=lambda _: count.to(signature.count_type),
        locate=locate,
    )
    if signature.record_dtype:
        assert taps and signature.argmax
        share = k.constant(0.5, storage(signature.record_dtype)) if fraction is None else fraction
        is_whole = taps[0].eq(taps[1]) | outputs["argmax"].eq(-1)
        outputs["upper"] = k.select(is_whole, -1, taps[1].to(storage(signature.argmax)))
        outputs["fractions"] = k.select(is_whole, 0, share.to(storage(signature.record_dtype)))
    for name in ("indices", "argmax", "upper") if signature.has_cval else ():
        if name in outputs and taps and on_padding:
            outputs[name] = k.select(on_padding(taps[name == "upper"]), -1, outputs[name])
    return outputs


class Ranked(WindowReduction):
    is_monoid, shares_vary, fills_nan = False, False, True

    def monoid(self, signature: WindowSignature, arguments: Arguments, folding: Folding) -> Monoid:
        raise NotImplementedError(f"a {self.window_op} has no partial results")

    def value(self, k: Emitter, window: Folded) -> Value:
        source = window.signature.source
        return widen(k, window.state[0], source, exact_type(source))

    def stored_value(self, k: Emitter, window: Folded) -> Value:
        return convert(k, window.state[0], window.signature.source, window.signature.result)


class Mode(Selection, Ranked):
    window_op = "mode"
    has_derivative = False


@dataclass(frozen=True)
class Quantile(Ranked):
    parameters = ("q",)

    method: str
    is_median: bool

    @classmethod
    def of(cls, pool: Pool) -> Self:
        return cls(pool.method, pool.q == 0.5)

    @property
    def argument_types(self) -> dict[str, ScalarType]:
        return {} if self.is_median else {"q": F64}


class OrderStatistic(Selection, Quantile):
    """The quantiles that pick an element."""

    window_op = "order_statistic"


class InterpolatedQuantile(Quantile):
    """Its derivatives read the tap numbers "argmax" and "upper", and the share of the latter."""

    window_op = "quantile"
    interpolates = True

    @classmethod
    def records(cls, source: DType, work: DType) -> dict[str, DType]:
        return {"fractions": work}

    def _fraction(self, window: Folded) -> Value | None:
        has_fraction = len(window.state) - 2 * window.signature.reports_winner > 2
        return window.state[2] if has_fraction else None

    def value(self, k: Emitter, window: Folded) -> Value:
        signature, (low, high), fraction = window.signature, window.state[:2], self._fraction(window)
        if low is high:
            return super().value(k, window)
        # Where float32 rounds a half as float64 would, it fills twice the lanes.
        source, result = signature.source, signature.result
        is_small = source.size <= 2 and not source.is_float
        is_narrow = is_small or (source.is_float and source != FLOAT64 and result in (source, FLOAT32))
        ty = F32 if fraction is None and is_narrow and signature.work == F32 else F64
        a, b = widen(k, low, source, ty), widen(k, high, source, ty)
        middle = (a + b) * 0.5
        if source.is_float:
            middle = k.select(abs(middle) < math.inf, middle, a * 0.5 + b * 0.5)
        if fraction is None:
            return middle
        # NumPy's formula, which is monotonic; but an infinite span does not turn into NaN.
        span, rest = b - a, 1 - fraction
        between = k.select(fraction < 0.5, a + span * fraction, b - span * rest)
        if source.is_float:
            between = k.select(span < math.inf, between, a * rest + b * fraction)
        return k.select(fraction.eq(0), a, k.select(fraction.eq(0.5), middle, between))

    def stored_value(self, k: Emitter, window: Folded) -> Value:
        (low, high), fraction = window.state[:2], self._fraction(window)
        source, result = window.signature.source, window.signature.result
        if low is high:
            return super().stored_value(k, window)
        if source.is_float or result.is_float or (fraction is not None and source.size < 8):
            return narrow(k, self.value(k, window), result)
        # In integers, which float64 could not hold. Halves go to even.
        below = (low & high) + ((low ^ high) >> 1)
        middle = below + (below & (low ^ high) & 1)
        if fraction is None:
            return narrow(k, middle, result)
        even = (low & ~1).view(U64)
        span = high.view(U64) - even
        step = k.call("rint", (low & 1).to(F64) + (high - low).view(U64).to(F64) * fraction)
        step = k.minimum(k.minimum(step, 2.0**64 - 2048).to(U64), span)
        return narrow(k, k.select(fraction.eq(0.5), middle, (even + step).view(low.type)), result)
