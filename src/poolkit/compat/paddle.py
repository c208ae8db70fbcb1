"""PaddlePaddle's table kernels.

Two faults of the originals are not reproduced: `select_from` checks its ids, and `add_to_rows` uses no
atomics, so it gives the same bits on every run.
"""

from __future__ import annotations

from typing import Any

from poolkit.api.coercion import as_array
from poolkit.api.table import gather, scatter

__all__ = ["add_to_rows", "select_from", "select_rows"]


def select_rows(out: Any, table: Any, ids: Any) -> Any:
    """`out[i] += table[ids[i]]`, skipping ids outside the table. Returns `out`.

    >>> from poolkit.compat import paddle
    >>> paddle.select_rows(np.ones((2, 2)), np.array([[1.0, 2.0], [3.0, 4.0]]), [1, -1]).tolist()
    [[4.0, 5.0], [1.0, 1.0]]
    """
    return gather(table, ids, invalid="skip", out=out, accumulate=True)


def add_to_rows(table: Any, rows: Any, ids: Any) -> Any:
    """`table[ids[i]] += rows[i]`, skipping ids outside the table. Returns `table`.

    >>> from poolkit.compat import paddle
    >>> paddle.add_to_rows(np.zeros((2, 1)), np.array([[1.0], [2.0], [4.0]]), [1, 2, 1]).tolist()
    [[0.0], [5.0]]
    """
    return scatter(table, ids, rows, invalid="skip")


def select_from(dst: Any, src: Any, ids: Any) -> Any:
    """`dst[i] = src[ids[i]]` for vectors. An id outside `src` raises. Returns `dst`.

    >>> from poolkit.compat import paddle
    >>> paddle.select_from(np.zeros(3, int), np.array([7, 8, 9]), [2, 2, 0]).tolist()
    [9, 9, 7]
    """
    lengths = [tuple(as_array(array, name).shape) for name, array in (("dst", dst), ("ids", ids))]
    if lengths[0] != lengths[1]:
        raise ValueError(
            f"select_from: dst has shape {lengths[0]} and ids {lengths[1]}. Give them one length."
        )
    return gather(src, ids, out=dst)
