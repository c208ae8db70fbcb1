"""A problem's derivatives, which take the same path as any call: deriving one outlasts a small kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

from poolkit.dispatch.cache import cached
from poolkit.dispatch.call import Call, dispatch
from poolkit.dispatch.frameworks import Framework, framework_of
from poolkit.spec.dtypes import FLOAT32, dtype_of
from poolkit.spec.problem import SEED, Order, Problem, Step

Mode = Literal["gradient", "tangent"]


class Derivative:
    """For one operand of a recording problem, and of any that differs from it only in its arguments.

    `sources` are the operands that it reads: none if it is zero. TypeError if there is no rule. The result is
    `framework`'s if all that it is made from is NumPy's.
    """

    def __init__(
        self, problem: Problem, mode: Mode, name: str, order: Order | None, framework: Framework | None = None
    ) -> None:
        problem.recording([name])
        self._problem, self._mode, self._name = problem, mode, name
        self._order, self._framework, self._lengths = order, framework, len(problem.lengths)
        self._describe = self.describe  # one object, which a key compares at a glance
        is_zero = name not in problem.differentiable
        self.sources: tuple[str, ...] = () if is_zero else getattr(problem, mode)(name, FLOAT32).sources

    @classmethod
    def of(cls, *arguments: Any) -> Self:
        return cached((cls, *arguments), lambda: cls(*arguments))

    def take(self, arguments: Sequence[Any], arrays: tuple[Any, ...]) -> Any:
        """From the problem's arguments, and an array for each of `sources`."""
        lengths = self._lengths
        return dispatch(
            self._describe, arrays, {"count": arguments[:lengths], "constants": arguments[lengths:]}
        )

    def describe(self, *arrays: Any, count: Sequence[Any], constants: Sequence[Any]) -> Any:
        problem = self._problem.given([*count, *constants])
        seed = arrays[self.sources.index(SEED)]
        step: Step = getattr(problem, self._mode)(self._name, dtype_of(seed.dtype))
        return Call(step.problem, arrays, order=self._order, bind=framework_of(arrays, self._framework).bind)
