"""oneDNN's pooling primitive: blocked formats, a workspace, mixed types and post-ops.

A block is one more axis that is not pooled, so every format runs in place, with no reorder. Unlike the
original, a maximum always starts from the destination's lowest value, int32 maxima are exact, and an empty
window that excludes padding gives 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from poolkit import post
from poolkit.api.coercion import as_array, spec_of
from poolkit.api.pool import max_pool, sum_pool
from poolkit.api.pool_checks import broadcasting, checked_post, result_dtype
from poolkit.api.public import public
from poolkit.compat._formats import Format, checked_dims, dense
from poolkit.compat._windows import check_shape, floats, gradient_call, winners
from poolkit.dispatch.call import Call
from poolkit.spec.arguments import LONGEST_REACH, Integers, checked_geometry, is_sequence, lengths
from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import FLOAT16, INT32, DType, dtype_of
from poolkit.spec.geometry import Geometry
from poolkit.spec.post import PostOp
from poolkit.spec.problem import Shape
from poolkit.spec.window import Divisor, Pool

__all__ = ["pooling_backward", "pooling_forward", "reorder"]

_DIVISORS: dict[str, Divisor] = {"avg_include_padding": "window", "avg_exclude_padding": "valid"}
# These come before NumPy's own codes, in which "u8" is uint64 and "f16" a long double.
_TYPE_NAMES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "s32": "int32",
    "s8": "int8",
    "u8": "uint8",
}


@public
def pooling_forward(
    src: Any,
    algorithm: str,
    kernel: Integers,
    strides: Integers,
    padding_l: Integers,
    padding_r: Integers,
    dilation: Integers | None = None,
    *,
    format: str = "abx",
    dims: Sequence[int] | None = None,
    dst: Any = None,
    dst_dtype: Any = None,
    post_ops: Sequence[PostOp] = (),
    training: bool = False,
) -> Call:
    """`(dst, workspace)`. The workspace is None, except for a maximum in training: then int32 tap numbers.

    Args:
        algorithm: "max", "avg_include_padding" or "avg_exclude_padding".
        padding_r: May be negative, which crops.
        dilation: The gap between taps; 0 is dense.
        format: Of `src`, `dst` and the workspace. Slots that only pad a block come out 0.
        dims: The logical (N, C, *space) of `src`; needed if its last blocks are not full.
        dst_dtype: A dtype, or oneDNN's name for one, such as "bf16", "s8" or "u8" (uint8).
        post_ops: From `poolkit.post`. Their operands have logical axes in every format.

    >>> from poolkit.compat.onednn import pooling_forward
    >>> dst, workspace = pooling_forward(np.int8([[[-3, -1, 2, 5]]]), "max", [2], [2], [0], [0],
    ...                                  dst_dtype="uint8", training=True)
    >>> dst.tolist(), workspace.tolist()
    ([[[0, 5]]], [[[0, 1]]])
    """
    src, layout = as_array(src, "src"), Format.named(format, "format")
    shape, source = spec_of(src, "src")
    logical = layout.dims(shape, dims, "src")
    geometry = _geometry(layout, logical, kernel, strides, padding_l, padding_r, dilation)
    result = result_dtype(source, _dtype(dst_dtype), dst, geometry.result_shape, ("dst_dtype", "dst"))
    pooled = (*logical[:2], *(axis.outputs for axis in geometry.windows))
    steps = [_in_format(step, layout, pooled) for step in checked_post(post_ops)]
    pool = _pool(algorithm, geometry, source, result)
    if pool.selects:
        if source.is_float and not source.has_infinity and result.lowest < source.lowest:
            # The start value must be one that the source's type can stand in for.
            src, pool = max_pool(src, 1, axes=-1, dtype=FLOAT16), replace(pool, source=FLOAT16)
        pool, clamps = _from_lowest(pool)
        pool, steps = replace(pool, argmax=INT32 if training else None), [*clamps, *steps]
    inputs = [src]
    if (is_real := layout.real_slots(logical)) is not None:
        steps.append(post.select(np.float32(0), is_real))
        if pool.argmax:  # an empty window has tap number 0
            inputs, pool = [src, is_real], replace(pool, where=spec_of(is_real, "mask"))
    operands = [as_array(y, "post_ops") for step in steps for y in step.operands]
    specs = tuple(spec_of(y, "post_ops") for y in operands)
    pool = replace(pool, post=tuple(step.step for step in steps), post_arrays=specs)
    if pool.updates and dst is None:
        raise ValueError("post.accumulate adds the old contents of dst. Pass dst=.")

    def present(outputs: Sequence[Any]) -> tuple[Any, Any]:
        return outputs[0], outputs[1] if pool.argmax else None

    return Call(pool, (*inputs, *operands), dst, present, {"src": "x"})


@public
def pooling_backward(
    diff_dst: Any,
    workspace: Any,
    dims: Sequence[int],
    algorithm: str,
    kernel: Integers,
    strides: Integers,
    padding_l: Integers,
    padding_r: Integers,
    dilation: Integers | None = None,
    *,
    format: str = "abx",
    diff_src_dtype: Any = None,
) -> Call:
    """The gradient for a source of logical sizes `dims`, in `format`. Only a maximum reads `workspace`.

    >>> from poolkit.compat.onednn import pooling_backward
    >>> pooling_backward(np.float32([[[2, 4]]]), None, (1, 1, 3), "avg_exclude_padding", 2, 2, 0, 1).tolist()
    [[[1.0, 1.0, 4.0]]]
    """
    layout, logical = Format.named(format, "format"), checked_dims(dims)
    geometry = _geometry(layout, logical, kernel, strides, padding_l, padding_r, dilation)
    pooled = geometry.result_shape
    diff_dst, _, seed = floats(diff_dst, "diff_dst", (len(pooled),), str(pooled))
    check_shape(diff_dst, "diff_dst", pooled)
    source = seed if diff_src_dtype is None else dtype_of(_dtype(diff_src_dtype), "diff_src_dtype")
    if not source.is_float:
        raise TypeError(f"diff_src_dtype={source} cannot hold a gradient. Use a float type.")
    pool = _pool(algorithm, geometry, source, seed)
    if (is_real := layout.real_slots(logical)) is not None:
        diff_dst = sum_pool(diff_dst, 1, axes=-1, where=is_real)  # so that padding slots stay 0
    if not pool.selects:
        return gradient_call(pool, diff_dst)
    if workspace is None:
        raise ValueError('workspace is None. For "max", pass that of pooling_forward(..., training=True).')
    workspace, code = winners(workspace, "workspace", pooled)
    return gradient_call(replace(pool, argmax=code), diff_dst, workspace, "workspace")


def reorder(x: Any, src_format: str, dst_format: str, dims: Sequence[int] | None = None) -> Any:
    """A dense copy of `x` in another format. `dims` is needed if the last blocks of `x` are not full.

    >>> from poolkit.compat.onednn import reorder
    >>> reorder(np.int8([[[1], [2], [3]]]), "abx", "aBx8b").tolist()
    [[[[1, 2, 3, 0, 0, 0, 0, 0]]]]
    """
    x = as_array(x, "x")
    source, target = Format.named(src_format, "src_format"), Format.named(dst_format, "dst_format")
    return dense(target.from_logical(source.to_logical(x, source.dims(tuple(x.shape), dims, "x"))))


def _dtype(dtype: Any) -> Any:
    return _TYPE_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype


def _pool(algorithm: str, geometry: Geometry, source: DType, result: DType) -> Pool:
    if algorithm == "max":
        return Pool(geometry, "max", source, result)
    if algorithm not in _DIVISORS:
        raise ValueError(f"algorithm={algorithm!r} is unknown. Choose from: max, {', '.join(_DIVISORS)}.")
    return Pool(geometry, "avg", source, result, divisor=_DIVISORS[algorithm])


def _from_lowest(pool: Pool) -> tuple[Pool, list[PostOp]]:
    """A maximum that starts from the result's lowest value, and any post-op that completes it.

    Elements that do not beat the start are replaced by it in the source's type. Where that type has only a
    lower value to offer, a clip raises it again.
    """
    source, start = pool.source, pool.result.lowest
    threshold = start if start >= source.lowest else source.extreme(high=False)
    is_held = not source.is_float or float(np.array(threshold).astype(source.numpy)) == start
    pool = replace(
        pool, fill=start, threshold=threshold if source.is_float else int(threshold), no_winner="first"
    )
    return pool, [] if is_held else [post.clip(start, math.inf)]


def _in_format(op: PostOp, layout: Format, pooled: Shape) -> PostOp:
    operands = []
    for operand in op.operands:
        y = as_array(operand, "post_ops")
        shape = broadcasting(y, f"the operand of {op}", pooled).shape
        if shape:
            y = y if len(shape) == len(pooled) else y.reshape((1,) * (len(pooled) - len(shape)) + shape)
            y = layout.from_logical(y, broadcasts=True)
        operands.append(y)
    return PostOp(op.step, tuple(operands))


def _geometry(
    layout: Format,
    dims: Shape,
    kernel: Integers,
    strides: Integers,
    padding_l: Integers,
    padding_r: Integers,
    dilation: Integers | None,
) -> Geometry:
    count = len(dims) - 2
    is_dense = dilation is None or (is_sequence(dilation) and len(dilation) == 0)  # type: ignore[arg-type]
    settings = zip(
        layout.space_axes(count),
        dims[2:],
        lengths(kernel, "kernel", count),
        lengths(strides, "strides", count),
        lengths(padding_l, "padding_l", count, least=0),
        lengths(padding_r, "padding_r", count, least=-LONGEST_REACH),
        lengths(0 if is_dense else dilation, "dilation", count, least=0),
        strict=True,
    )
    axes = {}
    for number, size, window, step, before, after, gap in settings:
        axes[number] = Axis.sliding(size, window, step, dilation=gap + 1, before=before, after=after)
        if axes[number].outputs < 1:
            raise ValueError(
                f"kernel={kernel!r} does not fit dims {dims} and their padding. Shrink it, or pad."
            )
    return checked_geometry(layout.shape(dims), axes, keepdims=True)
