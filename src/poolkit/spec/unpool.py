"""Putting values back at the flat positions that max pooling reported, and the reverse."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from poolkit.spec.dtypes import DType
from poolkit.spec.problem import SEED, ArraySpec, Checking, Problem, Shape, Step


@dataclass(frozen=True)
class Placement(Problem):
    """Indices are flat and row-major within `size`. -1 places nothing; any other outside is an IndexError.

    Under "set", of several values with one index the last in row-major order is placed; "sum" adds them.
    """

    shape: Shape  # of the values and of the indices
    axes: tuple[int, ...]  # ascending
    size: Shape  # of the full array along `axes`
    reduce: Literal["set", "sum"]
    dtype: DType
    index: DType
    check: Checking = "wait"

    @property
    def full_shape(self) -> Shape:
        sizes = dict(zip(self.axes, self.size, strict=True))
        return tuple(sizes.get(number, size) for number, size in enumerate(self.shape))

    @property
    def lengths(self) -> dict[str, int]:
        return {"batch": self.shape[0]} if self.shape and 0 not in self.axes else {}

    def _changed(self, arguments: Mapping[str, Any]) -> Self:
        return replace(self, shape=(arguments["batch"], *self.shape[1:]))

    def checking(self, check: Checking) -> Self:
        return replace(self, check=check)

    def batched(self, count: int) -> Self:
        return replace(self, shape=(count, *self.shape), axes=tuple(number + 1 for number in self.axes))

    @property
    def differentiable(self) -> tuple[str, ...]:
        return (next(iter(self.inputs)),)

    def gradient(self, name: str, seed: DType) -> Step:
        reverse = UnpoolGradient if isinstance(self, Unpool) else Unpool
        problem = reverse(self.shape, self.axes, self.size, self.reduce, seed, self.index, "none")
        return Step(problem, (SEED, "indices"))

    def tangent(self, name: str, seed: DType) -> Step:
        return Step(replace(self, dtype=seed, check="none"), (SEED, "indices"))


@dataclass(frozen=True)
class Unpool(Placement):
    """Zeros, with the values at their indices."""

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        return {"values": ArraySpec(self.shape, self.dtype), "indices": ArraySpec(self.shape, self.index)}

    @property
    def outputs(self) -> dict[str, ArraySpec]:
        return {"full": ArraySpec(self.full_shape, self.dtype)}


@dataclass(frozen=True)
class UnpoolGradient(Placement):
    """For each value that was placed, the full array's element at its index; 0 for the rest."""

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        full = ArraySpec(self.full_shape, self.dtype)
        return {"full": full, "indices": ArraySpec(self.shape, self.index)}

    @property
    def outputs(self) -> dict[str, ArraySpec]:
        return {"values": ArraySpec(self.shape, self.dtype)}
