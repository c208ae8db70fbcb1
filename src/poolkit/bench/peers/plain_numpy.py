"""NumPy alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from poolkit.bench.trial import Trial
from poolkit.bench.workloads.base import Array, Arrays
from poolkit.bench.workloads.table import STEP_SCALE, Table


def table_trial(xp: Any, work: Table, arrays: Arrays) -> Trial:
    """`xp` is NumPy, or CuPy, which spells all of this alike."""
    table, ids = arrays["table"], arrays["ids"]
    bags = ids.reshape(-1, work.bag)

    def add_at(table: Array, ids: Array, rows: Array) -> Array:
        xp.add.at(table, ids, rows)
        return table

    if work.op == "gather":
        return Trial("take", lambda: table.take(ids, 0))
    if work.op == "gather_pool":
        return Trial(f"take, {work.reduce}", lambda: getattr(table.take(bags, 0), work.reduce)(1))
    if work.op == "scatter":
        return Trial("add.at", lambda: add_at(table, ids, arrays["rows"]))
    if work.op == "bag_step":
        return Trial("add.at", lambda: add_at(table, bags, arrays["rows"][:, None] * STEP_SCALE))
    segments, shape = arrays["segments"], work.result_shape
    return Trial("take, add.at", lambda: add_at(xp.zeros(shape, table.dtype), segments, table.take(ids, 0)))


def numpy(work: Table, arrays: Arrays, _: object) -> list[Trial]:
    return [table_trial(np, work, arrays)]
