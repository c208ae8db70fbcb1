"""Max and mean pooling as in Mocha.jl.

Arrays are (num, channels, height, width), and `kernel`, `stride` and `pad` are (w, h) pairs. Unlike the
original, offsets are 64-bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from poolkit.api.public import public
from poolkit.compat._windows import check_shape, floats, gradient_call, winners
from poolkit.dispatch.call import Call
from poolkit.spec.arguments import Integers, is_sequence, lengths
from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import UINT64
from poolkit.spec.geometry import Geometry
from poolkit.spec.problem import Shape
from poolkit.spec.sizes import ceil_div
from poolkit.spec.unpool import Unpool
from poolkit.spec.window import Pool

__all__ = ["max_pooling", "max_pooling_backward", "mean_pooling", "mean_pooling_backward"]

_LAYOUT = "(num, channels, height, width)"


@public
def max_pooling(x: Any, kernel: Integers, stride: Integers, pad: Integers) -> Call:
    """The maxima, and a uint64 mask that holds h * width + w for each.

    NaN is skipped. A window without a winner gives the type's lowest finite value and mask 0.

    >>> from poolkit.compat.mocha import max_pooling
    >>> out, mask = max_pooling(np.float32([[[[1, 2, 3], [6, 5, 4]]]]), (2, 2), (2, 2), (0, 0))
    >>> out.tolist(), mask.tolist()
    ([[[[6.0, 4.0]]]], [[[[3, 5]]]])
    """
    x, shape, dtype = floats(x, "x", (4,), _LAYOUT)
    geometry, lowest = _geometry(shape, kernel, stride, pad), dtype.lowest
    pool = Pool(
        geometry, "max", dtype, dtype, fill=lowest, indices=UINT64, threshold=lowest, no_winner="zero"
    )
    return Call(pool, (x,), present=lambda outputs: (outputs[0], outputs[1]), operands={"x": "x"})


@public
def max_pooling_backward(grad: Any, mask: Any, shape: Sequence[int]) -> Call:
    """The gradient for an input of `shape`: each of `grad` is added where its mask points.

    >>> from poolkit.compat.mocha import max_pooling_backward
    >>> max_pooling_backward(np.float32([[[[1, 2]]]]), [[[[3, 5]]]], (1, 1, 2, 3)).tolist()
    [[[[0.0, 0.0, 0.0], [1.0, 0.0, 2.0]]]]
    """
    grad, pooled, dtype = floats(grad, "grad", (4,), _LAYOUT)
    mask, index = winners(mask, "mask", pooled)
    full = _input_shape(shape)
    check_shape(grad, "grad", (*full[:2], *pooled[2:]))
    return Call(Unpool(pooled, (2, 3), full[2:], "sum", dtype, index), (grad, mask))


@public
def mean_pooling(x: Any, kernel: Integers, stride: Integers, pad: Integers) -> Call:
    """Each window's sum over the size of the whole kernel.

    >>> from poolkit.compat.mocha import mean_pooling
    >>> mean_pooling(np.ones((1, 1, 2, 3)), (2, 2), (2, 2), (0, 0)).tolist()
    [[[[1.0, 0.5]]]]
    """
    x, shape, dtype = floats(x, "x", (4,), _LAYOUT)
    pool = Pool(_geometry(shape, kernel, stride, pad), "avg", dtype, dtype, divisor="window")
    return Call(pool, (x,), operands={"x": "x"})


@public
def mean_pooling_backward(
    grad: Any, shape: Sequence[int], kernel: Integers, stride: Integers, pad: Integers
) -> Call:
    """The gradient of `mean_pooling` for an input of `shape`.

    >>> from poolkit.compat.mocha import mean_pooling_backward
    >>> mean_pooling_backward(np.float32([[[[2, 4]]]]), (1, 1, 1, 3), (2, 1), (2, 1), (0, 0)).tolist()
    [[[[1.0, 1.0, 2.0]]]]
    """
    grad, _, dtype = floats(grad, "grad", (4,), _LAYOUT)
    geometry = _geometry(_input_shape(shape), kernel, stride, pad)
    check_shape(grad, "grad", geometry.result_shape)
    return gradient_call(Pool(geometry, "avg", dtype, dtype, divisor="window"), grad)


def _input_shape(shape: Sequence[int]) -> Shape:
    if not is_sequence(shape) or len(shape) != 4:
        raise ValueError(f"shape={shape!r} must be the input's {_LAYOUT}.")
    return tuple(lengths(shape, "shape", 4, least=0))


def _geometry(shape: Shape, kernel: Integers, stride: Integers, pad: Integers) -> Geometry:
    windows, steps = lengths(kernel, "kernel", 2)[::-1], lengths(stride, "stride", 2)[::-1]
    pads, axes = lengths(pad, "pad", 2, least=0)[::-1], []
    for size, window, step, before in zip(shape[2:], windows, steps, pads, strict=True):
        outputs = ceil_div(size + 2 * before - window, step) + 1
        if any(pads) and (outputs - 1) * step - before >= size:
            outputs -= 1
        if outputs < 1:
            raise ValueError(f"kernel={kernel!r} does not fit an input of shape {shape}. Shrink it, or pad.")
        after = (outputs - 1) * step + window - before - size
        axes.append(Axis.sliding(size, window, step, before=before, after=after))
    return Geometry(shape, (2, 3), tuple(axes))
