"""Arithmetic on sizes and counts."""

from typing import Any, TypeVar

Size = TypeVar("Size", bound=Any)  # an integer, or an array of them

CACHE_LINE = 64  # bytes


def ceil_div(number: Size, divisor: Any) -> Size:
    quotient: Size = -(-number // divisor)
    return quotient


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def floor_log2(number: int) -> int:
    return max(number, 1).bit_length() - 1


def power_of_two_at_most(number: int) -> int:
    return 1 << floor_log2(number)


def power_of_two_at_least(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
