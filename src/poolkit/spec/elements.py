"""Element types, named as in NumPy and ml_dtypes."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from poolkit.critical import import_module


@functools.cache
def _dtype(name: str) -> np.dtype[Any]:
    is_numpys = not name.startswith(("bfloat", "float8"))
    dtype: np.dtype[Any] = np.dtype(name if is_numpys else getattr(import_module("ml_dtypes"), name))
    return dtype


@dataclass(frozen=True, repr=False)
class Element:
    name: str
    family: Literal["float", "signed", "unsigned", "bool"]
    size: int  # bytes
    mantissa: int = 0  # stored fraction bits of a float

    def __repr__(self) -> str:
        return self.name

    @property  # not `cached_property`, whose lock in Python 3.11 a forked child could inherit held
    def dtype(self) -> np.dtype[Any]:
        return _dtype(self.name)

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def is_float(self) -> bool:
        return self.family == "float"

    @property
    def is_narrow_float(self) -> bool:
        return self.is_float and self.size < 4

    @property
    def has_infinity(self) -> bool:
        return self.is_float and self.name != "float8_e4m3fn"

    @property
    def highest(self) -> float:
        """The largest finite value; an `int` for integers."""
        if self.name == "float8_e4m3fn":
            return 448.0
        if self.is_float:
            return math.ldexp(2 - 2.0**-self.mantissa, (1 << (self.bits - self.mantissa - 2)) - 1)
        return 1 if self.family == "bool" else (1 << (self.bits - (self.family == "signed"))) - 1

    @property
    def lowest(self) -> float:
        """The smallest finite value; an `int` for integers."""
        if self.is_float:
            return -self.highest
        return -self.highest - 1 if self.family == "signed" else 0

    def extreme(self, *, high: bool) -> float:
        """The far end of the type: infinite if it has an infinity."""
        if self.has_infinity:
            return math.inf if high else -math.inf
        return self.highest if high else self.lowest


FLOAT64 = Element("float64", "float", 8, 52)
FLOAT32 = Element("float32", "float", 4, 23)
FLOAT16 = Element("float16", "float", 2, 10)
BFLOAT16 = Element("bfloat16", "float", 2, 7)
FLOAT8_E4M3 = Element("float8_e4m3fn", "float", 1, 3)
FLOAT8_E5M2 = Element("float8_e5m2", "float", 1, 2)
INT8, INT16, INT32, INT64 = (Element(f"int{8 * size}", "signed", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (Element(f"uint{8 * size}", "unsigned", size) for size in (1, 2, 4, 8))
BOOL = Element("bool", "bool", 1)

ELEMENTS = {
    element.name: element
    for element in (
        *(FLOAT64, FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2),
        *(INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, BOOL),
    )
}


def element_of(dtype: Any, argument: str = "dtype") -> Element:
    """The element type for any spelling of it: NumPy's, PyTorch's, JAX's or a name."""
    if isinstance(dtype, Element):
        return dtype
    if isinstance(dtype, np.dtype):
        name = _name_of(dtype)
    elif (name := str(dtype).removeprefix("torch.")) not in ELEMENTS:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = repr(dtype)
    if name not in ELEMENTS:
        raise TypeError(f"{argument} has the unsupported type {name}. Use one of: {', '.join(ELEMENTS)}.")
    return ELEMENTS[name]


@functools.lru_cache(maxsize=64)  # NumPy builds `dtype.name` in Python, at over a microsecond a time
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


def sum_element(source: Element) -> Element:
    """The default type of a sum."""
    if source.is_float:
        return source
    return UINT64 if source.family == "unsigned" else INT64


def mean_element(source: Element) -> Element:
    """The default type of an average, a norm or a gradient."""
    if source.is_float:
        return source
    return FLOAT32 if source.size <= 2 else FLOAT64


def work_element(*elements: Element) -> Element:
    """The float type that arithmetic between these types runs in."""
    return FLOAT64 if any(mean_element(element) == FLOAT64 for element in elements) else FLOAT32


def code_element(taps: int) -> Element:
    """The smallest unsigned type that numbers `taps` taps and keeps its largest value for none."""
    return next(element for element in (UINT8, UINT16, UINT32, UINT64) if taps <= element.highest)
