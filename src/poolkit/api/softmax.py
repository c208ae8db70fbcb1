"""Softmax within segments: each segment's maximum, the sum of exp(x - maximum), and a quotient.

The reductions and gathers are table calls. The arithmetic between them is PyTorch's or JAX's own, which they
can differentiate to any order, and for every other kind of array it is post-ops on a window of one element.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from poolkit import post
from poolkit.api.coercion import as_zero_filled, is_masked, spec_of
from poolkit.api.pool import sum_pool
from poolkit.api.public import public
from poolkit.api.table import gather, gather_pool, segment_pool
from poolkit.api.table_checks import find_count
from poolkit.dispatch.call import Call, dispatch
from poolkit.dispatch.frameworks import Binding, framework_of
from poolkit.spec.dtypes import DType, mean_dtype, work_dtype
from poolkit.spec.index_map import Bags, Identity, IndexMap
from poolkit.spec.post import PostOp
from poolkit.spec.problem import Order, Problem
from poolkit.spec.table import GatherScatter


@functools.partial(public, complete=find_count)
def segment_softmax(
    x: Any, segments: Any = None, *, offsets: Any = None, count: int | None = None, axis: int = 0
) -> Call:
    """The softmax of the rows of `x` that share a segment, column by column. It is shaped like `x`.

    Args:
        segments: The segment of each row, sorted or not. For attention over a graph, the edges' targets.
        offsets: In place of `segments`: where each run of consecutive rows starts, as for `gather_pool`.
        count: The number of segments. By default the largest plus one.
        axis: The axis of `x` that rows lie along.

    >>> pk.segment_softmax([1.0, 7.0, 1.0], [0, 1, 0]).tolist()
    [0.5, 1.0, 0.5]
    """
    if (segments is None) == (offsets is None):
        raise ValueError("give either segments or offsets.")
    if is_masked(x) or is_masked(segments):
        raise TypeError("a mask would be lost. Pass x.filled(-inf), which gives those elements no share.")
    if offsets is None:
        call = segment_pool.__wrapped__(x, segments, "max", count=count, axis=axis)  # type: ignore[attr-defined]
    else:
        call = gather_pool.__wrapped__(x, None, offsets, "max", axis=axis)  # type: ignore[attr-defined]
        if count is not None and count != (bags := call.problem.index_map.rows("target")):
            raise ValueError(f"count={count!r}, but the offsets have {bags} segments. Leave count out.")
        call.read_values = count is not None  # so that it is compared every time
    return replace(call, bind=_bind, operands={"x": "x"})  # type: ignore[no-any-return]


def _bind(maxima: Problem, inputs: Sequence[Any], out: None, order: Order | None) -> Binding:
    """The call's problem is that of the segments' maxima, whose operands are those of the whole."""
    unpack = _unpacker(maxima)
    return Binding(lambda *operands: (_softmax(*unpack(operands)),))


def bind_softmax_vjp(
    maxima: Problem, inputs: Sequence[Any], out: None, order: Order | None, *, gradients: int | None
) -> Binding:
    """The outputs are the result and `backward`, which gives a tuple of so many `gradients`, or one bare."""
    unpack = _unpacker(maxima)

    def run(*operands: Any) -> tuple[Any, ...]:
        x, segments, result = unpack(operands)
        y = _softmax(x, segments, result)
        kept = _elementwise(y, result)  # the caller may change the result in place

        def backward(grad: Any) -> Any:
            gradient = _gradient(kept, segments, result, grad)
            return gradient if gradients is None else (gradient,) * gradients

        return y, backward

    return Binding(run)


def _unpacker(maxima: Problem) -> Callable[[Sequence[Any]], tuple[Any, _Segments, DType]]:
    assert isinstance(maxima, GatherScatter)
    are_offsets, axis = isinstance(maxima.index_map.target, Bags), maxima.index_map.axis
    count_at, result = list(maxima.arguments).index("target.rows"), mean_dtype(maxima.source)
    invalid = "raise" if maxima.index_map.check == "wait" else "skip"
    return lambda given: (
        given[-2],
        _Segments(given[-1], are_offsets, given[count_at], axis, invalid),
        result,
    )


class _Segments(NamedTuple):
    routing: Any
    are_offsets: bool
    length: int
    axis: int
    invalid: Any

    def totals(self, x: Any, reduce: str) -> Any:
        """Shaped like `x`: each element's segment, reduced. Only the maxima check, to wait once on a GPU."""
        invalid = self.invalid if reduce == "max" else "skip"
        if not self.are_offsets:
            reduced = segment_pool(
                x, self.routing, reduce, count=self.length, axis=self.axis, invalid=invalid
            )
            return gather(reduced, self.routing, axis=self.axis, invalid="skip")
        reduced = gather_pool(x, None, self.routing, reduce, axis=self.axis, invalid=invalid)
        return dispatch(_describe_repeats, (reduced, self.routing, self.axis), {"count": x.shape[self.axis]})


def _describe_repeats(rows: Any, offsets: Any, axis: int, count: Any) -> Call:
    rows = as_zero_filled(rows, "rows")
    shape, dtype = spec_of(rows, "rows")
    bags = Bags(shape[axis], spec_of(offsets, "offsets").dtype)
    index_map = IndexMap((count,), bags, Identity(), shape[:axis], shape[axis + 1 :], check="none")
    return Call(GatherScatter(index_map, "set", dtype, dtype), (rows, offsets))


def _elementwise(x: Any, dtype: DType, *steps: PostOp) -> Any:
    return sum_pool(x, (1,), stride=1, padding="same", dtype=dtype.numpy, post=steps)


def _softmax(x: Any, segments: _Segments, result: DType) -> Any:
    work = work_dtype(result)
    if own := getattr(framework_of([x]), "elementwise", None):
        x = own.cast(x, work)
        powers = own.exp(x - segments.totals(own.detach(x), "max"))
        return own.cast(powers / segments.totals(powers, "sum"), result)
    powers = _elementwise(x, work, post.sub(segments.totals(x, "max")), post.exp())
    return _elementwise(powers, result, post.div(segments.totals(powers, "sum")))


def _gradient(y: Any, segments: _Segments, result: DType, grad: Any) -> Any:
    """y * (grad - the segment's sum of y * grad)."""
    grad = as_zero_filled(grad, "grad")
    if (shape := spec_of(grad, "grad").shape) != tuple(y.shape):
        raise ValueError(f"backward: grad has shape {shape}; it must have the result's, {tuple(y.shape)}.")
    expected = segments.totals(_elementwise(grad, work_dtype(result), post.mul(y)), "sum")
    return _elementwise(grad, result, post.sub(expected), post.mul(y))
