"""A weighted mean as the quotient of two sums, for frameworks that differentiate more than once.

A problem's own derivatives take its sums of weights for constants, which is right to first order
only.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

from poolkit.spec.dtypes import BOOL, DType, work_dtype
from poolkit.spec.problem import Problem, Shape
from poolkit.spec.table import GatherScatter
from poolkit.spec.window import Pool


class Operations(NamedTuple):
    """A framework's own, which it can differentiate."""

    solve: Callable[[Problem, Sequence[Any]], Any]  # gives the first output
    where: Callable[[Any, Any, Any], Any]
    cast: Callable[[Any, DType], Any]
    detach: Callable[[Any], Any]
    trues: Callable[[Shape], Any]


def is_weighted_mean(problem: Problem) -> TypeGuard[GatherScatter | Pool]:
    """Whether this is a mean whose divisor can have a derivative."""
    if isinstance(problem, Pool):  # with records, it is `vjp`'s
        return (
            problem.weights is not None
            and problem.result.is_float
            and not (problem.record_dtype or problem.post)
        )
    if not (
        isinstance(problem, GatherScatter) and problem.reduction.divides and problem.divisor == "weights"
    ):
        return False
    if problem.counts:  # `vjp` has asked for the gather-scatter's own derivatives
        return False
    return problem.weights is not None and problem.weights.is_float and problem.result.is_float


def weighted_mean(ops: Operations, problem: GatherScatter | Pool, inputs: Sequence[Any]) -> Any:
    if isinstance(problem, Pool):
        (total, weight), fill = _window_sums(ops, problem, inputs), problem.fill_value
    else:
        x, *others = inputs
        (terms, weights), fill = _sums(problem), problem.fill
        counted = x == x if problem.skipna else ops.trues(weights.inputs["x"].shape)
        total, weight = ops.solve(terms, inputs), ops.solve(weights, [counted, *others])
    is_empty = weight == 0
    # The derivative of a plain quotient squares the weight, which can leave the range of its type.
    unit = ops.detach(ops.where(is_empty, 1, weight))
    mean = ops.where(is_empty, fill, total / unit) / ops.where(is_empty, 1, weight / unit)
    return ops.cast(mean, problem.result)


def _window_sums(ops: Operations, pool: Pool, inputs: Sequence[Any]) -> tuple[Any, Any]:
    assert pool.weights
    work, (x, *masks, weights) = work_dtype(pool.source, pool.result, pool.weights.dtype), inputs

    def aligned(array: Any) -> Any:
        return array[(slice(None),) * pool.geometry.batch + (None,) * (x.ndim - array.ndim)]

    x, weights = ops.cast(x, work), aligned(ops.cast(weights, work))
    counted = ops.where(x == x, weights, math.nan if pool.skipna else weights)
    # What is left out may be NaN, and must reach no derivative.
    x = ops.where(x == x, x, 0) if pool.skipna else x
    x = ops.where(aligned(masks[0]) != 0, x, 0) if masks else x
    is_missing = pool.skipna and math.isnan(pool.cval)
    sums = replace(pool, op="sum", source=work, result=work, weights=None, fill=0.0)
    terms = replace(sums, skipna=False, min_count=0, cval=0.0 if is_missing else float(pool.cval))
    total = ops.solve(terms, [x * weights, *masks])
    return total, ops.solve(replace(sums, cval=math.nan if is_missing else 1.0), [counted, *masks])


def _sums(problem: GatherScatter) -> tuple[GatherScatter, GatherScatter]:
    index_map = replace(problem.index_map, check="none")  # the terms have been along the same links
    terms = GatherScatter(
        problem.index_map,
        "sum",
        problem.source,
        problem.arithmetic,
        problem.weights,
        skipna=problem.skipna,
        factors=problem.masks,
    )
    if not problem.has_gaps:  # every column of a head has the same weights
        inner = index_map.heads + (1,) * (len(index_map.inner) - index_map.head_axes)
        index_map = replace(index_map, outer=(1,) * len(index_map.outer), inner=inner)
    return terms, GatherScatter(
        index_map, "sum", BOOL, problem.arithmetic, problem.weights, factors=problem.masks
    )
