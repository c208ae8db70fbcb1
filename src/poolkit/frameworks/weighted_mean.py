"""A weighted mean as the quotient of two sums, for frameworks that differentiate more than once.

The gather-scatter's own derivatives take its sums of weights for constants, which is right to first order
only.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

from poolkit.spec.dtypes import BOOL, DType
from poolkit.spec.problem import Problem, Shape
from poolkit.spec.table import GatherScatter


class Operations(NamedTuple):
    """A framework's own, which it can differentiate."""

    solve: Callable[[Problem, Sequence[Any]], Any]  # gives the first output
    where: Callable[[Any, Any, Any], Any]
    cast: Callable[[Any, DType], Any]
    detach: Callable[[Any], Any]
    trues: Callable[[Shape], Any]


def is_weighted_mean(problem: Problem) -> TypeGuard[GatherScatter]:
    """Whether this is a mean whose divisor can have a derivative."""
    if not (
        isinstance(problem, GatherScatter) and problem.reduction.divides and problem.divisor == "weights"
    ):
        return False
    if problem.counts:  # `vjp` has asked for the gather-scatter's own derivatives
        return False
    return problem.weights is not None and problem.weights.is_float and problem.result.is_float


def weighted_mean(ops: Operations, problem: GatherScatter, inputs: Sequence[Any]) -> Any:
    x, *others = inputs
    terms, weights = _sums(problem)
    counted = x == x if problem.skipna else ops.trues(weights.inputs["x"].shape)
    total, weight = ops.solve(terms, inputs), ops.solve(weights, [counted, *others])
    is_empty = weight == 0
    # The derivative of a plain quotient squares the weight, which can leave the range of its type.
    unit = ops.detach(ops.where(is_empty, 1, weight))
    mean = ops.where(is_empty, problem.fill, total / unit) / ops.where(is_empty, 1, weight / unit)
    return ops.cast(mean, problem.result)


def _sums(problem: GatherScatter) -> tuple[GatherScatter, GatherScatter]:
    index_map = problem.index_map
    terms = GatherScatter(
        index_map,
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
