"""The formulas' arithmetic as C statements, with the variables, branches and loops that kernels add."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from poolkit.backends.gpu.codegen.symbolic import Symbolic
from poolkit.formulas.emitter import F32, I32, TRUTH, U16, U32, Emitter, Operand, ScalarType, Value

Condition = Value | bool  # a Python bool is known while generating, and costs nothing


class Index(Value):
    """A signed integer that is known not to overflow, which leaves the compiler free to rearrange it."""

    __slots__ = ()


class CVariable:
    def __init__(self, k: CEmitter, initial: Value) -> None:
        self._k, self._model, self._name = k, initial, k.fresh_name("m")
        k.line(f"{initial.type} {self._name} = {initial.text};")

    def get(self) -> Value:
        return self._k.define(self._model.type, self._name, like=self._model, pure=False)

    def set(self, value: Operand) -> None:
        self._k.line(f"{self._name} = {self._model._like(value).text};")


class StateVariable:
    """A variable for each part of a reduction's state."""

    def __init__(self, k: CEmitter, initial: Sequence[Value]) -> None:
        self._parts = [CVariable(k, part) for part in initial]

    def get(self) -> tuple[Value, ...]:
        return tuple(part.get() for part in self._parts)

    def set(self, state: Sequence[Value]) -> None:
        for part, value in zip(self._parts, state, strict=True):
            part.set(value)


def both(*conditions: Condition | None) -> Condition:
    """None stands for true, as it does in the formulas."""
    result: Condition = True
    for condition in conditions:
        if condition is False:
            return False
        if isinstance(condition, Value):
            result = result & condition if isinstance(result, Value) else condition
    return result


def bits_of(number: float, ty: ScalarType) -> int:
    if not ty.is_float:
        return int(number) % (1 << ty.bits)
    # Unlike `struct`, ctypes rounds what is too large to infinity.
    return int.from_bytes((ctypes.c_float if ty.bits == 32 else ctypes.c_double)(number), sys.byteorder)


class CEmitter(Emitter):
    """Each value is a named constant, computed once in its scope: overlapping windows share work for free."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._scopes: list[dict[str, str]] = [{}]
        self._names = 0
        self._counts: set[str] = set()  # float32 values that were converted from integers

    def fresh_name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._scopes) + text)

    def name(self, declaration: str, expression: str, *, pure: bool = True) -> str:
        """The name of a constant that holds `expression`. An impure one is evaluated afresh."""
        key = f"{declaration} {expression}"
        if pure:
            for scope in self._scopes:
                if key in scope:
                    return scope[key]
        name = self._scopes[-1][key] = self.fresh_name("v")
        self.line(f"{declaration} {name} = {expression};")
        return name

    def define(
        self, ty: ScalarType, expression: str, *, like: Value | None = None, pure: bool = True
    ) -> Value:
        kind = Value if like is None else type(like)
        return kind(self, ty, self.name(f"const {ty}", expression, pure=pure))

    # Arithmetic

    def constant(self, number: float, ty: ScalarType) -> Value:
        assert not isinstance(number, Symbolic), "a size that varies must be an argument"
        bits = bits_of(number, ty)
        if ty == TRUTH:
            text = "true" if bits else "false"
        elif ty.is_float:
            rounded = float(np.array(bits, f"u{ty.size}").view(f"f{ty.size}"))
            if math.isfinite(rounded):
                text = f"({rounded!r}{'f' if ty == F32 else ''})"
            else:
                text = f"BITS_TO_F{ty.bits}({bits:#x}u)"
        elif ty == I32 and bits != 1 << 31:
            text = str(bits) if bits < 1 << 31 else f"({bits - (1 << 32)})"
        else:
            text = f"{bits}u" if ty == U32 else f"(({ty}){bits}u)"
        return Value(self, ty, text)

    def binary(self, operator: str, a: Value, b: Value) -> Value:
        ty = a.type
        if operator == "/" and b.text in self._counts:
            return self.define(ty, f"divide_by_count({a.text}, {b.text})")
        if not ty.is_float:
            neutral = {"+": 0, "-": 0, "<<": 0, ">>": 0, "*": 1, "/": 1}.get(operator)
            if neutral is not None and b.text == self.constant(neutral, ty).text:
                return a
            if isinstance(a, Index) and a.text == "0" and operator in ("+", "*"):
                return Index(self, ty, b.text) if operator == "+" else a
        index = next((value for value in (a, b) if isinstance(value, Index)), None)
        expression = f"{a.text} {operator} {b.text}"
        if index is None and operator in ("+", "-", "*", "<<") and (ty.is_signed or ty.bits < 32):
            wide = f"u{max(ty.bits, 32)}"  # C wraps only unsigned arithmetic, and promotes narrow types
            expression = f"({ty})(({wide}){a.text} {operator} ({wide}){b.text})"
        return self.define(ty, expression, like=index)

    def compare(self, operator: str, a: Value, b: Value) -> Value:
        return self.define(TRUTH, f"{a.text} {operator} {b.text}")

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        if a.text == b.text:
            return a
        return self.define(a.type, f"{condition.text} ? {a.text} : {b.text}", like=a)

    def cast(self, value: Value, ty: ScalarType) -> Value:
        like = value if ty.is_signed and ty.bits >= 32 else None
        result = self.define(ty, f"({ty}){value.text}", like=like)
        if (value.type, ty) == (I32, F32):
            self._counts.add(result.text)
        return result

    def bitcast(self, value: Value, ty: ScalarType) -> Value:
        if ty.is_float:
            return self.define(ty, f"BITS_TO_F{ty.bits}({value.text})")
        if value.type.is_float:
            return self.define(ty, f"({ty})F{ty.bits}_TO_BITS({value.text})")
        return self.define(ty, f"({ty}){value.text}")

    def call(self, name: str, *arguments: Value) -> Value:
        first = arguments[0]
        if name == "neg":
            return self.define(first.type, f"-{first.text}")
        if first.type.is_float:
            function = f"{'fabs' if name == 'abs' else name}_{first.type}".upper()
            return self.define(first.type, f"{function}({', '.join(value.text for value in arguments)})")
        if name == "abs":
            return self.select(first < 0, -first, first) if first.type.is_signed else first
        second = arguments[1]
        sign = "<" if name == "min" else ">"
        expression = f"{first.text} {sign} {second.text} ? {first.text} : {second.text}"
        return self.define(first.type, expression, like=first)

    def half_to_float(self, bits: Value) -> Value:
        return self.define(F32, f"half_to_float({bits.text})")

    def float_to_half(self, value: Value) -> Value:
        return self.define(U16, f"float_to_half({value.text})")

    def count_ones(self, value: Value) -> Value:
        return self.define(U32, f"COUNT_ONES({value.text})")

    def where(self, condition: Condition, a: Value, b: Operand) -> Value:
        """`select`, on a condition that may be known already."""
        if isinstance(condition, Value):
            return self.select(condition, a, b)
        return a if condition else a._like(b)

    # Control

    def variable(self, initial: Value) -> CVariable:
        return CVariable(self, initial)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def when(self, condition: Condition) -> AbstractContextManager[None]:
        text = condition.text if isinstance(condition, Value) else "false"
        return nullcontext() if condition is True else self.block(f"if ({text})")

    @contextmanager
    def loop(self, begin: Operand, end: Value, step: Operand = 1, *, unroll: int = 1) -> Iterator[Value]:
        name, first, stride = self.fresh_name("j"), end._like(begin), end._like(step)
        self.line(f"#pragma unroll {unroll}")
        with self.block(
            f"for ({end.type} {name} = {first.text}; {name} < {end.text}; {name} += {stride.text})"
        ):
            yield Index(self, end.type, name)

    def forever(self) -> AbstractContextManager[None]:
        """A loop that `leave_unless` ends."""
        return self.block("for (;;)")

    def leave_unless(self, condition: Value) -> None:
        self.line(f"if (!{condition.text}) break;")

    def search(self, low: Value, high: Value, is_before: Callable[[Value], Value]) -> Value:
        """The first place in [low, high) that is not before the one sought, by halving; else `high`."""
        first, last = self.variable(low), self.variable(high)
        with self.forever():
            self.leave_unless(first.get() < last.get())
            middle = first.get() + ((last.get() - first.get()) >> 1)
            before = is_before(middle)
            first.set(self.select(before, middle + 1, first.get()))
            last.set(self.select(before, last.get(), middle))
        return first.get()

    def exit_unless(self, condition: Condition) -> None:
        """End this thread. No barrier may follow."""
        if isinstance(condition, Value):
            self.line(f"if (!{condition.text}) return;")
        elif not condition:
            self.line("return;")

    def barrier(self) -> None:
        self.line("BARRIER();")
