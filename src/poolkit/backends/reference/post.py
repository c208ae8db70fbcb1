"""Each post-op as NumPy would have it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.reference.rounding import exact, rounded
from poolkit.spec.dtypes import DType
from poolkit.spec.post import PostStep, formula_name

Floats = NDArray[np.float64]


def apply_steps(
    steps: Sequence[PostStep],
    x: NDArray[Any],
    arrays: Iterator[NDArray[Any]],
    old: NDArray[Any],
    work: DType,
) -> Floats:
    """Each step is computed in float64, from operands rounded to `work`, and is rounded to `work` itself."""

    def working(values: Any) -> Floats:
        return rounded(np.asarray(values), work).astype(np.float64)

    x = working(x)
    for step in steps:
        operands = [
            exact(next(arrays)) != 0 if role == "keep" else working(next(arrays)) for role in step.arrays
        ]
        if step.reads_out:
            operands.append(working(old))
        x = working(FUNCTIONS[formula_name(step.name)](x, *map(working, step.constants), *operands))
    return x


def _logistic(x: Floats) -> Floats:
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


def _gated(x: Floats, gate: Floats) -> Floats:
    return np.where(gate == 0, 0, x * gate)


def _normal_cdf(x: Floats) -> Floats:
    return np.asarray(np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2)


FUNCTIONS: dict[str, Callable[..., NDArray[Any]]] = {
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "logistic": _logistic,
    "round": np.rint,
    "mish": lambda x: _gated(x, np.tanh(np.logaddexp(0, x))),
    "gelu_erf": lambda x: _gated(x, _normal_cdf(x)),
    "gelu_tanh": lambda x: _gated(x, _logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x, a: np.where(x < 0, _gated(x, a), x),
    "elu": lambda x, a: np.where(x < 0, a * np.expm1(x), x),
    "linear": lambda x, a, b: a * x + b,
    "clip": np.clip,
    "pow": lambda x, a, b: a * np.power(x, np.full_like(x, b)),  # a lone 0.5 would take NumPy's sqrt path
    "swish": lambda x, a: _gated(x, _logistic(a * x)),
    "soft_relu": lambda x, a: np.where(a * x > 0, x, 0) + np.log1p(np.exp(-np.abs(a * x))) / a,
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: _gated(x, np.clip(a * x + b, 0, 1)),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": lambda x, y, keep: np.where(np.asarray(keep), np.asarray(x), np.asarray(y)),
    "accumulate": lambda x, scale, old: x + scale * old,
}
