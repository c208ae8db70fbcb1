"""The image and signal libraries. A filter's time includes dropping the outputs that a stride skips."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from poolkit.bench.trial import Skipped, Trial
from poolkit.bench.workloads.base import Array, Arrays
from poolkit.bench.workloads.window import Window

FILTER_TYPES = ("float32", "float64", "uint8", "uint16")
_OPENCV_CHANNELS = 128


def require(work: Window, *types: str) -> None:
    if work.train:
        raise Skipped("has no gradients")
    if work.dtype not in types:
        raise Skipped(f"has no {work.dtype}")


def _kept(work: Window) -> tuple[slice, ...]:
    """Where the pooling's outputs lie among those of a filter that is centred on every element."""
    return tuple(
        slice(k // 2 - p, k // 2 - p + outputs * s, s)
        for outputs, (_, k, s, p) in zip(work.result_shape[2:], work.geometry, strict=True)
    )


def _each_image(work: Window, x: Array, pool: Callable[[Array], Array]) -> Array:
    """`pool` on each (height, width) or (height, width, channels) image of `x`."""
    space = (1, *work.shape[2:])[-2:]
    images = work.stored(x).reshape(-1, *space, *([work.shape[1]] if work.layout == "last" else []))
    shape = work.stored(np.broadcast_to(0, work.result_shape)).shape
    if len(images) == 1:
        return pool(images[0]).reshape(shape)
    first = pool(images[0])
    result = np.empty((len(images), *first.shape), first.dtype)
    result[0] = first
    for n in range(1, len(images)):
        result[n] = pool(images[n])
    return result.reshape(shape)


def opencv(work: Window, arrays: Arrays, _: object) -> Iterator[Trial]:
    import cv2

    require(work, *FILTER_TYPES)
    if work.rank > 2 or (work.layout == "last" and work.shape[1] > _OPENCV_CHANNELS):
        raise Skipped("filters only images")
    window, outputs = (1, *work.window)[-2:], (1, *work.result_shape[2:])[-2:]
    rows_and_columns = (slice(None), *_kept(work))[-2:]

    def trial(name: str, pool: Callable[[Array], Array], interior_only: bool = False) -> Trial:
        call = functools.partial(_each_image, work, arrays["x"], pool)
        return Trial(name, call, work.logical, interior_only=interior_only)

    if work.op == "max":
        footprint = np.ones(window, np.uint8)
        yield trial("dilate", lambda image: cv2.dilate(image, footprint)[rows_and_columns])
    elif work.is_tiling:
        whole = tuple(slice(n * k) for n, k in zip(outputs, window, strict=True))
        resize = functools.partial(cv2.resize, dsize=outputs[::-1], interpolation=cv2.INTER_AREA)
        yield trial("area resize", lambda image: resize(image[whole]))
    else:
        yield trial("blur", lambda image: cv2.blur(image, window[::-1])[rows_and_columns], interior_only=True)


def filter_trial(ndimage: Any, work: Window, x: Any, read: Callable[[Any], Array] = np.asarray) -> Trial:
    """SciPy's filters, or CuPy's of the same names."""
    require(work, *FILTER_TYPES)
    name = "maximum_filter" if work.op == "max" else "uniform_filter"
    apply, size, outputs = getattr(ndimage, name), (1, 1, *work.window), (..., *_kept(work))
    return Trial(name, lambda: apply(x, size, mode="nearest")[outputs], read, interior_only=work.op == "avg")


def scipy(work: Window, arrays: Arrays, _: object) -> Iterator[Trial]:
    from scipy import ndimage

    yield filter_trial(ndimage, work, arrays["x"])


def skimage(work: Window, arrays: Arrays, _: object) -> Iterator[Trial]:
    import skimage.measure

    if not work.is_tiling:
        raise Skipped("block_reduce has no overlapping windows")
    blocks = zip(work.shape, (1, 1, *work.window), strict=True)
    whole = arrays["x"][tuple(slice(length - length % k) for length, k in blocks)]
    block_reduce: Any = skimage.measure.block_reduce
    reduce = np.max if work.op == "max" else np.mean
    yield Trial("block_reduce", lambda: block_reduce(whole, (1, 1, *work.window), reduce))


def bottleneck(work: Window, arrays: Arrays, _: object) -> Iterator[Trial]:
    import bottleneck

    x = arrays["x"]
    require(work, "float32", "float64")
    if set(work.stride) != {1}:
        raise Skipped("moves a window one step at a time")
    move = bottleneck.move_max if work.op == "max" else bottleneck.move_mean
    after = [(0, 0), (0, 0), *((0, p) for p in work.padding)]

    def pool() -> Array:
        # A moving window ends at its own position, and leaves NaN out.
        moved = np.pad(x, after, constant_values=np.nan) if any(work.padding) else x
        for axis, (_, k, _, p) in enumerate(work.geometry, 2):
            moved = move(moved, k, min_count=1, axis=axis)[(slice(None),) * axis + (slice(k - 1 - p, None),)]
        return moved

    yield Trial(move.__name__, pool)
