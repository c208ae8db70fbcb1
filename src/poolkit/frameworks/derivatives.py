"""A problem's derivatives, remembered: deriving one takes longer than a GPU takes to solve it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from poolkit.backends.base import plan_cache, remember
from poolkit.spec.dtypes import dtype_of
from poolkit.spec.problem import Problem, Step

Answer = TypeVar("Answer")


def per_problem(derive: Callable[..., Answer]) -> Callable[..., Answer]:
    """Remember `derive(problem, *details)`. Repeated calls bring the very same problem."""
    answers: dict[tuple[Any, ...], tuple[Answer, Problem]] = plan_cache()

    @functools.wraps(derive)
    def recall(problem: Problem, *details: Any) -> Answer:
        # By identity, since problems with symbolic sizes have no hash. The entry keeps the id in use.
        if (entry := answers.get(key := (id(problem), *details))) is None:
            remember(answers, key, entry := (derive(problem, *details), problem))
        return entry[0]

    return recall


@per_problem
def recording(problem: Problem, *names: str) -> Problem:
    return problem.recording(names)


@per_problem
def derivative(problem: Problem, kind: Literal["gradient", "tangent"], name: str, seed: Any) -> Step | None:
    """For one operand and a seed of some type: None if it is zero, and TypeError if there is no rule."""
    problem.recording([name])
    return getattr(problem, kind)(name, dtype_of(seed)) if name in problem.differentiable else None
