"""The terms of a tangent or a gradient, apart from the loops that add them up."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolkit.backends.gpu.codegen.builder import Builder, index_type
from poolkit.backends.gpu.codegen.emitter import Condition, both
from poolkit.backends.gpu.window.space import Windows, in_footprint
from poolkit.backends.gpu.window.stages import Arithmetic, Method, Sink, Source, runtime_arguments
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import F64, ScalarType, Value, storage
from poolkit.formulas.monoids import State, Total
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM, WindowSignature
from poolkit.formulas.windows import (
    Reader,
    apply_divisor,
    apply_share,
    is_unmasked,
    is_winner,
    tangent_term,
    winner_terms,
)
from poolkit.spec.dtypes import work_dtype
from poolkit.spec.window import PoolDerivative, PoolGradient, PoolTangent


def work_type(problem: PoolDerivative) -> ScalarType:
    pool = problem.pool
    if WindowSignature.of(pool).formula.has_steep_shares:
        return F64
    return storage(
        work_dtype(problem.seed, problem.result, *[pool.source, pool.result] * pool.reduction.shares_vary)
    )


def _divided(
    a: Arithmetic, term: Value, read: Reader, windows: Windows, output: Sequence[Value]
) -> tuple[Value, Condition]:
    def taps(which: str) -> Value:
        return windows.count(output, which).to(a.signature.count_type)

    term, is_tied = apply_divisor(a.signature, a.arguments, term, read, taps)
    return term, both(is_tied)


class Summing(Method):
    """A derivative's terms are simply added, whatever the pool does."""

    def __init__(self, problem: PoolDerivative, ty: ScalarType | None = None) -> None:
        super().__init__(problem.pool, any_order=True)
        self._seed, self._type = problem.seed, ty or work_type(problem)

    def bind(self, k: Builder) -> Arithmetic:
        signature = WindowSignature.of(self.pool)
        arguments = runtime_arguments(k, signature, self.pool, self._type)
        if self.pool.is_masked and "counts" not in self.pool.saved:
            # Only an empty window is short then, and the mask already keeps it from every element.
            signature = replace(signature, has_short_windows=False)
        return Arithmetic(k, signature, arguments, Total(self._seed, self._type))


class TangentTerms(Source):
    def __init__(self, problem: PoolTangent) -> None:
        self._problem, saved = problem, problem.pool.saved
        self.operands = ["dx", *(name for name in saved if not problem.is_pooled(name))]
        self.beside_output = [name for name in saved if problem.is_pooled(name) and name != "counts"]

    def lift(self, a: Arithmetic, read: Reader, present: Condition, tap: Value | int) -> State:
        (term,) = a.reduction.lift(a.k, read("dx"))
        assert isinstance(tap, Value)
        term, is_tied = tangent_term(a.k, a.signature, a.arguments, term, read, tap)
        is_kept = a.signature.has_winners or in_footprint(a.k, self._problem.geometry.footprint, tap)
        return a.only(both(present, is_tied, is_kept), (term,))


class TangentResults(Sink):
    outputs = ("dy",)

    def __init__(self, problem: PoolTangent) -> None:
        self._problem = problem
        self.operands = [name for name in problem.pool.saved if name == "counts"]

    def finish(
        self, a: Arithmetic, state: State, read: Reader, windows: Windows, output: Sequence[Value]
    ) -> dict[str, Value]:
        total, is_tied = _divided(a, state[0], read, windows, output)
        return {"dy": narrow(a.k, a.k.where(is_tied, total, 0), self._problem.result)}


@dataclass(frozen=True)
class Flow:
    """One pass of a gradient: each element sums a term from every window over it.

    A separable gradient takes the array's axes in order, through temporaries. Under max and min these also
    carry what is left of the winner's tap number: all windows that chose one row chose the same place in it.
    """

    problem: PoolGradient
    earlier: Sequence[str] = ()  # the temporaries of the pass before, if there is one
    later: Sequence[str] = ()  # those for the next
    tap_step: int = 1  # of the last dimension that this pass takes
    is_blocked: bool = False  # no sum is long, however long the windows

    @property
    def type(self) -> ScalarType:
        longest = max((axis.most_readers for axis in self.problem.geometry.windows), default=1)
        return F64 if longest > LONGEST_FLOAT32_SUM and not self.is_blocked else work_type(self.problem)

    @property
    def gathered(self) -> Sequence[str]:
        return self.earlier or [name for name in self.problem.inputs if self.problem.is_pooled(name)]

    @property
    def beside(self) -> Sequence[str]:
        return [name for name in self.problem.inputs if not (self.later or self.problem.is_pooled(name))]

    @property
    def written(self) -> Sequence[str]:
        return self.later or ["dx"]

    @property
    def state_types(self) -> list[ScalarType]:
        return [self.type, *[index_type(self.problem.geometry.taps)] * self.problem.pool.selects]

    def bind(self, k: Builder) -> Arithmetic:
        return Summing(self.problem, self.type).bind(k)

    def start(self, k: Builder) -> State:
        return (k.constant(0, self.type), k.constant(-1, self.state_types[-1]))[: max(len(self.later), 1)]

    def add(self, a: Arithmetic, total: State, term: State) -> State:
        return (total[0] + term[0], *map(a.k.maximum, total[1:], term[1:]))

    def term(
        self,
        a: Arithmetic,
        read: Reader,
        present: Condition,
        tap: Value,
        windows: Windows,
        output: Sequence[Value],
    ) -> State:
        """What one window gives to the element under its tap. Where none is `present`, `dy` reads as zero."""
        k, ty = a.k, self.type
        value = read(self.earlier[0]) if self.earlier else widen(k, read("dy"), self.problem.seed, ty)
        if a.signature.formula.interpolates:
            terms = winner_terms(a.signature, value, read)
            lower, upper = (k.select(is_winner(winner, tap), term, 0) for winner, term in terms)
            return (lower + upper,)
        if a.signature.selects:
            tap_number = read(self.gathered[1])
            if not self.later:
                return (k.select(is_winner(tap_number, tap), value, 0),)
            rest = tap_number.to(self.state_types[1]) - tap.to(self.state_types[1])
            is_chosen = both(present, rest.view(rest.type.unsigned) < self.tap_step)
            return k.where(is_chosen, value, 0), k.where(is_chosen, rest, -1)
        if self.earlier:
            return (value,)
        if self._shares_factor(a):
            return (value * self._share(a, windows, output),)
        value, is_tied = _divided(a, value, read, windows, output)
        is_tied = both(is_tied, in_footprint(k, self.problem.geometry.footprint, tap))
        value = apply_share(k, a.signature, a.arguments, value, read)
        stays_zero = a.signature.formula.is_linear and not a.signature.divisor and is_tied is True
        return (value if stays_zero else k.where(both(present, is_tied), value, 0),)

    def _shares_factor(self, a: Arithmetic) -> bool:
        """Whether an average's share is a product over the axes, and is needed too often to divide for it."""
        is_geometric = a.signature.divisor in ("valid", "padded", "window") and not a.signature.is_masked
        overlaps = any(axis.overlaps for axis in self.problem.geometry.windows)
        return is_geometric and overlaps and not (a.signature.has_short_windows or a.signature.has_footprint)

    def _share(self, a: Arithmetic, windows: Windows, output: Sequence[Value]) -> Value:
        counts = (axis.count(output[d], str(a.signature.divisor)) for d, axis in windows.axes.items())
        return functools.reduce(operator.mul, (1 / a.k.maximum(count, 1).to(self.type) for count in counts))

    def finish(self, a: Arithmetic, total: State, read: Reader) -> dict[str, Value]:
        if self.later:
            return dict(zip(self.later, total, strict=True))
        is_element = a.signature.has_winners or both(is_unmasked(a.k, a.signature, read))
        return {"dx": narrow(a.k, a.k.where(is_element, total[0], 0), self.problem.result)}


class GradientResults(Sink):
    """The end of a gradient whose sums a forward kernel has made."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self.operands, self.outputs = flow, flow.beside, flow.written

    def finish(
        self, a: Arithmetic, state: State, read: Reader, windows: Windows, output: Sequence[Value]
    ) -> dict[str, Value]:
        return self._flow.finish(a, state, read)
