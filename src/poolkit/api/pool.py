"""The public window functions. Their signatures are spelled out for editors; `pool_checks` checks them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from poolkit.api.pool_checks import describe_pool, describe_unpool, quantile_reduction
from poolkit.api.public import public
from poolkit.dispatch.call import Call
from poolkit.formulas.catalog import LpNorm, Max, Mean, Min, Sum
from poolkit.formulas.ranks import Mode
from poolkit.formulas.variance import Deviation, Variance
from poolkit.spec.arguments import Integers, Padding
from poolkit.spec.post import PostOp


@public
def max_pool(
    x: Any,
    window: Integers | None = None,
    *,
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    return_indices: bool | str = False,
) -> Call:
    """The largest element of each window. The first of equals wins; NaN propagates.

    Args:
        x: A NumPy, PyTorch, JAX, CuPy, PyOpenCL or Dask array. The result is of the same kind.
        window: A length for each pooled axis, or one for all of `axes`. None pools the whole of `axes`.
        footprint: In place of `window`: a bool array of the window's shape, true at the taps that count.
        axes: The axes to pool; by default the last `len(window)`.
        stride: The step between windows; by default the window.
        dilation: The step between taps.
        padding: A width, an entry for each axis (a width or `(before, after)`), or "valid". With a
            stride also "same", "same_lower" or "causal".
        edge: What padding holds: "omit" (nothing), "constant", "wrap", "reflect", "mirror" or "nearest".
        cval: The value of constant padding, which counts as data but has no index or gradient.
        ceil_mode: Keep a last window that hangs over the end.
        keepdims: With `window=None`, whether the pooled axes stay, with length 1.
        where: Leave out elements where this mask, which broadcasts to `x`, is zero.
        skipna: Leave out NaN.
        fill: The result for a window with fewer than `min_count` elements.
        min_count: The fewest elements that make a result.
        dtype: The result's type.
        post: Operations from `poolkit.post`, applied in the same pass.
        out: An array to write to and return.
        return_indices: True also returns each winner's flat position in the pooled axes, and "window"
            its tap number.

    >>> pk.max_pool(np.array([[1, 2, 9, 3], [4, 0, 5, 6]]), (2, 2)).tolist()
    [[4, 9]]
    """
    return describe_pool(Max, **locals())


@public
def min_pool(
    x: Any,
    window: Integers | None = None,
    *,
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    return_indices: bool | str = False,
) -> Call:
    """The smallest element of each window. The arguments are those of `max_pool`.

    >>> pk.min_pool([3, 1, 4, 1, 5], 3, stride=1).tolist()
    [1, 1, 1]
    """
    return describe_pool(Min, **locals())


@public
def avg_pool(
    x: Any,
    window: Integers | None = None,
    *,
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    divisor: str | float = "valid",
    weights: Any = None,
) -> Call:
    """The mean of each window. Arguments are as for `max_pool`, and:

    Args:
        divisor: "valid" counts the elements present, "padded" the taps on the data and its padding,
            and "window" all taps. Or a number.
        weights: They broadcast to `x`. The result is then sum(w x) / sum(w) over the elements present.

    >>> pk.avg_pool([3.0, 6.0, 9.0, 12.0], 3, stride=2, padding=1, ceil_mode=True).tolist()
    [4.5, 9.0, 12.0]
    """
    return describe_pool(Mean, **locals())


@public
def sum_pool(
    x: Any,
    window: Integers | None = None,
    *,
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
) -> Call:
    """The sum of each window; exact, and 64-bit by default, for integers. Arguments are as for `max_pool`.

    >>> pk.sum_pool(np.full((2, 4), 200, np.uint8), (2, 2)).tolist()
    [[800, 800]]
    """
    return describe_pool(Sum, **locals())


@public
def lp_pool(
    x: Any,
    window: Integers | None = None,
    *,
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    p: float = 2,
) -> Call:
    """The norm (sum of abs(x) ** p) ** (1 / p) of each window. Arguments are as for `max_pool`, and:

    Args:
        p: Any positive number, or infinity.

    >>> pk.lp_pool([3.0, -4.0], 2).tolist()
    [5.0]
    """
    return describe_pool(LpNorm, **locals())


@public
def var_pool(
    x: Any,
    window: Integers | None = None,
    *,
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    ddof: int = 0,
) -> Call:
    """The variance of each window, accurate however far from zero. Arguments are as for `max_pool`, and:

    Args:
        ddof: The divisor is the number of elements less this. A window with no more than `ddof` elements
            gives `fill`, which is NaN by default.

    >>> pk.var_pool([1.0, 3.0, 1e9, 1e9 + 4], 2).tolist()
    [1.0, 4.0]
    """
    return describe_pool(Variance, **locals())


@public
def std_pool(
    x: Any,
    window: Integers | None = None,
    *,
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    ddof: int = 0,
) -> Call:
    """The standard deviation of each window: the square root of `var_pool`, whose arguments it takes.

    >>> pk.std_pool([1.0, 3.0, 5.0, 5.0, 5.0], 3, stride=2, ddof=1).tolist()
    [2.0, 0.0]
    """
    return describe_pool(Deviation, **locals())


@public
def median_pool(
    x: Any,
    window: Integers | None = None,
    *,
    method: str = "linear",
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    return_indices: bool | str = False,
) -> Call:
    """The median of each window: `quantile_pool` at 0.5, so by default the mean of two middle elements.

    >>> pk.median_pool([1, 9, 2, 3, 8], 3, stride=1, padding="same").tolist()
    [5.0, 2.0, 3.0, 3.0, 5.5]
    """
    return describe_pool(quantile_reduction(method, return_indices), **locals())


@public
def quantile_pool(
    x: Any,
    window: Integers | None = None,
    *,
    q: float,
    method: str = "linear",
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    return_indices: bool | str = False,
) -> Call:
    """A quantile of each window, as `np.quantile` gives it. Arguments are as for `max_pool`, and:

    Args:
        q: From 0, for the smallest element, to 1.
        method: Between two elements, "linear" and "midpoint" interpolate, and have the types of `avg_pool`.
            "lower", "higher" and "nearest" pick one, keep its type, and take `return_indices`.

    >>> pk.quantile_pool([40, 10, 30, 20], 4, q=0.25).tolist()
    [17.5]
    """
    return describe_pool(quantile_reduction(method, return_indices), **locals())


@public
def mode_pool(
    x: Any,
    window: Integers | None = None,
    *,
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    cval: Any = 0,
    ceil_mode: bool = False,
    keepdims: bool = True,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
) -> Call:
    """Each window's most frequent integer or bool, or the smallest such. Arguments are as for `max_pool`.

    >>> pk.mode_pool([[7, 7, 5, 2], [1, 3, 2, 5]], (2, 2)).tolist()
    [[7, 2]]
    """
    return describe_pool(Mode, **locals())


@public
def adaptive_max_pool(
    x: Any,
    size: Integers,
    *,
    axes: Integers | None = None,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    return_indices: bool | str = False,
) -> Call:
    """`max_pool` with windows chosen to give `size` outputs along `axes`.

    Output o of O covers [floor(o * L / O), ceil((o + 1) * L / O)) of an axis of length L.

    >>> pk.adaptive_max_pool([1, 2, 3, 4, 5], 3).tolist()
    [2, 4, 5]
    """
    return describe_pool(Max, **locals())


@public
def adaptive_avg_pool(
    x: Any,
    size: Integers,
    *,
    axes: Integers | None = None,
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    min_count: int = 1,
    dtype: Any = None,
    post: Sequence[PostOp] = (),
    out: Any = None,
    divisor: str | float = "valid",
    weights: Any = None,
) -> Call:
    """`avg_pool` with the windows of `adaptive_max_pool`.

    >>> pk.adaptive_avg_pool([1.0, 2.0, 3.0, 4.0, 5.0], 3).tolist()
    [1.5, 3.0, 4.5]
    """
    return describe_pool(Mean, **locals())


@public
def unpool(
    values: Any, indices: Any, size: Integers, *, axes: Integers | None = None, reduce: str = "set"
) -> Call:
    """Put values at flat indices, as `return_indices=True` gives them, in an array of zeros.

    Args:
        size: The result's length along each of `axes`, which default to the last `len(size)`.
        reduce: Where indices repeat, "set" keeps the last value and "sum" adds them.

    >>> pk.unpool([7, 9], [1, 2], 4).tolist()
    [0, 7, 9, 0]
    """
    return describe_unpool(values, indices, size, axes, reduce)
