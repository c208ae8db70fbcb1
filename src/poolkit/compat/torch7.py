"""Temporal max pooling as in Torch7's THCUNN.

Unlike the original, a window without a winner has index 0, and the gradient is repeatable.
"""

from __future__ import annotations

from typing import Any

from poolkit.api.public import public
from poolkit.compat._windows import check_shape, floats, gradient_call, winners
from poolkit.dispatch.call import Call
from poolkit.spec.arguments import integer
from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import INT64, DType
from poolkit.spec.geometry import Geometry
from poolkit.spec.problem import Shape
from poolkit.spec.window import Pool

__all__ = ["temporal_max_pooling", "temporal_max_pooling_backward"]

_LAYOUT = "(time, feature) or (batch, time, feature)"


@public
def temporal_max_pooling(x: Any, kW: int, dW: int | None = None) -> Call:
    """The maxima of `kW` frames every `dW` (default `kW`), and their int64 places within the windows.

    `x` is (time, feature) or (batch, time, feature). NaN is skipped, and a window in which nothing beats the
    type's lowest finite value gives that value.

    >>> from poolkit.compat.torch7 import temporal_max_pooling
    >>> out, indices = temporal_max_pooling(np.float32([[1], [5], [np.nan], [2]]), 2)
    >>> out.tolist(), indices.tolist()
    ([[5.0], [2.0]], [[1], [1]])
    """
    x, shape, dtype = floats(x, "x", (2, 3), _LAYOUT)
    return Call(_pool(shape, dtype, INT64, kW, dW), (x,), present=tuple, operands={"x": "x"})


@public
def temporal_max_pooling_backward(
    grad: Any, indices: Any, frames: int, kW: int, dW: int | None = None
) -> Call:
    """The gradient for an input of `frames` frames. Overlapping windows add theirs.

    >>> from poolkit.compat.torch7 import temporal_max_pooling_backward
    >>> temporal_max_pooling_backward(np.float32([[10], [1]]), [[1], [0]], 3, 2, 1).tolist()
    [[0.0], [11.0], [0.0]]
    """
    grad, shape, dtype = floats(grad, "grad", (2, 3), _LAYOUT)
    indices, tap_number = winners(indices, "indices", shape)
    pool = _pool((*shape[:-2], integer(frames, "frames", 0), shape[-1]), dtype, tap_number, kW, dW)
    check_shape(grad, "grad", pool.geometry.result_shape)
    return gradient_call(pool, grad, indices)


def _pool(shape: Shape, dtype: DType, tap_number: DType, window: int, stride: int | None) -> Pool:
    window = integer(window, "kW", 1)
    if shape[-2] < window:
        raise ValueError(f"kW={window} is longer than the input's {shape[-2]} frames. Shorten it, or pad.")
    time = Axis.sliding(shape[-2], window, window if stride is None else integer(stride, "dW", 1))
    geometry = Geometry(shape, (len(shape) - 2,), (time,))
    return Pool(geometry, "max", dtype, dtype, argmax=tap_number, threshold=dtype.lowest, no_winner="first")
