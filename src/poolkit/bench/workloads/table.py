"""Gathers, scatters and bags on a float32 table."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from poolkit.bench.workloads.base import (
    Array,
    Arrays,
    Expected,
    Position,
    Workload,
    random_array,
    scaled_length,
    spots,
)

ZIPF_EXPONENT = 1.2
STEP_SCALE = -0.125  # minus the learning rate of a bag's SGD step


@dataclass(frozen=True)
class Table(Workload):
    """`op` is "gather", "scatter", "gather_pool", "segment_pool" (an edge list) or "bag_step" (SGD)."""

    op: str
    table: tuple[int, ...]
    count: int
    ids: str
    bag: int = 1
    reduce: str = "sum"
    segments: int = 0

    @property
    def bags(self) -> int:
        return self.count // self.bag

    @property
    def updates_table(self) -> bool:
        return self.op in ("scatter", "bag_step")

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.table if self.updates_table else (self.segments or self.bags, *self.table[1:])

    def scaled(self, factor: float) -> Self:
        return replace(
            self,
            table=(scaled_length(self.table[0], factor), *self.table[1:]),
            count=scaled_length(self.bags, factor) * self.bag,
            segments=self.segments and scaled_length(self.segments, factor),
        )

    def _draw_ids(self, generator: np.random.Generator) -> Array:
        rows = self.table[0]
        if self.ids == "uniform":
            return generator.integers(0, rows, self.count)
        shares = np.cumsum(np.arange(1, rows + 1) ** -ZIPF_EXPONENT)
        ranks = np.searchsorted(shares, generator.random(self.count) * shares[-1])
        return np.asarray(generator.permutation(rows).take(ranks))

    def arrays(self, aligned: bool) -> Arrays:
        generator = np.random.default_rng(0)
        arrays = {"table": random_array(self.table, aligned), "ids": self._draw_ids(generator)}
        if self.updates_table:
            arrays["rows"] = random_array((self.bags, *self.table[1:]), aligned, seed=1)
        if self.op in ("gather_pool", "bag_step"):
            arrays["offsets"] = np.arange(0, self.count + 1, self.bag)
        if self.segments:
            arrays["segments"] = generator.integers(0, self.segments, self.count)
        return arrays

    def traffic(self, arrays: Arrays) -> list[tuple[int, int]]:
        """A table row counts once, however often it is named."""
        row = math.prod(self.table[1:]) * arrays["table"].itemsize
        touched = int(np.count_nonzero(np.bincount(arrays["ids"]))) * row
        read = touched + sum(array.nbytes for name, array in arrays.items() if name != "table")
        return [(read, touched if self.updates_table else self.result_shape[0] * row)]

    def expected(self, arrays: Arrays) -> list[Expected]:
        if self.updates_table:
            # Most rows of a large table stay as they are, so look mainly at rows that ids name.
            named = [
                (int(arrays["ids"][at]), *rest) for at, *rest in spots((self.count, *self.table[1:]), 32)
            ]
            values = {at: self._updated_at(arrays, at) for at in (*named, *spots(self.table, 8))}
            # Peers add the 200,000 updates of a hot row one by one in float32.
            return [Expected(self.table, values, 1e-4 + 5e-8 * self.count * (self.ids == "zipf"))]
        tolerance = 0 if self.op == "gather" else 1e-4
        return [Expected.sampled(self.result_shape, lambda at: self._result_at(arrays, at), tolerance)]

    def _updated_at(self, arrays: Arrays, position: Position) -> float:
        sources = np.flatnonzero(arrays["ids"] == position[0]) // self.bag
        added = arrays["rows"][(sources, *position[1:])].sum(dtype=np.float64)
        return float(arrays["table"][position] + added * (STEP_SCALE if self.op == "bag_step" else 1))

    def _result_at(self, arrays: Arrays, position: Position) -> Any:
        row, *column = position
        chosen = arrays["segments"] == row if self.segments else slice(row * self.bag, (row + 1) * self.bag)
        return getattr(np, self.reduce)(arrays["table"][(arrays["ids"][chosen], *column)].astype(np.float64))
