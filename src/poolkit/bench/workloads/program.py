"""Workloads that are small programs rather than one call."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from poolkit.bench.workloads.base import Workload, scaled_length
from poolkit.bench.workloads.window import Window


@dataclass(frozen=True)
class Model(Workload):
    """One training step. `size` is an image's or volume's side, or the rows of an embedding table."""

    op: str
    batch: int
    size: int
    compiled: bool = False  # by `torch.compile`
    train: bool = True  # or else one pass of inference

    def scaled(self, factor: float) -> Self:
        size = scaled_length(self.size // 32, factor ** (1 / 3)) * 32
        return replace(self, batch=scaled_length(self.batch, factor), size=size)


@dataclass(frozen=True)
class GraphModel(Model):
    """Two layers on `size` nodes. Each step has other edges, up to `batch` of them."""

    width: int = 128

    def scaled(self, factor: float) -> Self:
        return replace(
            self, batch=scaled_length(self.batch, factor, 256), size=scaled_length(self.size, factor, 64)
        )


@dataclass(frozen=True)
class Recommender(Workload):
    """A training step of embedding tables under the optimiser `op`, with new ids and counts every time."""

    op: str
    fused: bool = False  # the tables alone, updated by their backward pass; or else a whole model
    tables: int = 26
    rows: int = 100_000
    width: int = 32
    batch: int = 2048
    longest: int = 19  # of the bags, which have at least one id

    def scaled(self, factor: float) -> Self:
        return replace(self, rows=scaled_length(self.rows, factor), batch=scaled_length(self.batch, factor))


@dataclass(frozen=True)
class FirstResult(Workload):
    """From a new interpreter's first import to its first result, with a warm disk cache."""

    call: Window


@dataclass(frozen=True)
class ColdCalls(Workload):
    """Each call once, in a new process with an empty disk cache."""

    calls: tuple[Window, ...]

    def scaled(self, factor: float) -> Self:
        return replace(self, calls=self.calls[: scaled_length(len(self.calls), factor)])
