"""SciPy's minimum, maximum, uniform and rank filters."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

import poolkit as pk
from poolkit.ndimage._window import LeftToScipyError, Neighbourhood, pick, stand_in, stand_in_like


@stand_in
def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The smallest element around each position."""
    around = Neighbourhood.of(input.ndim, axes, size, footprint, origin)
    return pick(pk.min_pool, input, output, **around.placement(mode, cval))


@stand_in
def minimum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Any:
    """`minimum_filter` along one axis."""
    around = Neighbourhood.line(input.ndim, axis, size, origin)
    return pick(pk.min_pool, input, output, **around.placement(mode, cval))


@stand_in_like(minimum_filter)
def maximum_filter(input: Any, output: Any, mode: Any, cval: Any, **shape: Any) -> Any:
    """The largest element around each position."""
    return pick(pk.max_pool, input, output, **Neighbourhood.of(input.ndim, **shape).placement(mode, cval))


@stand_in_like(minimum_filter1d)
def maximum_filter1d(input: Any, output: Any, mode: Any, cval: Any, **line: Any) -> Any:
    """`maximum_filter` along one axis."""
    return pick(pk.max_pool, input, output, **Neighbourhood.line(input.ndim, **line).placement(mode, cval))


@stand_in
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The mean around each position. Integers are summed exactly, and rounded once."""
    return _mean(input, Neighbourhood.of(input.ndim, axes, size, None, origin), output, mode, cval)


@stand_in_like(minimum_filter1d)
def uniform_filter1d(input: Any, output: Any, mode: Any, cval: Any, **line: Any) -> Any:
    """`uniform_filter` along one axis."""
    return _mean(input, Neighbourhood.line(input.ndim, **line), output, mode, cval)


@stand_in_like(minimum_filter)
def median_filter(input: Any, output: Any, mode: Any, cval: Any, **shape: Any) -> Any:
    """The median around each position: of an even count, the higher of the two middle elements.

    >>> median_filter([1, 9, 2, 3, 4], 3).tolist()
    [1, 2, 3, 3, 4]
    """
    around = Neighbourhood.of(input.ndim, **shape, is_whole=True)
    return pick(pk.quantile_pool, input, output, q=0.5, method="higher", **around.placement(mode, cval))


@stand_in
def rank_filter(
    input: Any,
    rank: int,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The element of one rank around each position. 0 is the smallest and -1 the largest."""
    around = Neighbourhood.of(input.ndim, axes, size, footprint, origin, is_whole=True)
    return _ranked(input, operator.index(rank), around, output, mode, cval)


@stand_in
def percentile_filter(
    input: Any,
    percentile: float,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The element of rank `int(count * percentile / 100)` around each position. A negative one adds 100."""
    around = Neighbourhood.of(input.ndim, axes, size, footprint, origin, is_whole=True)
    if not -100 <= percentile <= 100:
        raise LeftToScipyError(f"percentile is {percentile}. Give one from -100 to 100.")
    rank = int(around.taps * float(percentile + 100 * (percentile < 0)) / 100)
    return _ranked(input, min(rank, around.taps - 1), around, output, mode, cval)


def _mean(input: Any, around: Neighbourhood, output: Any, mode: Any, cval: Any) -> Any:
    is_array, dtype = isinstance(output, np.ndarray), input.dtype if output is None else output
    result = {"out": output} if is_array else {"dtype": dtype}
    return pk.avg_pool(input, **around.placement(mode, cval), **result)


def _ranked(input: Any, rank: int, around: Neighbourhood, output: Any, mode: Any, cval: Any) -> Any:
    count, placement = around.taps, around.placement(mode, cval)
    if not -count <= rank < count:
        raise LeftToScipyError(f"rank is {rank}, but the footprint has {count} elements.")
    rank %= count
    if rank in (0, count - 1):
        return pick(pk.max_pool if rank else pk.min_pool, input, output, **placement)
    return pick(pk.quantile_pool, input, output, q=rank / (count - 1), method="nearest", **placement)
