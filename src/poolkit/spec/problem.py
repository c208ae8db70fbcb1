"""What every computation declares, so that planning and the frameworks need to know no operation by name."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from poolkit.spec.classes import OCTAVES_BELOW, length_class, typical
from poolkit.spec.dtypes import DType
from poolkit.spec.sizes import power_of_two_at_least

Shape = tuple[int, ...]
Strides = tuple[int, ...]  # in bytes
Order = tuple[int, ...]  # axes, from outermost to innermost in memory
# What a GPU does about a bad id, offset or index: have the host wait for a check and raise; stop the device,
# as PyTorch does; or leave the id out and clamp the offset. A CPU has no need to wait, and always raises.
Checking = Literal["wait", "trap", "none"]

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

    @property
    def mutated(self) -> tuple[str, ...]:
        """The inputs that are updated in place beside the first output, such as an optimiser's state."""
        return ()

    @property
    def lengths(self) -> dict[str, int]:
        """The counts and batch sizes, which say how much work there is but not what it is."""
        return {}

    @property
    def constants(self) -> dict[str, float]:
        """Each is a float if the kernels take it as one, and else an int."""
        return {}

    @property
    def arguments(self) -> dict[str, float]:
        """What a launch passes before the arrays, so that one plan serves other values."""
        return self.lengths | self.constants

    def _changed(self, arguments: Mapping[str, float]) -> Self:
        """With new values for some of the arguments."""
        raise NotImplementedError

    def given(self, values: Sequence[float]) -> Self:
        """The same work with other arguments."""
        pairs = zip(self.arguments.items(), values, strict=True)
        # By their text, which tells the zeros apart and lets NaN equal NaN.
        changes = {name: new for (name, old), new in pairs if new is not old and str(new) != str(old)}
        return self._changed(changes) if changes else self

    def length_axes(self) -> dict[tuple[str, int], tuple[str, int]]:
        """For each operand and axis that a length sizes: that length, and the axis's excess over it."""
        names, unit = list(self.lengths), 1 << 64  # beyond any real size, so the marks can be read back
        marked = self._changed({name: unit * mark for mark, name in enumerate(names, 1)}) if names else self
        return {
            (operand, axis): (names[size // unit - 1], size % unit)
            for operand, spec in {**marked.inputs, **marked.outputs}.items()
            for axis, size in enumerate(spec.shape)
            if size >= unit
        }

    @property
    def fixed(self) -> frozenset[str]:
        """The arguments that this problem does not let vary, such as the lengths of inner axes."""
        return frozenset(length for (_, axis), (length, _) in self.length_axes().items() if axis)

    def rounded(self, fixed: Collection[str], *, by_octaves: bool = False) -> Self:
        """What is planned for all problems whose arguments are of the same classes, or equal if `fixed`."""
        # Offsets are one more than their bags, and a call's key has the class of the array's length.
        excess = dict(sorted(self.length_axes().values()))
        lengths = {
            name: length_class(n + excess.get(name, 0)) - excess.get(name, 0)
            for name, n in self.lengths.items()
        }
        shapes = (spec.shape for spec in {**self.inputs, **self.outputs}.values())
        if by_octaves and all(math.prod(filter(None, shape)) < OCTAVES_BELOW for shape in shapes):
            lengths = {name: n and power_of_two_at_least(n) for name, n in lengths.items()}
        classes = lengths | {name: typical(constant) for name, constant in self.constants.items()}
        return self.given([own if name in fixed else classes[name] for name, own in self.arguments.items()])

    def checking(self, check: Checking) -> Self:
        """The same work, with another answer to bad indices if it has any."""
        return self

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
