"""Every window written out as a list of the elements that it reads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from poolkit.spec.axis import Axis
from poolkit.spec.geometry import Geometry
from poolkit.spec.sizes import ceil_div

Integers = NDArray[np.int64]
BLOCK = 2**18  # taps written out at a time


class Taps(NamedTuple):
    """Some windows, one a row, each with its taps in row-major order."""

    cells: Integers  # the element that a tap reads, flat within the pooled axes
    numbers: Integers  # a tap's number within its window
    present: NDArray[np.bool_]
    constant: NDArray[np.bool_]  # present taps on constant padding, whose cells mean nothing
    padded: Integers  # for each window: its taps on the data or the declared padding
    whole: Integers  # for each window: all its taps


def blocks(geometry: Geometry, rows: int) -> Iterator[tuple[slice, slice, Taps]]:
    """Ranges of rows and of outputs that cover the result (see `as_rows`), with the taps of those outputs."""
    is_shaped = geometry.footprint is not None
    listed = geometry.taps if is_shaped else math.prod(map(_most_listed, geometry.windows))
    outputs = math.prod(axis.outputs for axis in geometry.windows)
    step = max(1, BLOCK // listed)
    for first in range(0, outputs if rows else 0, step):
        numbers = np.arange(first, min(first + step, outputs))
        taps = _window_taps(geometry.windows, numbers, in_full=is_shaped)
        taps = _within_footprint(geometry, numbers, taps) if is_shaped else taps
        row_step = max(1, BLOCK // taps.cells.size)
        for row in range(0, rows, row_step):
            yield slice(row, row + row_step), slice(first, first + step), taps


def as_rows(array: NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
    """A matrix with `axes` flattened along its rows, and a row for each place on the other axes."""
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    split = array.ndim - len(axes)
    return moved.reshape(math.prod(moved.shape[:split]), math.prod(moved.shape[split:]))


def write_rows(array: NDArray[Any], axes: tuple[int, ...], rows: NDArray[Any]) -> None:
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    moved[...] = rows.reshape(moved.shape)


def _within_footprint(geometry: Geometry, outputs: Integers, taps: Taps) -> Taps:
    assert geometry.footprint
    kept = np.frombuffer(geometry.footprint.cells, np.uint8) != 0
    filled = tuple(replace(axis, edge="constant") for axis in geometry.windows)
    padded = _window_taps(filled, outputs, in_full=True).present[:, kept].sum(-1)
    listed = taps.cells[:, kept], taps.numbers[:, kept], taps.present[:, kept], taps.constant[:, kept]
    return Taps(*listed, padded, np.full(len(outputs), kept.sum()))


def _window_taps(axes: tuple[Axis, ...], outputs: Integers, *, in_full: bool) -> Taps:
    count = len(outputs)
    zeros, ones = np.zeros((count, 1), np.int64), np.ones(count, np.int64)
    taps = Taps(zeros, zeros, zeros == 0, zeros != 0, ones, ones)
    places = np.unravel_index(outputs, [axis.outputs for axis in axes]) if axes else ()
    for axis, place in zip(axes, places, strict=True):
        along = _axis_taps(axis, place, in_full)
        taps = Taps(
            (taps.cells[:, :, None] * axis.size + along.cells[:, None]).reshape(count, -1),
            (taps.numbers[:, :, None] * axis.window + along.numbers[:, None]).reshape(count, -1),
            (taps.present[:, :, None] & along.present[:, None]).reshape(count, -1),
            (taps.constant[:, :, None] | along.constant[:, None]).reshape(count, -1),
            taps.padded * along.padded,
            taps.whole * along.whole,
        )
    return taps._replace(constant=taps.constant & taps.present)


def _most_listed(axis: Axis) -> int:
    """Empty padding is not listed in full, since it can be far wider than the data."""
    return max(1, min(axis.window, axis.size)) if axis.edge == "omit" else axis.window


def _axis_taps(axis: Axis, outputs: Integers, in_full: bool) -> Taps:
    if axis.adaptive:
        starts = outputs * axis.size // axis.outputs
        whole = ceil_div((outputs + 1) * axis.size, axis.outputs) - starts
    else:
        starts = outputs * axis.stride - axis.before
        whole = np.full(len(outputs), axis.window)
    padded = np.clip(ceil_div(axis.size + axis.after - starts, axis.dilation), 0, whole)
    skipped = np.maximum(ceil_div(-starts, axis.dilation), 0) * (axis.edge == "omit" and not in_full)
    numbers = skipped[:, None] + np.arange(axis.window if in_full else _most_listed(axis))
    positions = starts[:, None] + numbers * axis.dilation
    on_data = (numbers < whole[:, None]) & (positions >= 0) & (positions < axis.size)
    present = on_data if axis.edge == "omit" else numbers < padded[:, None]
    cells = (
        np.where(on_data, positions, 0) if axis.edge in ("omit", "constant") else _repeated(axis, positions)
    )
    return Taps(cells, numbers, present, ~on_data & (axis.edge == "constant"), padded, whole)


def _repeated(axis: Axis, positions: Integers) -> Integers:
    """The elements that positions off the data stand for."""
    cells = np.arange(axis.size)
    if axis.edge == "nearest":
        return cells.take(positions, mode="clip")
    return_trip = {"wrap": cells[:0], "reflect": cells[::-1], "mirror": cells[-2:0:-1]}[axis.edge]
    cycle = np.concatenate([cells, return_trip])
    return cycle[positions % len(cycle)]
