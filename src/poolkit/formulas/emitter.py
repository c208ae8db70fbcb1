"""The arithmetic that formulas are written in. A back end turns it into vector IR or into C."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from poolkit.spec.dtypes import DType


@dataclass(frozen=True, repr=False)
class ScalarType:
    """A type in registers: float, signed, unsigned, or the truth value that a comparison gives."""

    letter: Literal["f", "i", "u", "b"]
    bits: int

    def __repr__(self) -> str:
        return f"{self.letter}{self.bits}"

    @property
    def is_float(self) -> bool:
        return self.letter == "f"

    @property
    def is_signed(self) -> bool:
        return self.letter == "i"

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def signed(self) -> ScalarType:
        return ScalarType("i", self.bits)

    @property
    def unsigned(self) -> ScalarType:
        return ScalarType("u", self.bits)


F32, F64 = ScalarType("f", 32), ScalarType("f", 64)
I16, I32, I64 = (ScalarType("i", bits) for bits in (16, 32, 64))
U8, U16, U32, U64 = (ScalarType("u", bits) for bits in (8, 16, 32, 64))
TRUTH = ScalarType("b", 1)


def storage(dtype: DType) -> ScalarType:
    """How an element is loaded and stored. Narrow floats are their raw bits, and bool is a byte."""
    if dtype.is_float and not dtype.is_narrow_float:
        return ScalarType("f", dtype.bits)
    return ScalarType("i" if dtype.family == "signed" else "u", dtype.bits)


class Value:
    """The result of emitted code. Operators emit more; both sides have one type, or one is a Python number.

    Integers wrap at their own width. `//` and `%` round toward zero, as in C. `>>` keeps the sign of a
    signed type; shift counts must be below the width. A comparison with NaN is false, except `ne`.
    `==` is left to Python: use `eq` and `ne`.
    """

    __slots__ = ("k", "lanes", "text", "type")

    def __init__(self, k: Emitter, ty: ScalarType, text: str, lanes: int = 1) -> None:
        self.k = k
        self.type = ty
        self.text = text
        self.lanes = lanes  # a value with one lane combines with any other, as if repeated

    def __bool__(self) -> bool:
        raise TypeError("an emitted value is not known until the kernel runs; use select")

    @property
    def known(self) -> int | None:
        """The number, if this is a literal integer that is not negative."""
        return int(self.text) if self.text.isdecimal() else None

    def _like(self, other: Operand) -> Value:
        if not isinstance(other, Value):
            return self.k.constant(other, self.type)
        if other.type != self.type:
            raise TypeError(f"cannot combine {self.type} with {other.type}")
        return other

    def __add__(self, other: Operand) -> Value:
        return self.k.binary("+", self, self._like(other))

    def __sub__(self, other: Operand) -> Value:
        return self.k.binary("-", self, self._like(other))

    def __rsub__(self, other: float) -> Value:
        return self.k.binary("-", self._like(other), self)

    def __mul__(self, other: Operand) -> Value:
        return self.k.binary("*", self, self._like(other))

    def __truediv__(self, other: Operand) -> Value:
        return self.k.binary("/", self, self._like(other))

    def __rtruediv__(self, other: float) -> Value:
        return self.k.binary("/", self._like(other), self)

    def __mod__(self, other: Operand) -> Value:
        return self.k.binary("%", self, self._like(other))

    def __and__(self, other: Operand) -> Value:
        return self.k.binary("&", self, self._like(other))

    def __or__(self, other: Operand) -> Value:
        return self.k.binary("|", self, self._like(other))

    def __xor__(self, other: Operand) -> Value:
        return self.k.binary("^", self, self._like(other))

    def __lshift__(self, other: Operand) -> Value:
        return self.k.binary("<<", self, self._like(other))

    def __rshift__(self, other: Operand) -> Value:
        return self.k.binary(">>", self, self._like(other))

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__

    def __neg__(self) -> Value:
        return self.k.call("neg", self) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ ((1 << self.type.bits) - 1)

    def __abs__(self) -> Value:
        return self.k.call("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return self.k.compare("<", self, self._like(other))

    def __le__(self, other: Operand) -> Value:
        return self.k.compare("<=", self, self._like(other))

    def __gt__(self, other: Operand) -> Value:
        return self.k.compare(">", self, self._like(other))

    def __ge__(self, other: Operand) -> Value:
        return self.k.compare(">=", self, self._like(other))

    def eq(self, other: Operand) -> Value:
        return self.k.compare("==", self, self._like(other))

    def ne(self, other: Operand) -> Value:
        return self.k.compare("!=", self, self._like(other))

    def is_nan(self) -> Value:
        return self.ne(self)

    def to(self, ty: ScalarType) -> Value:
        """Convert as C does. A float must lie in an integer's range, and is cut toward zero."""
        return self if ty == self.type else self.k.cast(self, ty)

    def view(self, ty: ScalarType) -> Value:
        """The same bits as another type of the same width."""
        return self if ty == self.type else self.k.bitcast(self, ty)


Operand = Value | float


class Emitter(ABC):
    """Straight-line arithmetic. Floats follow IEEE 754: nothing is reordered or fused unless asked."""

    @abstractmethod
    def constant(self, number: float, ty: ScalarType) -> Value:
        """An integer is taken modulo the type's range; a float is rounded to the type."""

    @abstractmethod
    def binary(self, operator: str, a: Value, b: Value) -> Value:
        """One of + - * / % & | ^ << >>."""

    @abstractmethod
    def compare(self, operator: str, a: Value, b: Value) -> Value:
        """One of < <= > >= == !=."""

    @abstractmethod
    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        """`select`, on values."""

    @abstractmethod
    def cast(self, value: Value, ty: ScalarType) -> Value:
        """See `Value.to`. A truth value becomes 0 or 1; nothing becomes a truth value."""

    @abstractmethod
    def bitcast(self, value: Value, ty: ScalarType) -> Value:
        """See `Value.view`."""

    @abstractmethod
    def call(self, name: str, *arguments: Value) -> Value:
        """On floats: neg, abs, sqrt, floor, rint (half to even), and fma, which is a * b + c with one
        rounding or two as the hardware prefers. On integers: abs, min, max."""

    def half_to_float(self, bits: Value) -> Value | None:
        """U16 bits of a float16 to F32, or None where the hardware has no instruction for it."""
        return None

    def float_to_half(self, value: Value) -> Value | None:
        """F32 to the U16 bits of the nearest float16, or None where no instruction does that."""
        return None

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        """`a` where the condition holds, else `b`. Both are computed; at least one is a Value."""
        model = a if isinstance(a, Value) else b
        assert isinstance(model, Value)
        return self.choose(condition, model._like(a), model._like(b))

    def minimum(self, a: Value, b: Operand) -> Value:
        """For floats `a if a < b else b`, so a NaN on either side gives `b`."""
        return self.select(a < b, a, b) if a.type.is_float else self.call("min", a, a._like(b))

    def maximum(self, a: Value, b: Operand) -> Value:
        """For floats `a if a > b else b`, so a NaN on either side gives `b`."""
        return self.select(a > b, a, b) if a.type.is_float else self.call("max", a, a._like(b))
