"""The public table functions. Their signatures are spelled out for editors; `table_checks` checks them."""

from __future__ import annotations

import functools
from typing import Any

from poolkit.api.public import public
from poolkit.api.table_checks import (
    PoolingOptions,
    describe_gather,
    describe_gather_pool,
    describe_scatter,
    describe_segment_pool,
    find_count,
)
from poolkit.dispatch.call import Call


@public
def gather(
    table: Any,
    ids: Any,
    *,
    axis: int = 0,
    invalid: str = "raise",
    out: Any = None,
    accumulate: bool = False,
    padding_id: int | None = None,
) -> Call:
    """The rows `table[ids]`.

    Args:
        table: A NumPy, PyTorch, JAX, CuPy, PyOpenCL or Dask array. The result is of the same kind.
            A masked array's mask is gathered too, and skipped ids are masked.
        ids: Integers of any type and shape. Their axes take the place of `axis` in the result.
        axis: The axis of `table` that ids count along.
        invalid: What an id outside [0, rows) does: "raise", "skip" (its row is zeros), or "wrap"
            (negatives count from the end, and the rest raise).
        out: An array to write to and return.
        accumulate: Add into `out`. A skipped id then leaves its row alone.
        padding_id: A row that is read like any other but gets no gradient.

    >>> pk.gather([[1, 2], [3, 4], [5, 6]], [2, 0, 7], invalid="skip").tolist()
    [[5, 6], [1, 2], [0, 0]]
    """
    return describe_gather(table, ids, axis, invalid, out, accumulate, padding_id)


@public
def scatter(
    table: Any,
    ids: Any,
    rows: Any,
    reduce: str = "sum",
    *,
    axis: int = 0,
    invalid: str = "raise",
    scale: float = 1,
    offsets: Any = None,
    weights: Any = None,
) -> Call:
    """Fold `scale * rows[i]` into `table[ids[i]]` in place, and return `table`.

    JAX and Dask return a new array. The bits are the same on every run and at every thread count.

    Args:
        rows: An array shaped like `gather(table, ids, axis=axis)`, or one number for all of it.
        reduce: "sum"; "max" or "min", where the old row takes part and wins ties; or "set", where the
            last id wins.
        scale: A number that multiplies every row, such as minus a learning rate. JAX may trace it.
        offsets: Bags of ids, as for `gather_pool`. `rows[b]` then goes to every id of bag b.
        weights: A further factor for each id, as for `gather_pool`.

    >>> pk.scatter(np.zeros(3), [2, 0, 2], [1.0, 2.0, 4.0]).tolist()
    [2.0, 0.0, 5.0]
    """
    return describe_scatter(table, ids, rows, reduce, axis, invalid, scale, offsets, weights)


@public
def gather_pool(
    table: Any,
    ids: Any,
    offsets: Any = None,
    reduce: str = "sum",
    *,
    axis: int = 0,
    weights: Any = None,
    divisor: str = "weights",
    invalid: str = "raise",
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    ddof: int = 0,
    return_indices: bool = False,
    out: Any = None,
    padding_id: int | None = None,
) -> Call:
    """Reduce each bag of rows, `table[ids[offsets[b]:offsets[b + 1]]]`, without gathering them.

    Args:
        ids: 1-D with `offsets`. Without, 2-D or a list of lists, a bag a row. None means all the
            table's rows in order.
        offsets: One entry more than there are bags, from 0 to the number of ids and never falling.
        reduce: "sum", "mean", "max", "min", "var", "std", "median" or "logsumexp".
        weights: A factor for each id, in a sum or a mean. Further axes cover those that follow `axis`:
            (ids, heads) weighs a table of (rows, heads, width).
        divisor: What a mean with `weights` divides by: "weights" for their sum, or "count" for the
            number of ids. A bag whose divisor is 0 is empty.
        invalid: As for `gather`. Skipped ids do not count in a mean.
        where: A mask that broadcasts to the table. Elements where it is false are left out, as are the
            masked elements of a masked array, whose result is masked where nothing is left.
        skipna: Leave out NaN.
        fill: The result of an empty bag. By default 0; but under `skipna` or a mask, NaN for any float
            result but a sum.
        ddof: "var" and "std" divide by the count less this, and are NaN where that is not positive.
        return_indices: Also return each winner's row in the table, or -1, as int64.
        out: An array to write to and return.
        padding_id: A row that is left out of every bag.

    >>> pk.gather_pool([[1, -2], [3, -4], [5, -6]], [[0, 1], [], [2]], reduce="max").tolist()
    [[3, -2], [0, 0], [5, -6]]
    """
    pooling = PoolingOptions(reduce, weights, divisor, skipna, fill, return_indices, out, where, ddof)
    return describe_gather_pool(table, ids, offsets, axis, invalid, padding_id, pooling)


@functools.partial(public, complete=find_count)
def segment_pool(
    x: Any,
    segments: Any,
    reduce: str = "sum",
    *,
    count: int | None = None,
    axis: int = 0,
    ids: Any = None,
    weights: Any = None,
    divisor: str = "weights",
    invalid: str = "raise",
    where: Any = None,
    skipna: bool = False,
    fill: float | None = None,
    ddof: int = 0,
    return_indices: bool = False,
    out: Any = None,
) -> Call:
    """Reduce the rows of `x` that share an id in `segments`. Arguments are as for `gather_pool`, and:

    Args:
        segments: Sorted or not: the row of the result that each row goes to. With several axes it covers
            as many of `x`, from `axis` on, as zones cover a raster. Masked entries are left out.
        count: The result's rows. By default those of `out`, or else the largest segment plus one.
        ids: Reduce `x[ids]` without building it. For a graph, `ids` are the edges' sources and
            `segments` their targets. `invalid` applies to both.

    >>> pk.segment_pool([1.0, 2.0, 3.0, 5.0], [2, 0, 2, 2], "mean").tolist()
    [2.0, 0.0, 3.0]
    """
    pooling = PoolingOptions(reduce, weights, divisor, skipna, fill, return_indices, out, where, ddof)
    return describe_segment_pool(x, segments, count, axis, ids, invalid, pooling)
