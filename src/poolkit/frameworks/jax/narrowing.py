"""Without `jax_enable_x64`, JAX has no 64-bit types, so problems use their 32-bit counterparts."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from poolkit.spec import dtypes
from poolkit.spec.dtypes import INT32, DType
from poolkit.spec.problem import ArraySpec, Problem

NARROWER = {dtypes.FLOAT64: dtypes.FLOAT32, dtypes.INT64: INT32, dtypes.UINT64: dtypes.UINT32}
_WAY_OUT = 'Turn on 64-bit types with jax.config.update("jax_enable_x64", True).'


@functools.lru_cache(maxsize=1024)
def narrowed(problem: Problem) -> Problem:
    first = next(iter(problem.inputs.values()))
    if "indices" in problem.outputs and math.prod(first.shape) > INT32.highest:
        raise ValueError(f"indices into an array of shape {first.shape} may not fit int32. {_WAY_OUT}")
    narrow: Problem = _with_narrow_dtypes(problem)
    result, fill = next(iter(narrow.outputs.values())).dtype, getattr(problem, "fill", None)
    if isinstance(fill, int) and not result.lowest <= fill <= result.highest:
        raise ValueError(f"fill={fill} does not fit the result's type, {result}. {_WAY_OUT}")
    return narrow


def _with_narrow_dtypes(value: Any) -> Any:
    if isinstance(value, DType):
        return NARROWER.get(value, value)
    if isinstance(value, ArraySpec):
        return ArraySpec(value.shape, _with_narrow_dtypes(value.dtype))
    if isinstance(value, tuple):
        return tuple(map(_with_narrow_dtypes, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{n: _with_narrow_dtypes(getattr(value, n)) for n in names})
    return value


def narrowed_array(array: Any, name: str, is_data: bool) -> Any:
    """Ids, offsets and masks saturate: wrapping round could make a bad id good, or a mask zero."""
    if array.dtype.itemsize < 8:
        return array
    dtype = NARROWER[dtypes.dtype_of(array.dtype)]
    if dtype.is_float:
        return array.astype(dtype.numpy)
    clipped = array.clip(dtype.lowest, dtype.highest)
    if is_data and isinstance(array, np.ndarray) and (clipped != array).any():
        raise ValueError(f"{name} holds {array[clipped != array][0]}, which {dtype} cannot. {_WAY_OUT}")
    narrow = clipped.astype(dtype.numpy)
    return np.asarray(narrow) if isinstance(narrow, np.generic) else narrow  # `clip` unwraps a 0-d array
