"""Arguments as arrays. A mask is honoured; any other meaning that a bare array would lose is refused."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from poolkit.arrays.device import adopt_foreign
from poolkit.dispatch.frameworks import framework_of_type
from poolkit.frameworks.labelled import library_of
from poolkit.spec.dtypes import dtype_of
from poolkit.spec.problem import ArraySpec

_NUMBERS = frozenset({int, float, bool})


def as_maskable(value: Any, argument: str) -> Any:
    """A framework's array as it is; anything else as a NumPy array, which is masked if it has a mask."""
    if type(value) is np.ndarray or framework_of_type(type(value)):  # type: ignore[arg-type]
        return value
    _refuse_lost_meaning(value, argument)
    if isinstance(value, list | tuple):
        return _stacked(value, argument)
    if adopted := adopt_foreign(value):
        return adopted
    data, mask = _data_and_mask(value)
    # A file's variable or a column always has a mask, which matters only if it hides something.
    if mask is None or not (is_masked(value) or mask.any()):
        return data
    return np.ma.MaskedArray(data, mask)


def as_array(value: Any, argument: str) -> Any:
    array = as_maskable(value, argument)
    if is_masked(array):
        raise TypeError(
            f"{argument} is a masked array, and its mask would be lost. Use its filled(...) method first."
        )
    return array


def as_zero_filled(value: Any, argument: str) -> Any:
    """As `as_array`, for an argument in which zero means nothing, as a masked entry does."""
    array = as_maskable(value, argument)
    if has_masked_chunks(array):
        return lazy_masks().filled(array, 0)
    return array.filled(0) if is_masked(array) else array


def as_out(out: Any, argument: str = "out") -> Any:
    """An array to write to, which a list cannot be."""
    if type(out) is np.ndarray or framework_of_type(type(out)):  # type: ignore[arg-type]
        return out
    _refuse_lost_meaning(out, argument)
    if isinstance(out, np.ndarray):
        return out
    if adopted := adopt_foreign(out):
        return adopted
    raise TypeError(f"{argument} must be an array that can be written to, not a {type(out).__name__}.")


def is_masked(array: Any) -> bool:
    return isinstance(array, np.ndarray) and hasattr(array, "mask")  # without importing numpy.ma


def has_masked_chunks(array: Any) -> bool:
    return hasattr(type(array), "__dask_graph__") and is_masked(getattr(array, "_meta", None))


def lazy_masks() -> Any:
    """Dask's counterpart of `numpy.ma`. A Dask array has brought it in already."""
    return sys.modules["dask.array"].ma


def spec_of(array: Any, argument: str) -> ArraySpec:
    return ArraySpec(tuple(array.shape), dtype_of(array.dtype, argument))


def _refuse_lost_meaning(value: Any, argument: str) -> None:
    kind = type(value)
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    if any(base.__module__.startswith("xarray.") for base in kind.__mro__):
        raise TypeError(
            f"{argument} is a labelled array ({name}), and its labels would be lost. Pass its .data, or make "
            "the first argument a DataArray."
        )
    if hasattr(kind, "nnz") or hasattr(kind, "todense"):
        raise TypeError(f"{argument} is a sparse array ({name}). Pass a dense one, such as its todense().")
    if hasattr(kind, "columns"):  # a table's attributes are its columns, whatever their names
        return
    for unit in (getattr(value, "unit", None), getattr(value, "units", None)):
        # Text, as in a netCDF variable, only describes bare numbers: no arithmetic converts by it.
        if unit is not None and not isinstance(unit, str | bytes):
            raise TypeError(
                f"{argument} has the unit '{unit}' ({name}), which would be lost. Pass bare numbers in one "
                "unit, as to_value(unit) or m_as(unit) gives them, and put the unit back on the result."
            )


def _data_and_mask(value: Any) -> tuple[Any, Any]:
    if library := library_of(value):  # pandas, whose NA is a mask
        value = library.bare(value)
    if hasattr(value, "is_null") and hasattr(value, "filter"):  # a column of Arrow or Polars
        nulls = np.asarray(value.is_null())
        if nulls.any():
            present = np.asarray(value.filter(~nulls))  # converted with its nulls, it would change type
            data = np.zeros(nulls.shape + present.shape[1:], present.dtype)
            data[~nulls] = present
            return data, np.broadcast_to(nulls, data.T.shape).T
    array = np.asanyarray(value)  # `__array__` may give a masked array, as netCDF4's does
    mask = getattr(array if is_masked(array) else value, "mask", None)
    is_mask = isinstance(mask, np.ndarray | np.bool_) and mask.shape in ((), array.shape)
    return np.asarray(array), mask if is_mask else None


def _stacked(rows: Any, argument: str) -> Any:
    """NumPy would take the bare data of each array in a list."""
    if not _holds_arrays(rows):
        return _joined(rows, argument)
    rows = [row if type(row) in _NUMBERS else as_maskable(row, argument) for row in rows]
    data = _joined([np.asarray(row) if is_masked(row) else row for row in rows], argument)
    if not any(map(is_masked, rows)):
        return data
    masks = [np.ma.getmaskarray(row) if is_masked(row) else np.zeros(data.shape[1:], bool) for row in rows]
    return np.ma.MaskedArray(data, np.array(masks))


def _holds_arrays(rows: Any) -> bool:
    kinds = set(map(type, rows)) - _NUMBERS
    if kinds <= {list, tuple}:
        return bool(kinds) and any(_holds_arrays(row) for row in rows if type(row) in kinds)
    return not all(kind is np.ndarray or issubclass(kind, np.generic) for kind in kinds)


def _joined(rows: Any, argument: str) -> Any:
    try:
        return np.asarray(rows)
    except ValueError as error:
        raise ValueError(f"{argument} is not an array. Give its rows one length. ({error})") from error
