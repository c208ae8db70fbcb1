"""What every computation declares, so that planning and the frameworks need to know no operation by name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from poolkit.spec.dtypes import DType

Shape = tuple[int, ...]
Strides = tuple[int, ...]  # in bytes
Order = tuple[int, ...]  # axes, from outermost to innermost in memory

SEED = "seed"  # in a Step: the incoming gradient or tangent


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: DType

    def batched(self, count: int) -> ArraySpec:
        return ArraySpec((count, *self.shape), self.dtype)


@dataclass(frozen=True)
class Step:
    """One derivative, which is the first output of `problem`.

    `sources` says what to pass for each input of `problem`, in order: SEED, or the name of an input or
    output of the problem that is being differentiated.
    """

    problem: Problem
    sources: tuple[str, ...]


class Problem(ABC):
    """A frozen, hashable, picklable description of one computation on arrays of known shapes and types.

    The first output is the result: it alone can be differentiable, and it alone can be the caller's `out`.
    """

    @property
    @abstractmethod
    def inputs(self) -> Mapping[str, ArraySpec]:
        """The arrays that are read, in the order that they are passed."""

    @property
    @abstractmethod
    def outputs(self) -> Mapping[str, ArraySpec]:
        """The arrays that are written, in the order that they are returned."""

    @property
    def updates(self) -> bool:
        """Whether the old contents of the first output are read, so that the caller must supply it."""
        return False

    def result_order(self, order: Order) -> Order | None:
        """The outputs' memory order, given the first input's. None is row-major."""
        return order if len(order) == len(next(iter(self.outputs.values())).shape) else None

    @abstractmethod
    def batched(self, count: int) -> Problem:
        """The same work `count` times over: every input and output gains a leading axis."""

    @property
    def differentiable(self) -> tuple[str, ...]:
        """The operands that the result depends on smoothly. The rest, such as masks, have no gradient."""
        return ()

    def recording(self, names: Collection[str]) -> Problem:
        """This problem with any further outputs that its derivatives for `names` need, after its own.

        Raises TypeError where there are no such derivatives.
        """
        return self

    def gradient(self, name: str, seed: DType) -> Step:
        """The gradient for one operand of a recording problem, from a seed shaped like the result."""
        raise NotImplementedError(f"{type(self).__name__} has no gradient for {name}")

    def tangent(self, name: str, seed: DType) -> Step:
        """What one operand's tangent (the seed) adds to the tangent of a recording problem's result."""
        raise NotImplementedError(f"{type(self).__name__} has no tangent for {name}")
