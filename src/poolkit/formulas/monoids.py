"""Reductions as monoids, so that a kernel may group a window's elements however suits it.

A state is a tuple of values. `lift` makes one from an element, `merge` joins two neighbouring ones, and
`start` is the state of no elements at all.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from poolkit.formulas.convert import widen
from poolkit.formulas.emitter import F64, I64, U64, Emitter, ScalarType, Value, storage
from poolkit.spec.dtypes import DType

State = tuple[Value, ...]


class Monoid(ABC):
    @property
    def commutes(self) -> bool:
        """Whether `merge` takes its sides in either order, changing nothing but rounding."""
        return True

    @property
    def is_costly(self) -> bool:
        """Whether a merge takes far longer than moving its states."""
        return False

    def shared_parts(self, k: Emitter) -> dict[int, Value]:
        """By their place: the parts of a state that are the same for any one element, and for none."""
        return {}

    @abstractmethod
    def start(self, k: Emitter) -> State: ...

    @abstractmethod
    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        """The state of one element, given as it is stored."""

    @abstractmethod
    def merge(self, k: Emitter, earlier: State, later: State) -> State: ...

    def merge_any_order(self, k: Emitter, a: State, b: State) -> State:
        return self.merge(k, a, b)

    def only(self, k: Emitter, present: Value, state: State) -> State:
        """The state where `present` holds, and that of no elements elsewhere."""
        return select_state(k, present, state, self.start(k))

    def repeated(self, k: Emitter, element: State, count: Value) -> State:
        """The state of `count` equal elements, which is at least 1. By default it doubles and adds."""
        total = self.start(k)
        for bit in range(count.type.bits - 1):
            total = self.merge(k, total, self.only(k, ((count >> bit) & 1).ne(0), element))
            element = self.merge(k, element, element)
        return total


def select_state(k: Emitter, condition: Value, a: State, b: State) -> State:
    return tuple(k.choose(condition, x, y) for x, y in zip(a, b, strict=True))


def stored_extreme(k: Emitter, dtype: DType, *, high: bool) -> Value:
    """The far end of a type, as it is stored."""
    if not dtype.is_narrow_float:
        return k.constant(dtype.extreme(high=high), storage(dtype))
    return k.constant(extreme_magnitude(dtype) | (not high) << (dtype.bits - 1), storage(dtype))


def extreme_magnitude(dtype: DType) -> int:
    """The bits of a float's infinity or, if it has none, its largest value. All above them are NaN."""
    ones = (1 << (dtype.bits - 1)) - 1
    return ones >> dtype.mantissa << dtype.mantissa if dtype.has_infinity else ones - 1


def is_nan(stored: Value, dtype: DType) -> Value:
    if not dtype.is_narrow_float:
        return stored.is_nan()
    return (stored & ((1 << (dtype.bits - 1)) - 1)).view(stored.type.signed) > extreme_magnitude(dtype)


@dataclass(frozen=True)
class Extremum(Monoid):
    """The maximum or minimum, bit for bit: the first of equals (zeros of either sign too), the last NaN.

    The state is the winner as it is stored; for a narrow float then an integer key that orders it, so that
    it stays in narrow lanes; and last, if `position` gives it a signed type, the winner's position, or -1.
    """

    dtype: DType
    largest: bool
    position: ScalarType | None = None
    # False is cheaper, but where no element beats the start value it leaves a position that is too low.
    # The caller then takes the maximum of the position and that of the window's first element.
    gaps: bool = True

    @property
    def commutes(self) -> bool:
        return self.position is None and not self.dtype.is_float

    def start(self, k: Emitter) -> State:
        state: State = (stored_extreme(k, self.dtype, high=not self.largest),)
        if self.dtype.is_narrow_float:
            state += (k.constant(-1 << (self.dtype.bits - 1), state[0].type.signed),)
        return (*state, k.constant(-1, self.position)) if self.position else state

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        state: State = (stored,)
        if self.dtype.is_narrow_float:
            bits = stored.view(stored.type.signed)
            top = (1 << (self.dtype.bits - 1)) - 1
            magnitude = bits & top
            key = k.select(bits < 0 if self.largest else bits >= 0, -magnitude, magnitude)
            state += (k.select(is_nan(stored, self.dtype), top, key),)
        if self.position is None:
            return state
        assert position is not None
        return (*state, position)

    def only(self, k: Emitter, present: Value, state: State) -> State:
        masked = super().only(k, present, state)
        # Without gaps the start value displaces nothing, and can keep only a position that is too low.
        return masked if self.gaps or not self.position else (*masked[:-1], state[-1])

    def repeated(self, k: Emitter, element: State, count: Value) -> State:
        return element

    def _beats(self, a: Value, b: Value) -> Value:
        return a > b if self.largest else a < b

    def _displaces(self, k: Emitter, earlier: State, later: State) -> Value:
        if self.dtype.is_narrow_float:
            return later[1] > k.minimum(earlier[1], (1 << (self.dtype.bits - 1)) - 2)
        beats = self._beats(later[0], earlier[0])
        return beats | later[0].is_nan() if self.dtype.is_float else beats

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        if len(earlier) == 1:
            # A NaN is picked first. Picked afterwards, it would keep LLVM from using the processor's maximum.
            held = k.select(later[0].is_nan(), later[0], earlier[0]) if self.dtype.is_float else earlier[0]
            return ((k.maximum if self.largest else k.minimum)(later[0], held),)
        takes = self._displaces(k, earlier, later)
        if self.position and self.gaps and (earlier[-2].type.is_float or not self.dtype.is_narrow_float):
            takes |= earlier[-1] < 0  # an integer key needs none of this: no element has the start's
        return select_state(k, takes, later, earlier)

    def merge_any_order(self, k: Emitter, a: State, b: State) -> State:
        if self.commutes:
            return self.merge(k, a, b)
        assert self.position, "only positions can tell which of two equal floats came first"
        b_is_later = b[-1].view(self.position.unsigned) > a[-1].view(self.position.unsigned)  # none is last
        takes = (b_is_later & self._displaces(k, a, b)) | (~b_is_later & ~self._displaces(k, b, a))
        return select_state(k, takes, b, a)


class Additive(Monoid):
    """A state of so many `parts` of one `type`, each of which is a sum."""

    type: ScalarType
    parts: ClassVar[int] = 1

    def start(self, k: Emitter) -> State:
        return (k.constant(0, self.type),) * self.parts

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        return tuple(earlier[part] + later[part] for part in range(self.parts))

    def repeated(self, k: Emitter, element: State, count: Value) -> State:
        return tuple(part * count.to(self.type) for part in element)


@dataclass(frozen=True)
class Total(Additive):
    """The sum of the elements, or of a power of their magnitudes, in `ty`."""

    dtype: DType
    type: ScalarType
    power: int | None = None

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        x = widen(k, stored, self.dtype, self.type)
        return (x if self.power is None else whole_power(abs(x), self.power),)


def whole_power(x: Value, power: int) -> Value:
    return math.prod([x] * (power - 1), start=x)


@dataclass(frozen=True)
class LongTotal(Monoid):
    """An exact integer sum in 128 bits: the low word, then the high word."""

    dtype: DType

    def start(self, k: Emitter) -> State:
        return k.constant(0, U64), k.constant(0, I64)

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        if self.dtype.family == "signed":
            return stored.to(I64).view(U64), stored.to(I64) >> 63
        return widen(k, stored, self.dtype, U64), k.constant(0, I64)

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        low = earlier[0] + later[0]
        return low, earlier[1] + later[1] + (low < later[0]).to(I64)


@dataclass(frozen=True)
class Norm(Monoid):
    """The largest magnitude, and the sum of powers relative to it, which cannot overflow."""

    dtype: DType
    exponent: float | Value = field(compare=False)  # 2 and infinity are known early; any other is an F64
    power: Callable[[Emitter, Value, Value], Value]

    @property
    def is_costly(self) -> bool:
        return self.exponent != math.inf

    def start(self, k: Emitter) -> State:
        return k.constant(0, F64), k.constant(0, F64)

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        return abs(widen(k, stored, self.dtype, F64)), k.constant(1, F64)

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        grows = (later[0] > earlier[0]) | later[0].is_nan()
        scale, total = select_state(k, grows, later, earlier)
        if self.exponent == math.inf:
            return scale, total
        lesser, rest = select_state(k, grows, earlier, later)
        ratio = k.select(lesser < scale, lesser / scale, 1)  # equal zeros and infinities must not divide
        weight = self.power(k, ratio, self.exponent) if isinstance(self.exponent, Value) else ratio * ratio
        return scale, total + rest * weight

    def repeated(self, k: Emitter, element: State, count: Value) -> State:
        return element[0], element[1] * count.to(F64)

    def value(self, k: Emitter, state: State) -> Value:
        scale, total = state
        if not isinstance(self.exponent, Value):
            return scale * k.call("sqrt", total) if self.exponent == 2 else scale
        # In two factors, since for p below 1 the root alone can overflow where the norm does not.
        half_root = self.power(k, total, 0.5 / self.exponent)
        return k.select(scale.eq(0), 0, scale * half_root * half_root)

    def slope(self, k: Emitter, state: State) -> Value:
        """The derivative of the value by the largest magnitude."""
        _, total = state
        if isinstance(self.exponent, Value):
            return self.power(k, total, 1 / self.exponent - 1)
        return 1 / k.call("sqrt", total) if self.exponent == 2 else k.constant(1, F64)


@dataclass(frozen=True)
class Counted(Monoid):
    """Another reduction, with the number of elements as one more part at the front."""

    inner: Monoid
    type: ScalarType

    @property
    def commutes(self) -> bool:
        return self.inner.commutes

    @property
    def is_costly(self) -> bool:
        return self.inner.is_costly

    def shared_parts(self, k: Emitter) -> dict[int, Value]:
        return {1 + place: part for place, part in self.inner.shared_parts(k).items()}

    def start(self, k: Emitter) -> State:
        return (k.constant(0, self.type), *self.inner.start(k))

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        return (k.constant(1, self.type), *self.inner.lift(k, stored, position))

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        return (earlier[0] + later[0], *self.inner.merge(k, earlier[1:], later[1:]))

    def repeated(self, k: Emitter, element: State, count: Value) -> State:
        return (element[0] * count.to(self.type), *self.inner.repeated(k, element[1:], count))

    def merge_any_order(self, k: Emitter, a: State, b: State) -> State:
        return (a[0] + b[0], *self.inner.merge_any_order(k, a[1:], b[1:]))
