"""Elementwise steps fused into a pooling call.

They apply in order to each window's accumulator, called x here, before it is rounded to the result's type.
New constants and operands reuse the compiled kernel. Post-ops are not differentiable.

>>> import numpy as np, poolkit as pk
>>> pk.max_pool(np.float32([1, 2, 3, 4]), 2, post=[pk.post.sub(3), pk.post.relu()]).tolist()
[0.0, 1.0]
"""

from __future__ import annotations

from typing import Any

from poolkit.spec.post import SIGNATURES, PostOp, PostStep, formula_name, with_operand

__all__ = ["PostOp", *sorted(set(map(formula_name, SIGNATURES)))]


def abs() -> PostOp:
    """The magnitude of x.

    >>> pk.max_pool([-2.0, 4.0], 1, post=[pk.post.abs()]).tolist()
    [2.0, 4.0]
    """
    return PostOp(PostStep("abs"))


def square() -> PostOp:
    """x * x.

    >>> pk.max_pool([-2.0, 4.0], 1, post=[pk.post.square()]).tolist()
    [4.0, 16.0]
    """
    return PostOp(PostStep("square"))


def sqrt() -> PostOp:
    """The square root of x, and NaN below 0.

    >>> pk.max_pool([4.0, 9.0], 1, post=[pk.post.sqrt()]).tolist()
    [2.0, 3.0]
    """
    return PostOp(PostStep("sqrt"))


def exp() -> PostOp:
    """e to the power x.

    >>> pk.max_pool([0.0, 1.0], 1, post=[pk.post.exp()]).round(3).tolist()
    [1.0, 2.718]
    """
    return PostOp(PostStep("exp"))


def log() -> PostOp:
    """The natural logarithm of x: -inf at 0 and NaN below.

    >>> pk.max_pool([1.0, 2.0], 1, post=[pk.post.log()]).round(3).tolist()
    [0.0, 0.693]
    """
    return PostOp(PostStep("log"))


def tanh() -> PostOp:
    """The hyperbolic tangent of x.

    >>> pk.max_pool([0.0, 1.0], 1, post=[pk.post.tanh()]).round(3).tolist()
    [0.0, 0.762]
    """
    return PostOp(PostStep("tanh"))


def logistic() -> PostOp:
    """1 / (1 + exp(-x)).

    >>> pk.max_pool([0.0, 1.0], 1, post=[pk.post.logistic()]).round(3).tolist()
    [0.5, 0.731]
    """
    return PostOp(PostStep("logistic"))


def round() -> PostOp:
    """The nearest integer to x, halves going to the even one.

    >>> pk.max_pool([1.5, 2.5], 1, post=[pk.post.round()]).tolist()
    [2.0, 2.0]
    """
    return PostOp(PostStep("round"))


def mish() -> PostOp:
    """x * tanh(log(1 + exp(x))).

    >>> pk.max_pool([0.0, 1.0], 1, post=[pk.post.mish()]).round(3).tolist()
    [0.0, 0.865]
    """
    return PostOp(PostStep("mish"))


def gelu_erf() -> PostOp:
    """x times the standard normal distribution function at x.

    >>> pk.max_pool([0.0, 1.0], 1, post=[pk.post.gelu_erf()]).round(3).tolist()
    [0.0, 0.841]
    """
    return PostOp(PostStep("gelu_erf"))


def gelu_tanh() -> PostOp:
    """The tanh approximation of GELU: x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 * x**3))).

    >>> pk.max_pool([0.0, 1.0], 1, post=[pk.post.gelu_tanh()]).round(3).tolist()
    [0.0, 0.841]
    """
    return PostOp(PostStep("gelu_tanh"))


def relu(a: float = 0) -> PostOp:
    """x, or a * x below 0.

    >>> pk.max_pool([-2.0, 4.0], 1, post=[pk.post.relu(0.5)]).tolist()
    [-1.0, 4.0]
    """
    return PostOp(PostStep("relu", (a,)))


def elu(a: float = 1) -> PostOp:
    """x, or a * (exp(x) - 1) below 0.

    >>> pk.max_pool([-1.0, 4.0], 1, post=[pk.post.elu(1)]).round(3).tolist()
    [-0.632, 4.0]
    """
    return PostOp(PostStep("elu", (a,)))


def linear(a: float, b: float = 0) -> PostOp:
    """a * x + b.

    >>> pk.max_pool([-2.0, 4.0], 1, post=[pk.post.linear(2, 1)]).tolist()
    [-3.0, 9.0]
    """
    return PostOp(PostStep("linear", (a, b)))


def clip(a: float, b: float) -> PostOp:
    """x held to [a, b]. Either bound may be infinite, and NaN stays NaN.

    >>> pk.max_pool([-2.0, 4.0], 1, post=[pk.post.clip(0, 3)]).tolist()
    [0.0, 3.0]
    """
    step = PostStep("clip", (a, b))
    if a > b:
        raise ValueError(f"post.clip: the lower bound a={a} is above the upper bound b={b}. Swap them.")
    return PostOp(step)


def pow(a: float, b: float) -> PostOp:
    """a * x**b.

    >>> pk.max_pool([-2.0, 4.0], 1, post=[pk.post.pow(2, 3)]).round(3).tolist()
    [-16.0, 128.0]
    """
    return PostOp(PostStep("pow", (a, b)))


def swish(a: float = 1) -> PostOp:
    """x * logistic(a * x).

    >>> pk.max_pool([0.0, 1.0], 1, post=[pk.post.swish(1)]).round(3).tolist()
    [0.0, 0.731]
    """
    return PostOp(PostStep("swish", (a,)))


def soft_relu(a: float = 1) -> PostOp:
    """log(1 + exp(a * x)) / a, without overflow.

    >>> pk.max_pool([0.0, 1000.0], 1, post=[pk.post.soft_relu(1)]).round(3).tolist()
    [0.693, 1000.0]
    """
    step = PostStep("soft_relu", (a,))
    if a == 0:
        raise ValueError("post.soft_relu: a is 0, and the result is divided by it. Softplus has a=1.")
    return PostOp(step)


def hardsigmoid(a: float = 1 / 6, b: float = 0.5) -> PostOp:
    """a * x + b held to [0, 1].

    >>> pk.max_pool([-1.0, 4.0], 1, post=[pk.post.hardsigmoid(0.25, 0.5)]).tolist()
    [0.25, 1.0]
    """
    return PostOp(PostStep("hardsigmoid", (a, b)))


def hardswish(a: float = 1 / 6, b: float = 0.5) -> PostOp:
    """x * hardsigmoid(x).

    >>> pk.max_pool([-1.0, 4.0], 1, post=[pk.post.hardswish(0.25, 0.5)]).tolist()
    [-0.25, 4.0]
    """
    return PostOp(PostStep("hardswish", (a, b)))


def add(y: Any) -> PostOp:
    """x + y, where y is a number or an array that broadcasts to the result.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.add([10, 20])]).tolist()
    [11.0, 24.0]
    """
    return with_operand("add", y)


def sub(y: Any) -> PostOp:
    """x - y.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.sub(1)]).tolist()
    [0.0, 3.0]
    """
    return with_operand("sub", y)


def mul(y: Any) -> PostOp:
    """x * y.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.mul(2)]).tolist()
    [2.0, 8.0]
    """
    return with_operand("mul", y)


def div(y: Any) -> PostOp:
    """x / y.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.div(2)]).tolist()
    [0.5, 2.0]
    """
    return with_operand("div", y)


def max(y: Any) -> PostOp:
    """The larger of x and y, and NaN if either is.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.max(2)]).tolist()
    [2.0, 4.0]
    """
    return with_operand("max", y)


def min(y: Any) -> PostOp:
    """The smaller of x and y, and NaN if either is.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.min(2)]).tolist()
    [1.0, 2.0]
    """
    return with_operand("min", y)


def ge(y: Any) -> PostOp:
    """1 where x >= y, else 0.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.ge(4)]).tolist()
    [0.0, 1.0]
    """
    return with_operand("ge", y)


def gt(y: Any) -> PostOp:
    """1 where x > y, else 0.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.gt(1)]).tolist()
    [0.0, 1.0]
    """
    return with_operand("gt", y)


def le(y: Any) -> PostOp:
    """1 where x <= y, else 0.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.le(1)]).tolist()
    [1.0, 0.0]
    """
    return with_operand("le", y)


def lt(y: Any) -> PostOp:
    """1 where x < y, else 0.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.lt(4)]).tolist()
    [1.0, 0.0]
    """
    return with_operand("lt", y)


def eq(y: Any) -> PostOp:
    """1 where x == y, else 0.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.eq(4)]).tolist()
    [0.0, 1.0]
    """
    return with_operand("eq", y)


def ne(y: Any) -> PostOp:
    """1 where x != y, else 0.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.ne(4)]).tolist()
    [1.0, 0.0]
    """
    return with_operand("ne", y)


def select(y: Any, keep: Any) -> PostOp:
    """x where `keep` is not zero, else y.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.select(9, [True, False])]).tolist()
    [1.0, 9.0]
    """
    return with_operand("select", y, keep)


def accumulate(scale: float = 1) -> PostOp:
    """x + scale * what `out` held before the call. The call needs `out=`.

    >>> pk.max_pool([1.0, 4.0], 1, post=[pk.post.accumulate(2)], out=np.ones(2)).tolist()
    [3.0, 6.0]
    """
    return PostOp(PostStep("accumulate", (scale,)))
