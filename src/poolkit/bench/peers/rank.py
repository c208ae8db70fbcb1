"""Medians, quantiles and modes in other libraries. Each treats the border in its own way, free of charge."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from poolkit.bench.peers import Options
from poolkit.bench.trial import Skipped, Trial, without_warm_up
from poolkit.bench.workloads.base import Array, Arrays
from poolkit.bench.workloads.filters import Filter

_MOST_TAPS = 1.5e8  # that a library may visit one by one: about two seconds


def _require_complete(work: Filter) -> None:
    if work.op == "mode":
        raise Skipped("has no mode")
    if work.nan:
        raise Skipped("cannot leave NaN out")


def _windows(work: Filter, x: Array) -> Array:
    """Every window, along new last axes, with NaN as padding."""
    widths = [(before, k - 1 - before) for before, k in zip(work.before, work.window, strict=True)]
    return sliding_window_view(np.pad(x, widths, constant_values=np.nan), work.window)


def opencv(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import cv2

    _require_complete(work)
    side = work.window[0]
    if work.op != "median" or work.window != (side, side):
        raise Skipped("has only medians of squares")
    if side > 5 and work.dtype != "uint8":
        raise Skipped("takes only uint8 above 5x5")
    yield Trial("medianBlur", partial(cv2.medianBlur, arrays["x"], side), interior_only=True)


def diplib(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import diplib

    _require_complete(work)
    if work.q * (math.prod(work.window) - 1) % 1:
        raise Skipped("does not interpolate")
    kernel = diplib.Kernel(list(work.window[::-1]), "rectangular")
    call = partial(diplib.PercentileFilter, diplib.Image(arrays["x"], None), 100 * work.q, kernel)
    yield without_warm_up("PercentileFilter", call, work.delayed, interior_only=True)


def scipy(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    from scipy import ndimage

    _require_complete(work)
    if not work.is_series:
        options.require_patience(work.taps, _MOST_TAPS)
    x, (rank, fraction) = arrays["x"], divmod(work.q * (math.prod(work.window) - 1), 1)

    def ranked(rank: float) -> Any:
        if x.ndim == 1 or not work.is_series:
            return ndimage.rank_filter(x, int(rank), work.window)
        result = np.empty_like(x)
        for row, into in zip(x, result, strict=True):  # only a 1-D array gets the method with heaps
            ndimage.rank_filter(row, int(rank), work.window[-1], output=into)
        return result

    def call() -> Any:
        return ranked(rank) * (1 - fraction) + ranked(rank + 1) * fraction if fraction else ranked(rank)

    yield without_warm_up("rank_filter", call, work.delayed, interior_only=True)


def bottleneck(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import bottleneck

    x, length = arrays["x"], work.window[-1]
    if work.op != "median" or not (work.is_series or work.nan):
        raise Skipped("moves only a median, along one axis")
    if work.is_series:
        read = partial(np.roll, shift=work.before[-1] + 1 - length, axis=-1)
        yield Trial("move_median", partial(bottleneck.move_median, x, length, 1), read, interior_only=True)
        return

    def row_by_row() -> Array:
        return np.stack([bottleneck.nanmedian(row.reshape(len(row), -1), 1) for row in _windows(work, x)])

    yield without_warm_up("nanmedian of each window", row_by_row)


def numbagg(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    if work.op == "mode" or not work.nan:
        raise Skipped("has no moving median")
    options.require_patience(work.taps, _MOST_TAPS)
    import numbagg

    def row_by_row() -> Array:
        return np.stack(
            [numbagg.nanquantile(row, work.q, axis=(1, 2)) for row in _windows(work, arrays["x"])]
        )

    yield Trial("nanquantile of each window", row_by_row)


def polars(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import polars

    _require_complete(work)
    if not work.is_series:
        raise Skipped("has only series")
    # A column a series, so that Polars shares them among its threads.
    frame = polars.DataFrame(list(arrays["x"].reshape(-1, work.shape[-1])))
    rolling = polars.all().rolling_quantile(
        work.q, "linear", work.window[-1], min_samples=1, center=work.padding == "same"
    )
    yield Trial(
        "rolling_quantile",
        partial(frame.select, rolling),
        lambda found: found.to_numpy().T.reshape(work.shape),
    )


def tinybrain(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import tinybrain

    if work.op != "mode":
        raise Skipped("has only modes and means")
    x = arrays["x"]

    def read(levels: list[Array]) -> Array:
        # It settles ties in its own way: any label that is as frequent as the smallest mode stands for that.
        found = levels[0].T
        blocks = sliding_window_view(x, work.window)[(slice(None, None, work.stride),) * x.ndim]
        result = found.copy()
        for position in work.expected(arrays)[0].values:
            labels, counts = np.unique(blocks[position], return_counts=True)
            if found[position] in (modes := labels[counts == counts.max()]):
                result[position] = modes[0]
        return result

    # It wants Fortran's order.
    yield Trial("downsample_segmentation", partial(tinybrain.downsample_segmentation, x.T, work.window), read)
