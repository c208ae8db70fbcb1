"""The errors for bad ids and offsets. Kernels only notice that there is one; this finds it and words it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.spec.index_map import Ids, IndexMap


def check_links(index_map: IndexMap, arrays: Mapping[str, NDArray[Any]], first: int = 0) -> None:
    """Raise for the first bad offset or id, if any. `arrays` holds `index_map.inputs`, in host memory.

    The ids may be a block that begins at `first` along their first axis.
    """
    if "offsets" in index_map.inputs:
        for position in np.ndindex(index_map.batch):
            _check_offsets(arrays["offsets"][position], index_map.count)
    for end in (index_map.source, index_map.target):
        if isinstance(end, Ids) and end.invalid != "skip":
            _check_ids(arrays[end.name], end, first)


def named_rows(ids: NDArray[Any], end: Ids) -> NDArray[Any]:
    """The row that each id stands for, or -1 for none."""
    rows = ids.astype(np.int64)  # an unsigned id that turns negative was out of range, and still is
    if end.invalid == "wrap":
        rows[rows < 0] += end.rows
    return np.where((rows >= 0) & (rows < end.rows) & (rows != end.ignored), rows, -1)


def _check_offsets(offsets: NDArray[Any], count: int) -> None:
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
