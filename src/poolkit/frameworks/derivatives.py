"""A problem's derivatives, which take the same path as any call: deriving one outlasts a small kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from poolkit.dispatch.cache import cached
from poolkit.dispatch.call import Call, dispatch
from poolkit.dispatch.frameworks import Framework, framework_of
from poolkit.dispatch.key import Length, Token
from poolkit.spec.dtypes import FLOAT32, dtype_of
from poolkit.spec.problem import SEED, Order, Problem, Step

Mode = Literal["gradient", "tangent"]


class Derivatives(Token):
    """Those of a recording problem, and of any that differs from it only in its arguments."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.operands = problem, [*problem.inputs, *problem.outputs]
        self._lengths = len(problem.lengths)
        self._sources: dict[tuple[Mode, str], tuple[str, ...]] = {}

    @classmethod
    def of(cls, problem: Problem) -> Derivatives:
        return cached((cls, problem), lambda: cls(problem))

    def sources(self, mode: Mode, name: str) -> tuple[str, ...]:
        """The operands that one derivative reads: none if it is zero, and TypeError if there is no rule."""
        if (mode, name) not in self._sources:
            self.problem.recording([name])
            is_zero = name not in self.problem.differentiable
            self._sources[mode, name] = () if is_zero else getattr(self.problem, mode)(name, FLOAT32).sources
        return self._sources[mode, name]

    def take(
        self,
        mode: Mode,
        name: str,
        arguments: Sequence[Any],
        operands: Mapping[str, Any],
        order: Order | None,
        framework: Framework | None = None,
    ) -> Any:
        """`operands` holds the seed. The result is `framework`'s if all that it is made from is NumPy's."""
        lengths = [Length(each) if type(each) is int else each for each in arguments[: self._lengths]]
        arrays = [operands[source] for source in self.sources(mode, name)]
        settings = self, mode, name, order, framework, lengths, arguments[self._lengths :]
        return dispatch(Derivatives._describe, (*settings, *arrays), {})

    def _describe(
        self,
        mode: Mode,
        name: str,
        order: Order | None,
        framework: Framework | None,
        lengths: Sequence[Any],
        constants: Sequence[float],
        *arrays: Any,
    ) -> Call:
        problem = self.problem.given([*(int(n) if type(n) is Length else n for n in lengths), *constants])
        seed = arrays[self.sources(mode, name).index(SEED)]
        step: Step = getattr(problem, mode)(name, dtype_of(seed.dtype))
        return Call(step.problem, arrays, order=order, bind=framework_of(arrays, framework).bind)
