"""Classes of lengths and constants that share one plan.

Training brings a new count and a new learning rate on every step, and a plan takes longer to make than a
small call to run. So a plan is made for one member of each class, and kernels get the true numbers at launch.
"""

from __future__ import annotations

import math

EXACT_UP_TO = 16  # then eight classes between powers of two, so at most an eighth of a plan's tasks are idle
OCTAVES_BELOW = 2**29  # elements; doubling a length must not call for a wider type of index


def length_class(length: int) -> int:
    step = 1 << (max(length, 0) // EXACT_UP_TO).bit_length()
    return (length + step - 1) & -step


def typical(constant: float) -> float:
    """Code is picked by a constant's sign, by whether it is whole, and by values that are tiny or extreme."""
    if not abs(constant) < 2**31:
        return constant
    if constant % 1:
        return 0.5 if constant > 0 else -0.5
    if abs(constant) <= EXACT_UP_TO:
        return constant
    return type(constant)(math.copysign(EXACT_UP_TO + 1, constant))
