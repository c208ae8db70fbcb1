"""The errors for bad ids, offsets and indices. Kernels only notice one; this finds it and words it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from poolkit.spec.index_map import Ids, IndexMap
from poolkit.spec.problem import Problem
from poolkit.spec.table import TableProblem
from poolkit.spec.unpool import Placement


def raise_for_bad_indices(problem: Problem, read: Callable[[str], NDArray[Any]]) -> NoReturn:
    """After a program has reported one. `read` gives an input, by its name, in host memory."""
    if isinstance(problem, TableProblem):
        check_links(problem.index_map, {name: read(name) for name in problem.index_map.inputs})
    elif isinstance(problem, Placement):
        check_indices(problem, read("indices"))
    raise IndexError("an id, offset or index was bad, and then changed during the call. Pass a copy of it.")


def check_indices(problem: Placement, indices: NDArray[Any]) -> None:
    """Raise for the first bad index in row-major order, if there is one."""
    cells = math.prod(problem.size)
    if indices.size and not -1 <= int(indices.min()) <= int(indices.max()) < cells:
        is_bad = (indices.astype(np.uint64) >= cells) & ((indices >= 0) | (indices + 1 != 0))
        position = tuple(map(int, np.unravel_index(is_bad.argmax(), indices.shape)))
        raise IndexError(
            f"unpool: indices holds {indices[position]} at position {position}, but size {problem.size} has "
            f"{cells} cells. Pass the size of the array that was pooled; -1 places nothing."
        )


def check_links(index_map: IndexMap, arrays: Mapping[str, NDArray[Any]], first: int = 0) -> None:
    """Raise for the first bad offset or id, if any. `arrays` holds `index_map.inputs`, in host memory.

    The ids may be a block that begins at `first` along their first axis.
    """
    if "offsets" in index_map.inputs:
        for position in np.ndindex(index_map.batch):
            offsets, count = arrays["offsets"][position], index_map.count
            check_offsets(np.append(offsets, count) if index_map.is_open_ended else offsets, count)
    for end in (index_map.source, index_map.target):
        if isinstance(end, Ids) and end.invalid != "skip":
            _check_ids(arrays[end.name], end, first)


def named_rows(ids: NDArray[Any], end: Ids) -> NDArray[Any]:
    """The row that each id stands for, or -1 for none."""
    rows = ids.astype(np.int64)  # an unsigned id that turns negative was out of range, and still is
    if end.invalid == "wrap":
        rows[rows < 0] += end.rows
    return np.where((rows >= 0) & (rows < end.rows) & (rows != end.ignored), rows, -1)


def check_offsets(offsets: NDArray[Any], count: int) -> None:
    falls = np.flatnonzero(offsets[1:] < offsets[:-1])
    if offsets[0] != 0:
        fault = f"offsets[0] is {offsets[0]}"
    elif falls.size:
        at = falls[0]
        fault = f"offsets[{at}] is {offsets[at]} but offsets[{at + 1}] is {offsets[at + 1]}"
    elif int(offsets[-1]) != count:
        fault = f"offsets[{len(offsets) - 1}], the last, is {offsets[-1]}"
    else:
        return
    raise ValueError(
        f"{fault}. Give one offset more than there are bags: starting at 0, never falling, "
        f"and ending at the number of ids, {count}."
    )


def _check_ids(ids: NDArray[Any], end: Ids, first: int) -> None:
    lowest = -end.rows if end.invalid == "wrap" else 0
    bad = (ids < lowest) | (ids >= end.rows)
    if not bad.any():
        return
    position = np.unravel_index(np.argmax(bad), ids.shape)
    shown = [str(at + first * (axis == 0)) for axis, at in enumerate(position)]
    name = f"{end.name}[{', '.join(shown)}]" if position else end.name
    other = 'invalid="wrap" to count negative ones from the end'
    if end.invalid == "wrap":
        other = 'invalid="raise" to refuse negative ones too'
    raise IndexError(
        f"{name} is {ids[position]}, outside [{lowest}, {end.rows}) for {end.rows} rows. "
        f'Pass invalid="skip" to leave such ids out, or {other}.'
    )
