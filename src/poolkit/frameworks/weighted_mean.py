"""A weighted mean as the quotient of two sums, for frameworks that differentiate more than once.

The fold's own derivatives take its sums of weights for constants, which is right to first order only.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

from poolkit.frameworks.derivatives import per_problem
from poolkit.spec.elements import BOOL, Element
from poolkit.spec.problem import Problem, Shape
from poolkit.spec.table import Fold


class Operations(NamedTuple):
    """A framework's own, which it can differentiate."""

    solve: Callable[[Problem, Sequence[Any]], Any]  # gives the first output
    where: Callable[[Any, Any, Any], Any]
    cast: Callable[[Any, Element], Any]
    detach: Callable[[Any], Any]
    trues: Callable[[Shape], Any]


def is_weighted_mean(problem: Problem) -> TypeGuard[Fold]:
    """Whether this is a mean whose divisor can have a derivative."""
    if not (isinstance(problem, Fold) and problem.op == "mean" and problem.divisor == "weights"):
        return False
    if problem.counts:  # `vjp` has asked for the fold's own derivatives
        return False
    return problem.weights is not None and problem.weights.is_float and problem.result.is_float


def weighted_mean(ops: Operations, fold: Fold, inputs: Sequence[Any]) -> Any:
    x, *others = inputs
    terms, weights = _sums(fold)
    counted = x == x if fold.skipna else ops.trues(weights.inputs["x"].shape)
    total, weight = ops.solve(terms, inputs), ops.solve(weights, [counted, *others])
    is_empty = weight == 0
    # The derivative of a plain quotient squares the weight, which can leave the range of its type.
    unit = ops.detach(ops.where(is_empty, 1, weight))
    mean = ops.where(is_empty, fold.fill, total / unit) / ops.where(is_empty, 1, weight / unit)
    return ops.cast(mean, fold.result)


@per_problem
def _sums(fold: Fold) -> tuple[Fold, Fold]:
    links = fold.links
    terms = Fold(links, "sum", fold.source, fold.arithmetic, fold.weights, skipna=fold.skipna)
    if not fold.skipna:  # every column has the same weights
        links = replace(links, outer=(1,) * len(links.outer), inner=(1,) * len(links.inner))
    return terms, Fold(links, "sum", BOOL, fold.arithmetic, fold.weights)
