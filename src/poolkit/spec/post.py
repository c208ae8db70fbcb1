"""Post-ops: elementwise steps applied to a window's accumulator before it is rounded to the result's type."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

from poolkit.spec.arguments import check_constant

PLAIN = ("abs", "square", "sqrt", "exp", "log", "tanh", "logistic", "round", "mish", "gelu_erf", "gelu_tanh")
BINARY = ("add", "sub", "mul", "div", "max", "min", "ge", "gt", "le", "lt", "eq", "ne")

# Each step's constants and array operands, by name and in order.
SIGNATURES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    **dict.fromkeys(PLAIN, ((), ())),
    **dict.fromkeys(("relu", "elu", "swish", "soft_relu"), (("a",), ())),
    **dict.fromkeys(("linear", "clip", "pow", "hardsigmoid", "hardswish"), (("a", "b"), ())),
    **dict.fromkeys(BINARY, ((), ("y",))),
    "select": ((), ("y", "keep")),
    "accumulate": (("scale",), ()),
}
# A step's twin, in which the operand y is a constant, so that a call needs no array for a number.
WITH_NUMBER = {name: f"{name}_number" for name in (*BINARY, "select")}
SIGNATURES |= {twin: (("y",), SIGNATURES[name][1][1:]) for name, twin in WITH_NUMBER.items()}


def formula_name(name: str) -> str:
    """Twins share a formula, since it takes constants and then operands."""
    return name.removesuffix("_number")


@dataclass(frozen=True)
class PostStep:
    """A post-op without its arrays. Kernels take `constants` at run time, so new ones need no new code."""

    name: str
    constants: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.name not in SIGNATURES:
            raise ValueError(
                f"post: there is no post-op {self.name!r}. Choose from: {', '.join(SIGNATURES)}."
            )
        names = SIGNATURES[self.name][0]
        if len(self.constants) != len(names):
            raise TypeError(f"post.{self.name}: takes the constants {names}, not {self.constants}.")
        for constant in self.constants:  # a post-op is often made anew for each call
            if type(constant) is not float or constant != constant:
                object.__setattr__(self, "constants", tuple(map(self._number, names, self.constants)))
                break

    def _number(self, argument: str, value: Any) -> float:
        if type(value) in (float, int) and value == value:
            return float(value)
        is_scalar = getattr(value, "shape", None) == () and hasattr(value, "__float__")
        if not (isinstance(value, numbers.Real) or is_scalar):
            raise TypeError(
                f"post.{self.name}: {argument} must be a real number, not {value!r}. "
                "For an array, use a post-op that takes one, such as post.mul or post.add."
            )
        if is_scalar:
            check_constant(value, f"post.{self.name}: {argument}")
        if math.isnan(value):
            raise ValueError(f"post.{self.name}: {argument} is NaN. Pass a number.")
        return float(value)

    @property
    def arrays(self) -> tuple[str, ...]:
        """The roles of the array operands, each of which broadcasts to the result."""
        return SIGNATURES[self.name][1]

    @property
    def reads_out(self) -> bool:
        """Whether the step needs what `out` held before the call."""
        return self.name == "accumulate"


@dataclass(eq=False, slots=True)
class PostOp:
    """A step with the caller's array or scalar for each of `step.arrays`. `poolkit.post` makes these."""

    step: PostStep
    operands: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        shown = [f"<array {tuple(y.shape)}>" if getattr(y, "shape", ()) else repr(y) for y in self.operands]
        return f"post.{formula_name(self.step.name)}({', '.join([*map(repr, self.step.constants), *shown])})"


def with_operand(name: str, y: Any, *others: Any) -> PostOp:
    """A constant is a float and not NaN, so other numbers stay operands."""
    if (isinstance(y, float) and y == y) or (isinstance(y, int) and abs(y) <= 2**53):
        return PostOp(PostStep(WITH_NUMBER[name], (float(y),)), others)
    return PostOp(PostStep(name), (y, *others))
