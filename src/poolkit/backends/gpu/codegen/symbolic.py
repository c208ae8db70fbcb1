"""Symbolic sizes, so that one generated program serves every count and batch size up to the planned ones."""

from __future__ import annotations

import operator
from collections.abc import Callable


def _recorded(
    sign: str, operation: Callable[[int, int], int], *, reflected: bool = False
) -> Callable[..., int]:
    def method(self: int, other: object) -> int:
        if not isinstance(other, int):
            return NotImplemented  # type: ignore[no-any-return]
        a, b = (other, self) if reflected else (self, other)
        value, left, right = operation(int(a), int(b)), expression(a), expression(b)
        if (sign == "*" and "0" in (left, right)) or (sign == "-" and left == right):
            return 0
        if right == ("0" if sign in "+-" else "1"):
            return a
        return Symbolic(value, f"({left} {sign} {right})")

    return method


class Symbolic(int):
    """A size that follows the problem's lengths: its value as planned, and the Python for it at a launch.

    Sums, products and quotients are symbolic too, and reach kernels as arguments, grids and temporaries.
    All else sees the planned value, which suits a schedule or an upper bound. A true length is at least 2 and
    about half of the planned one or more; nothing may rest on what divides it.
    """

    expression: str

    def __new__(cls, planned: int, expression: str) -> Symbolic:
        self = super().__new__(cls, planned)
        self.expression = expression
        return self

    __add__ = __radd__ = _recorded("+", operator.add)
    __mul__ = __rmul__ = _recorded("*", operator.mul)
    __sub__, __rsub__ = _recorded("-", operator.sub), _recorded("-", operator.sub, reflected=True)
    __floordiv__ = _recorded("//", operator.floordiv)

    def __neg__(self) -> int:
        return 0 - self


def expression(size: int) -> str:
    return size.expression if isinstance(size, Symbolic) else str(int(size))


def identifier(argument: str) -> str:
    """What expressions call one of a problem's arguments."""
    return argument.replace(".", "_")


def magic_number(divisor: int) -> tuple[int, int]:
    """m and s for which n // divisor == (high 32 bits of n * m, plus n) >> s, for every n below 2^31."""
    if isinstance(divisor, Symbolic):
        (multiplier, shift), call = magic_number(int(divisor)), f"magic_number({divisor.expression})"
        return Symbolic(multiplier, f"{call}[0]"), Symbolic(shift, f"{call}[1]")
    shift = (divisor - 1).bit_length()
    return (1 << 32) * ((1 << shift) - divisor) // divisor + 1, shift
