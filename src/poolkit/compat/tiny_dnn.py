"""tiny-dnn's max pooling, in which a connection table lists the inputs of each output.

Two faults of the original are not reproduced: an input under several windows gets the gradient of all of
them, and an output without a winner has the index -1 and no gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from poolkit.api.coercion import as_array, spec_of
from poolkit.api.pool import unpool
from poolkit.api.table import gather_pool
from poolkit.spec.arguments import lengths

__all__ = ["connect", "maxpool", "maxpool_grad"]


def maxpool(x: Any, out2in: Any) -> tuple[Any, Any]:
    """For x of (samples, size), the maximum over each list of positions in `out2in`, and where it was.

    NaN is skipped and the first maximum wins. Where nothing beats the type's lowest finite value, that value
    is the result. `out2in` is a list of lists or, to save converting it on every call, a 2-D array.

    >>> from poolkit.compat import tiny_dnn
    >>> out, max_idx = tiny_dnn.maxpool(np.array([[1.0, 5.0, 2.0]]), [[0, 1], [2]])
    >>> out.tolist(), max_idx.tolist()
    ([[5.0, 2.0]], [[1, 2]])
    """
    x = _matrix(x, "x", "maxpool")
    lowest = spec_of(x, "x").dtype.lowest
    out, max_idx = gather_pool(x, out2in, reduce="max", axis=1, skipna=True, fill=lowest, return_indices=True)
    # Operators that every framework has. Minus infinity, and `lowest` itself, must not count as winners.
    return out.clip(lowest, None), (max_idx + 1) * (out > lowest) - 1


def maxpool_grad(grad: Any, max_idx: Any, size: int) -> Any:
    """The gradient for an input of (samples, size), from the positions that `maxpool` gave.

    >>> from poolkit.compat import tiny_dnn
    >>> tiny_dnn.maxpool_grad(np.array([[10.0, 1.0, 7.0]]), np.array([[1, 1, -1]]), 3).tolist()
    [[0.0, 11.0, 0.0]]
    """
    return unpool(_matrix(grad, "grad", "maxpool_grad"), max_idx, size, axes=1, reduce="sum")


def connect(
    shape: Sequence[int], pool: Sequence[int], stride: Sequence[int], pad_type: str = "valid"
) -> list[list[int]]:
    """The connection table for an input of (channels, height, width). `pool` and `stride` are (x, y) pairs.

    Outputs are listed by channel, row and column, and each window row by row, clipped to the input.
    "same" gives ceil(length / stride) outputs, and never pads on the left.

    >>> from poolkit.compat import tiny_dnn
    >>> tiny_dnn.connect((1, 2, 3), (2, 2), (2, 2), "same")
    [[0, 1, 3, 4], [2, 5]]
    """
    if pad_type not in ("valid", "same"):
        raise ValueError(f'connect: pad_type={pad_type!r} is unknown. Use "valid" or "same".')
    channels, height, width = lengths(shape, "shape", 3)
    (pool_x, pool_y), (stride_x, stride_y) = lengths(pool, "pool", 2), lengths(stride, "stride", 2)
    if pad_type == "valid" and (pool_x > width or pool_y > height):
        raise ValueError(f'connect: pool={pool!r} does not fit shape {shape!r}. Use pad_type="same".')

    def windows(size: int, taps: int, step: int) -> list[range]:
        starts = range(0, size if pad_type == "same" else size - taps + 1, step)
        return [range(start, min(start + taps, size)) for start in starts]

    return [
        [(channel * height + y) * width + x for y in rows for x in columns]
        for channel in range(channels)
        for rows in windows(height, pool_y, stride_y)
        for columns in windows(width, pool_x, stride_x)
    ]


def _matrix(array: Any, argument: str, function: str) -> Any:
    array = as_array(array, argument)
    if len(array.shape) != 2:
        raise ValueError(f"{function}: {argument} has shape {tuple(array.shape)}. Make it (samples, size).")
    return array
