"""Calls so small that their time is that of getting to the kernel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from poolkit.bench.workloads.base import Arrays, Expected, Workload, random_array

IMAGE, TABLE_ROWS, BAG = (1, 8, 8, 8), 1000, 10
BATCHES = 64


@dataclass(frozen=True)
class SmallCall(Workload):
    """A 2x2 max pool in some spelling, or lookups in which each batch has another count than the last.

    `op` is "dtype", "post", "numpy_window", "functional", "embedding" or "embedding_bag".
    """

    op: str
    count: int = 0  # of the first batch's ids; the others have from half to twice as many
    width: int = 0
    train: bool = False

    def arrays(self, aligned: bool) -> Arrays:
        if not self.count:
            return {"x": random_array(IMAGE, aligned)}
        aligned = True  # both libraries get tensors, and those start on a cache line
        generator = np.random.default_rng(0)
        others = generator.permutation(np.setdiff1d(np.arange(self.count // 2, 2 * self.count), self.count))
        return {
            "table": random_array((TABLE_ROWS, self.width), aligned),
            "ids": generator.integers(0, TABLE_ROWS, 2 * self.count),
            "grad": random_array((2 * self.count, self.width), aligned, seed=1),
            "counts": np.append(self.count, others[: BATCHES - 1]),
        }

    def expected(self, arrays: Arrays) -> list[Expected]:
        """Of the first batch."""
        if not self.count:
            pooled = arrays["x"].reshape(*IMAGE[:2], 4, 2, 4, 2).max((3, 5))
            results = [np.maximum(pooled, 0) if self.op == "post" else pooled]
        else:
            ids, bag = arrays["ids"][: self.count], BAG if self.op == "embedding_bag" else 1
            results = [np.add.reduceat(arrays["table"][ids], np.arange(0, self.count, bag))]
            if self.train:
                results.append(np.zeros_like(arrays["table"]))
                np.add.at(results[1], ids, arrays["grad"][np.arange(self.count) // bag])
        return [Expected.sampled(each.shape, each.__getitem__, 1e-4) for each in results]
