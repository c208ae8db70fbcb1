"""The arithmetic that a framework with derivatives lends to functions that are made of several problems."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from poolkit.spec.dtypes import DType


class Elementwise(NamedTuple):
    """A framework's module has one as `elementwise`, or none. Its arrays bring the operators."""

    exp: Callable[[Any], Any]
    cast: Callable[[Any, DType], Any]
    detach: Callable[[Any], Any]
