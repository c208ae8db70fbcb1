"""How numbers and lists are typed on the command line."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_BETWEEN_AXES = r"\s*[xX×,]\s*|\s+"
_SIZE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def parsed(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return parsed


def integers(text: str) -> tuple[int, ...]:
    """One number an axis: 3x3, 3X3, 3×3, 3,3 or "3 3"."""
    try:
        return tuple(int(part) for part in re.split(_BETWEEN_AXES, text.strip().strip("()[]").strip()))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not whole numbers, as in 3 or 3x3") from None


def axes(text: str) -> Sequence[int | str]:
    """Numbers as for `integers`, or names and numbers between commas."""
    with contextlib.suppress(argparse.ArgumentTypeError):
        return integers(text)
    return [int(name) if name.lstrip("-").isdecimal() else name for name in names(text)]


def byte_size(text: str) -> int:
    """512M, 1.5GiB or 2gb. Every unit is a power of 1024."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, as in 512M or 2G")
    return int(float(found[1]) * _SIZE_UNITS[found[2]])


def one_or_each(parse: Callable[[str], Sequence[Any]]) -> Callable[[str], Any]:
    """A lone value serves every axis."""

    def parsed(text: str) -> Any:
        found = parse(text)
        return found[0] if len(found) == 1 else tuple(found)

    return parsed


def padding(text: str) -> Any:
    """A name, or for each axis a width or before:after."""
    if text.strip().replace("_", "").isalpha():
        return text.strip().lower()
    widths = [integers(part.replace(":", ",")) for part in re.split(_BETWEEN_AXES, text.strip())]
    if len(widths) == 1 == len(widths[0]):
        return widths[0][0]
    # Spelling out each pair keeps 1x2 from being read as one axis's before and after.
    return tuple(pair * 2 if len(pair) == 1 else pair for pair in widths)


def operation(text: str) -> str:
    return {"mean": "avg", "average": "avg"}.get(text.lower(), text.lower())


def number(text: str) -> int | float:
    return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)


def number_or_word(text: str) -> int | float | str:
    with contextlib.suppress(ValueError):
        return number(text)
    return text


def element_type(text: str) -> np.dtype[Any]:
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        dtype = np.dtype(text)
        # ml_dtypes' types would be saved as raw bytes that nothing reads back.
        if dtype.kind in "biuf" and dtype.type.__module__ == "numpy":
            return dtype
    raise argparse.ArgumentTypeError(f"{text!r} is not a type that files can hold, such as uint8 or float32")
