"""Checks the arguments of the window functions and describes their calls."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from poolkit.api.coercion import (
    as_array,
    as_maskable,
    as_out,
    as_zero_filled,
    has_masked_chunks,
    is_masked,
    lazy_masks,
    spec_of,
)
from poolkit.dispatch.call import Call
from poolkit.formulas.ranks import InterpolatedQuantile, Mode, OrderStatistic
from poolkit.formulas.weighted import WeightedMean
from poolkit.spec.arguments import (
    adaptive_geometry,
    check_constant,
    integer,
    is_symbolic,
    lengths,
    pooled_axes,
    sliding_geometry,
)
from poolkit.spec.dtypes import FLOAT64, INT64, DType, argmax_dtype, dtype_of
from poolkit.spec.post import PostOp
from poolkit.spec.problem import ArraySpec, Shape
from poolkit.spec.reduction import ReductionTraits
from poolkit.spec.unpool import Unpool
from poolkit.spec.window import Divisor, Pool

MOST_POST_OPS = 32


def describe_pool(
    reduction: type[ReductionTraits],
    x: Any,
    *,
    where: Any,
    skipna: bool,
    fill: Any,
    min_count: int,
    dtype: Any,
    post: Sequence[PostOp],
    out: Any,
    return_indices: bool | str = False,
    divisor: Any = "valid",
    p: Any = 2,
    ddof: Any = 0,
    q: Any = 0.5,
    method: str = "linear",
    cval: Any = 0,
    weights: Any = None,
    **placement: Any,
) -> Call:
    x = as_maskable(x, "x")
    is_masked_array, is_lazily_masked = is_masked(x), has_masked_chunks(x)
    hidden = np.ma.getmask(x) if is_masked_array else None
    x = np.asarray(x) if is_masked_array else x
    shape, source = spec_of(x, "x")
    if reduction is Mode and source.is_float:
        raise TypeError(f"x must hold integers or bools, not {source}. Convert it, or use median_pool.")
    geometry = (adaptive_geometry if "size" in placement else sliding_geometry)(shape, **placement)
    result = result_dtype(reduction.result_dtype(source), dtype, out, geometry.result_shape)

    where = None if where is None else checked_where(where, shape)
    if hidden is not None and (hidden.ndim or hidden.any()):
        where = np.asarray(~hidden if where is None else ~hidden & (np.asarray(where) != 0))
    if is_lazily_masked:
        x, shown = lazy_masks().getdata(x), ~lazy_masks().getmaskarray(x)
        where = shown if where is None else shown & (where != 0)
    if weights is not None:
        if not (isinstance(divisor, str) and divisor == "valid"):
            raise ValueError(
                f"weights divide by their own sum, not by divisor={divisor!r}. Leave divisor out."
            )
        reduction, weights = WeightedMean, as_zero_filled(weights, "weights")
    post = checked_post(post)
    post_arrays = [as_array(y, f"the operand of {step}") for step in post for y in step.operands]
    if return_indices not in (False, True, "window"):
        raise ValueError(f'return_indices={return_indices!r} is unknown. Use True, False or "window".')

    problem = Pool(
        geometry,
        reduction.window_op,
        source,
        result,
        divisor=_divisor(divisor),
        p=_exponent(p),
        ddof=integer(ddof, "ddof", 0),
        q=_quantile(q),
        method=method,
        where=None if where is None else spec_of(where, "where"),
        weights=None if weights is None else broadcasting(weights, "weights", shape),
        skipna=bool(skipna),
        min_count=integer(min_count, "min_count", 0),
        fill=None if fill is None else checked_fill(fill, result),
        cval=_checked_cval(cval, source) if geometry.has_constant_edge else 0,
        post=tuple(step.step for step in post),
        post_arrays=tuple(broadcasting(y, "a post-op's operand", geometry.result_shape) for y in post_arrays),
        indices=INT64 if return_indices and return_indices != "window" else None,
        argmax=argmax_dtype(geometry.taps) if return_indices == "window" else None,
    )
    if problem.min_count <= problem.ddof and not reduction.has_empty_value:
        problem = replace(problem, min_count=problem.ddof + 1)  # fewer have no maximum, mean or variance
    has_no_fill = problem.selects and not result.is_float and fill is None and not is_masked_array
    if has_no_fill and problem.min_count > 1:
        raise ValueError(
            f"min_count={problem.min_count} needs a result for short windows, and {result} has no NaN. "
            'Pass fill=, or a float dtype such as dtype="float64".'
        )
    problem = _trimmed(problem)
    if problem.updates and out is None:
        raise ValueError("post.accumulate adds the old contents of out. Pass out=.")
    if is_masked_array or is_lazily_masked:
        problem = replace(problem, counts=problem.count_dtype, record_dtype=problem.weights and FLOAT64)

    def present(outputs: Sequence[Any]) -> Any:
        pooled = outputs[0]
        if is_masked_array or is_lazily_masked:
            short = outputs[-1] < max(problem.min_count, 1)
            if problem.weights:
                short |= outputs[list(problem.outputs).index("scales")] == 0
            pooled = with_mask(pooled, short)
        elif is_masked(pooled):
            pooled.mask = False  # the old mask would hide new values
        return (pooled, outputs[1]) if return_indices else pooled

    inputs = (x, *(each for each in (where, weights) if each is not None), *post_arrays)
    call = Call(problem, inputs, out, operands={n: n for n in ("x", "weights") if n in problem.inputs})
    if is_masked_array or is_lazily_masked or is_masked(out) or return_indices:
        call.present = present
    return call


def _trimmed(pool: Pool) -> Pool:
    """Without taps that no window has on the data, so that counts and tap numbers are as narrow as can be.

    Where results depend on those taps they stay, and only the kernels' loops leave them out.
    """
    geometry = pool.geometry
    if any(map(is_symbolic, (*geometry.shape, geometry.taps))) or pool.argmax:  # tap numbers count padding
        return pool
    overhangs = any(axis.stop(axis.outputs - 1) > axis.padded[1] for axis in geometry.windows)
    if geometry.footprint:
        is_whole = pool.divisor == "window" or (pool.divisor == "padded" and not overhangs)
        return replace(pool, divisor=float(geometry.footprint.count)) if is_whole else pool
    windows = tuple(axis.trimmed() for axis in geometry.windows)
    if windows == geometry.windows:
        return pool
    if pool.divisor == "padded" and overhangs:
        return pool  # the overhang makes each divisor depend on the padding
    divisor = float(geometry.taps) if pool.divisor in ("padded", "window") else pool.divisor
    return replace(pool, geometry=replace(geometry, windows=windows), divisor=divisor)


def describe_unpool(values: Any, indices: Any, size: Any, axes: Any, reduce: Any) -> Call:
    values, indices = as_zero_filled(values, "values"), as_array(indices, "indices")
    (shape, dtype), (index_shape, index) = spec_of(values, "values"), spec_of(indices, "indices")
    if index.family not in ("signed", "unsigned"):
        raise TypeError(f"indices must be integers, not {index}. Pass those of return_indices=True.")
    if index_shape != shape:
        raise ValueError(f"indices has shape {index_shape}; it must have that of values, {shape}.")
    if reduce not in ("set", "sum"):
        raise ValueError(f'reduce={reduce!r} is unknown. Use "set" or "sum".')
    numbers = pooled_axes(axes, size, "size", shape)
    sizes = dict(sorted(zip(numbers, lengths(size, "size", len(numbers), least=0), strict=True)))
    problem = Unpool(shape, tuple(sizes), tuple(sizes.values()), reduce, dtype, index)
    return Call(problem, (values, indices), operands={"values": "values"})


def checked_fill(fill: Any, result: DType, argument: str = "fill") -> float:
    """`fill` as a Python number that the result's type holds, exactly if an integer, else in range."""
    number = _real(fill, argument)
    if result.is_float:
        holds = number != number or abs(number) <= result.extreme(high=True)
        holds = holds and not result.highest < abs(number) < math.inf
    else:
        holds = result.lowest <= number <= result.highest and number == int(number)
    if not holds and argument == "cval":
        raise ValueError(f"cval={fill!r} does not fit the type of x, {result}. Change cval, or convert x.")
    if not holds:
        raise ValueError(f"fill={fill!r} does not fit the result's type, {result}. Change fill or dtype.")
    return float(number) if result.is_float else int(number)


def _checked_cval(cval: Any, source: DType) -> float:
    number = checked_fill(cval, source, "cval")
    return float(source.numpy.type(number)) if source.is_narrow_float else number  # rounded once, here


def result_dtype(
    default: DType, dtype: Any, out: Any, shape: Shape, names: tuple[str, str] = ("dtype", "out")
) -> DType:
    dtype_name, out_name = names
    asked = None if dtype is None else dtype_of(dtype, dtype_name)
    if out is None:
        return asked or default
    found = spec_of(as_out(out, out_name), out_name)
    if found.shape != shape:
        raise ValueError(f"{out_name} has shape {found.shape}; it must have the result's, {shape}.")
    if asked not in (None, found.dtype):
        raise TypeError(
            f"{dtype_name}={asked} disagrees with {out_name}, which holds {found.dtype}. "
            f"Leave {dtype_name} out."
        )
    return found.dtype


def broadcasting(array: Any, argument: str, target: Shape) -> ArraySpec:
    spec = spec_of(array, argument)
    aligned = zip(reversed(spec.shape), reversed(target), strict=False)
    if len(spec.shape) > len(target) or any(size != 1 and size != full for size, full in aligned):
        raise ValueError(
            f"{argument} has shape {spec.shape}, which does not broadcast to {target}. "
            "Shapes line up at their last axis; add axes of length 1, as in mask[..., None]."
        )
    return spec


def checked_where(where: Any, shape: Shape) -> Any:
    where = as_zero_filled(where, "where")
    if broadcasting(where, "where", shape).dtype.is_float:
        raise TypeError(f"where must be a bool or integer mask, not {where.dtype}. Pass where != 0.")
    return where


def with_mask(result: Any, hidden: Any) -> Any:
    if hasattr(type(result), "__dask_graph__"):
        return lazy_masks().masked_array(result, hidden)
    if is_masked(result):  # the caller's `out`
        result.mask = hidden
        return result
    if not isinstance(result, np.ndarray):
        raise TypeError("a masked array needs a NumPy or Dask result. Convert the other arguments to NumPy.")
    return np.ma.MaskedArray(result, hidden)


def checked_post(post: Any) -> Sequence[PostOp]:
    steps = [post] if isinstance(post, PostOp) else () if post is None else post
    if not isinstance(steps, list | tuple) or not all(isinstance(step, PostOp) for step in steps):
        raise TypeError(f"post must be a list such as [poolkit.post.relu()], not {post!r}.")
    if len(steps) > MOST_POST_OPS:
        raise ValueError(f"post has {len(steps)} steps; the limit is {MOST_POST_OPS}. Apply the rest after.")
    return steps


def _real(value: Any, argument: str) -> float:
    if hasattr(value, "shape"):
        check_constant(value, argument)
    number = value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{argument} must be a real number, not {value!r}.")
    return number  # type: ignore[return-value]


def _divisor(divisor: Any) -> Divisor:
    if isinstance(divisor, str):
        if divisor not in ("valid", "padded", "window"):
            raise ValueError(f'divisor={divisor!r} is unknown. Use "valid", "padded", "window" or a number.')
        return divisor  # type: ignore[return-value]
    number = float(_real(divisor, "divisor"))
    if number == 0 or not math.isfinite(number):
        raise ValueError(f"divisor={divisor!r} cannot divide. Use a finite number other than 0.")
    return number


def _exponent(p: Any) -> float:
    number = float(_real(p, "p"))
    if not number > 0:
        raise ValueError(f"p={p!r} makes no norm. Use a number above 0.")
    return number


def _quantile(q: Any) -> float:
    if isinstance(q, list | tuple) or getattr(q, "shape", ()) != ():
        raise TypeError(f"q must be one number, not {q!r}. Make a call for each quantile.")
    number = float(_real(q, "q"))
    if not 0 <= number <= 1:
        hint = f"For that percentile, pass q={number / 100:g}." if 1 < number <= 100 else "0.5 is the median."
        raise ValueError(f"q={q!r} must be from 0 to 1. {hint}")
    return abs(number)  # not -0.0


def quantile_reduction(method: Any, return_indices: bool | str) -> type[ReductionTraits]:
    if method in ("lower", "higher", "nearest"):
        return OrderStatistic
    if method not in ("linear", "midpoint"):
        raise ValueError(
            f'method={method!r} is unknown. Use "linear", "lower", "higher", "nearest" or "midpoint".'
        )
    if return_indices:
        raise ValueError(
            f"method={method!r} can fall between two elements, so it has no indices. "
            'Pass method="lower", "higher" or "nearest".'
        )
    return InterpolatedQuantile
