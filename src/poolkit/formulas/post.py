"""The arithmetic of each post-op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from poolkit.formulas.elementary import clamp, exp, expm1, log, log1p, logistic, normal_cdf, power, tanh
from poolkit.formulas.emitter import TRUTH, Emitter, Value
from poolkit.spec.post import formula_name


def apply_post(
    k: Emitter, name: str, x: Value, constants: Sequence[Value], operands: Sequence[Value]
) -> Value:
    """One step on the running value `x`, a float32 or float64.

    Constants and operands have the type of `x`, except that select's `keep` may have any.
    The one operand of accumulate is what the result held before.
    """
    return _FORMULAS[formula_name(name)](k, x, *constants, *operands)


def _gated(k: Emitter, x: Value, gate: Value) -> Value:
    """x * gate, where a shut gate gives 0 even for an infinite x, such as the maximum of an empty window."""
    return k.select(gate.eq(0), 0, x * gate)


def _relu(k: Emitter, x: Value, slope: Value) -> Value:
    # Not `_gated`, which for a gate that all lanes share compiles to a branch.
    lowest = k.select(slope.eq(0), k.constant(0, x.type), -math.inf)
    return k.select(x < 0, k.maximum(x, lowest) * slope, x)


def _mish(k: Emitter, x: Value) -> Value:
    # tanh(log(1 + e)) = n / (n + 2) with n = e * (e + 2), which is 1 to the last place from x = 20.
    e = exp(k, k.minimum(x, 20))
    n = e * (e + 2)
    return _gated(k, x, n / (n + 2))


def _gelu_tanh(k: Emitter, x: Value) -> Value:
    # (1 + tanh(u)) / 2 = logistic(2 * u), which does not cancel below 0.
    scale = 2 * math.sqrt(2 / math.pi)
    return _gated(k, x, logistic(k, x * (x * x * (0.044715 * scale) + scale)))


def _soft_relu(k: Emitter, x: Value, a: Value) -> Value:
    scaled = a * x
    return k.select(scaled > 0, x, 0) + log1p(k, exp(k, -abs(scaled))) / a


def _hardsigmoid(k: Emitter, x: Value, a: Value, b: Value) -> Value:
    return clamp(k, a * x + b, 0, 1)


def _select(k: Emitter, x: Value, y: Value, keep: Value) -> Value:
    return k.select(keep if keep.type == TRUTH else keep.ne(0), x, y)


def _indicator(relation: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda k, x, y: k.select(relation(x, y), k.constant(1, x.type), 0)


_FORMULAS: dict[str, Callable[..., Value]] = {
    "abs": lambda k, x: abs(x),
    "square": lambda k, x: x * x,
    "sqrt": lambda k, x: k.call("sqrt", x),
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "logistic": logistic,
    "round": lambda k, x: k.call("rint", x),
    "mish": _mish,
    "gelu_erf": lambda k, x: _gated(k, x, normal_cdf(k, x)),
    "gelu_tanh": _gelu_tanh,
    "relu": _relu,
    "elu": lambda k, x, a: k.select(x < 0, a * expm1(k, x), x),
    "linear": lambda k, x, a, b: a * x + b,
    "clip": clamp,
    "pow": lambda k, x, a, b: a * power(k, x, b),
    "swish": lambda k, x, a: _gated(k, x, logistic(k, a * x)),
    "soft_relu": _soft_relu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda k, x, a, b: _gated(k, x, _hardsigmoid(k, x, a, b)),
    "add": lambda k, x, y: x + y,
    "sub": lambda k, x, y: x - y,
    "mul": lambda k, x, y: x * y,
    "div": lambda k, x, y: x / y,
    "max": lambda k, x, y: k.select(x.is_nan(), x, k.maximum(x, y)),
    "min": lambda k, x, y: k.select(x.is_nan(), x, k.minimum(x, y)),
    "ge": _indicator(Value.__ge__),
    "gt": _indicator(Value.__gt__),
    "le": _indicator(Value.__le__),
    "lt": _indicator(Value.__lt__),
    "eq": _indicator(Value.eq),
    "ne": _indicator(Value.ne),
    "select": _select,
    "accumulate": lambda k, x, scale, old: x + scale * old,
}
