"""Data types, named as in NumPy and ml_dtypes."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from poolkit.system.critical import import_module


@functools.cache
def _dtype(name: str) -> np.dtype[Any]:
    is_numpys = not name.startswith(("bfloat", "float8"))
    dtype: np.dtype[Any] = np.dtype(name if is_numpys else getattr(import_module("ml_dtypes"), name))
    return dtype


@dataclass(frozen=True, repr=False)
class DType:
    name: str
    family: Literal["float", "signed", "unsigned", "bool"]
    size: int  # bytes
    mantissa: int = 0  # stored fraction bits of a float

    def __repr__(self) -> str:
        return self.name

    @property  # not `cached_property`, whose lock in Python 3.11 a forked child could inherit held
    def numpy(self) -> np.dtype[Any]:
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


FLOAT64 = DType("float64", "float", 8, 52)
FLOAT32 = DType("float32", "float", 4, 23)
FLOAT16 = DType("float16", "float", 2, 10)
BFLOAT16 = DType("bfloat16", "float", 2, 7)
FLOAT8_E4M3 = DType("float8_e4m3fn", "float", 1, 3)
FLOAT8_E5M2 = DType("float8_e5m2", "float", 1, 2)
INT8, INT16, INT32, INT64 = (DType(f"int{8 * size}", "signed", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * size}", "unsigned", size) for size in (1, 2, 4, 8))
BOOL = DType("bool", "bool", 1)

DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(FLOAT64, FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2),
        *(INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, BOOL),
    )
}


def dtype_of(dtype: Any, argument: str = "dtype") -> DType:
    """The dtype for any spelling of it: NumPy's, PyTorch's, JAX's or a name."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, np.dtype):
        name = _name_of(dtype)
    elif (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = repr(dtype)
    if name not in DTYPES:
        raise TypeError(f"{argument} has the unsupported type {name}. Use one of: {', '.join(DTYPES)}.")
    return DTYPES[name]


@functools.lru_cache(maxsize=64)  # NumPy builds `dtype.name` in Python, at over a microsecond a time
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


def sum_dtype(source: DType) -> DType:
    """The default type of a sum."""
    if source.is_float:
        return source
    return UINT64 if source.family == "unsigned" else INT64


def mean_dtype(source: DType) -> DType:
    """The default type of an average, a norm or a gradient."""
    if source.is_float:
        return source
    return FLOAT32 if source.size <= 2 else FLOAT64


def derivative_dtype(dtype: DType, seed: DType) -> DType:
    """The type of a derivative that lines up with an array of `dtype`."""
    return dtype if dtype.is_float else mean_dtype(seed)


def work_dtype(*dtypes: DType) -> DType:
    """The float type that arithmetic between these types runs in."""
    return FLOAT64 if any(mean_dtype(dtype) == FLOAT64 for dtype in dtypes) else FLOAT32


def argmax_dtype(taps: int) -> DType:
    """The smallest unsigned type that numbers `taps` taps and keeps its largest value for none."""
    return next(dtype for dtype in (UINT8, UINT16, UINT32, UINT64) if taps <= dtype.highest)
