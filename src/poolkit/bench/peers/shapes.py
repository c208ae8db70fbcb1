"""Erosions and dilations by disks, and moving variances, in other libraries. Borders are free of charge."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from poolkit.bench.peers import Options
from poolkit.bench.trial import Skipped, Trial
from poolkit.bench.workloads.base import Array, Arrays
from poolkit.bench.workloads.filters import Filter

_MOST_TAPS = 1.5e9  # that SciPy may visit one by one: about three seconds


def _require_series(work: Filter) -> None:
    if work.disk or not work.is_series:
        raise Skipped("moves a window along one axis")


def _spread(work: Filter, mean: Array, mean_square: Array) -> Array:
    """In place. It is the usual recipe, though it loses digits far from zero."""
    np.subtract(mean_square, np.square(mean, out=mean), out=mean)
    return mean if work.op == "var" else np.sqrt(np.maximum(mean, 0, out=mean), out=mean)


def opencv(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import cv2

    x = arrays["x"]
    if work.disk:
        apply = cv2.dilate if work.op == "max" else cv2.erode
        yield Trial(apply.__name__, partial(apply, x, work.footprint.astype(np.uint8)))
        return
    image, size = np.atleast_2d(x), (1, *work.window)[:-3:-1]
    anchor = (0, *work.before)[:-3:-1]

    def call() -> Array:
        mean = cv2.blur(image, size, anchor=anchor)
        mean_square = cv2.sqrBoxFilter(image, -1, size, anchor=anchor)
        return _spread(work, mean, mean_square).reshape(x.shape)

    yield Trial("blur and sqrBoxFilter", call, interior_only=True)


def diplib(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import diplib

    image = diplib.Image(arrays["x"], None)
    if work.disk:
        name, element = "Dilation" if work.op == "max" else "Erosion", diplib.Image(work.footprint, None)
        yield Trial(name, partial(getattr(diplib, name), image, diplib.SE(element)), np.asarray)
        return
    count = math.prod(work.window)

    def read(unbiased: Any) -> Array:
        variance = work.delayed(unbiased) * ((count - 1) / count)
        return variance if work.op == "var" else np.sqrt(variance)

    kernel = diplib.Kernel(list(work.window[::-1]), "rectangular")
    yield Trial("VarianceFilter", partial(diplib.VarianceFilter, image, kernel), read, interior_only=True)


def scipy(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    from scipy import ndimage

    x = arrays["x"]
    if work.disk:
        options.require_patience(work.taps, _MOST_TAPS)
        apply = ndimage.maximum_filter if work.op == "max" else ndimage.minimum_filter
        yield Trial(apply.__name__, partial(apply, x, footprint=work.footprint, mode="nearest"))
        return

    def call() -> Array:
        return _spread(work, *(ndimage.uniform_filter(each, work.window) for each in (x, x * x)))

    yield Trial("uniform_filter", call, work.delayed, interior_only=True)


def bottleneck(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import bottleneck

    _require_series(work)
    name = f"move_{work.op}"
    yield Trial(name, partial(getattr(bottleneck, name), arrays["x"], work.window[-1], 1))


def numbagg(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    _require_series(work)
    import numbagg

    name, length = f"move_{work.op}", work.window[-1]
    biased = partial(np.multiply, ((length - 1) / length) ** (0.5 if work.op == "std" else 1))
    yield Trial(name, partial(getattr(numbagg, name), arrays["x"], window=length), biased, interior_only=True)


def polars(work: Filter, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import polars

    _require_series(work)
    name = f"rolling_{work.op}"
    rolling = getattr(polars.Series(arrays["x"]), name)
    yield Trial(
        name, partial(rolling, work.window[-1], min_samples=1, ddof=0), lambda found: found.to_numpy()
    )
