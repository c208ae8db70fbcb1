"""`where` and masked arrays, as the inputs of a table problem."""

from __future__ import annotations

from typing import Any

import numpy as np

from poolkit.api.coercion import as_zero_filled, has_masked_chunks, is_masked, lazy_masks, spec_of
from poolkit.api.pool_checks import checked_where
from poolkit.spec.problem import Shape
from poolkit.spec.table import MaskOrDivisor


def split_mask(array: Any) -> tuple[Any, Any]:
    """The data, and a mask of the same shape or None. Neither is copied, since ids may name few rows."""
    if has_masked_chunks(array):
        return lazy_masks().getdata(array), lazy_masks().getmaskarray(array)
    if is_masked(array):
        return np.asarray(array), np.broadcast_to(np.ma.getmask(array), array.shape)
    return array, None


def masks_of(table: Any, hidden: Any, where: Any) -> dict[MaskOrDivisor, Any]:
    """The factors that leave elements of a table out, each with its array."""
    shape = tuple(table.shape)
    arrays = {
        "hidden": hidden,
        "where": None if where is None else _spread(checked_where(where, shape), shape),
    }
    return {
        MaskOrDivisor(name, "source", spec_of(array, name).dtype): array
        for name, array in arrays.items()
        if array is not None
    }


def without_segments(segments: Any, where: Any, shape: Shape, axis: int) -> tuple[Any, Any]:
    """Masked segments as plain ones, and a `where` that leaves out the rows under their mask."""
    shown = ~split_mask(segments)[1][(..., *[None] * (len(shape) - axis - segments.ndim))]
    if where is not None:
        shown = shown & (checked_where(where, shape) != 0)
    return as_zero_filled(segments, "segments"), shown


def _spread(where: Any, shape: Shape) -> Any:
    if tuple(where.shape) == shape:
        return where
    if hasattr(where, "broadcast_to"):  # PyTorch
        return where.broadcast_to(shape)
    if hasattr(where, "__array_function__"):  # NumPy, CuPy and Dask
        return np.broadcast_to(where, shape)
    if hasattr(where, "__array_namespace__"):  # JAX
        return where.__array_namespace__().broadcast_to(where, shape)
    raise ValueError(
        f"where has shape {where.shape}, and its kind cannot broadcast. Give it the shape {shape}."
    )
