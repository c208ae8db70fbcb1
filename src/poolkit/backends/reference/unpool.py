"""Unpooling and its gradient."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.bad_indices import check_indices
from poolkit.backends.reference.rounding import rounded, summable
from poolkit.backends.reference.taps import as_rows, write_rows
from poolkit.spec.unpool import Placement, Unpool, UnpoolGradient


def unpool(problem: Unpool, arrays: Mapping[str, NDArray[Any]]) -> None:
    placed, cells = _placements(problem, arrays["indices"])
    values = as_rows(arrays["values"], problem.axes).ravel()[placed]
    if problem.reduce == "sum":
        values = summable(values)
        full = np.zeros(arrays["full"].size, values.dtype)
        np.add.at(full, cells, values)
        full = rounded(full, problem.dtype)
    else:
        full = np.zeros(arrays["full"].size, values.dtype)
        full[cells] = values
    write_rows(arrays["full"], problem.axes, full)


def gradient(problem: UnpoolGradient, arrays: Mapping[str, NDArray[Any]]) -> None:
    placed, cells = _placements(problem, arrays["indices"])
    values = np.zeros(arrays["values"].size, problem.dtype.numpy)
    values[placed] = as_rows(arrays["full"], problem.axes).ravel()[cells]
    write_rows(arrays["values"], problem.axes, values)


def _placements(problem: Placement, indices: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The values that are placed and the cells that they go to, both flat within `as_rows`."""
    check_indices(problem, indices)
    rows = as_rows(indices, problem.axes).astype(np.int64)
    placed = np.flatnonzero(rows >= 0)
    cells = (rows + np.arange(len(rows))[:, None] * math.prod(problem.size)).ravel()[placed]
    if problem.reduce == "sum":
        return placed, cells
    distinct, last = np.unique(cells[::-1], return_index=True)
    return placed[::-1][last], distinct
