"""Each library's way of making an everyday call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import poolkit as pk
from poolkit.bench.peers import Options
from poolkit.bench.trial import Trial
from poolkit.bench.workloads.base import Array, Arrays
from poolkit.bench.workloads.everyday import Everyday


def poolkit(work: Everyday, arrays: Arrays, options: Options) -> Iterator[Trial]:
    x, ids, table, k = arrays["x"], arrays.get("ids"), arrays.get("table"), work.size
    calls = {
        "group_sum": partial(pk.segment_pool, x, ids, count=k),
        "scatter": partial(pk.scatter, table, ids, x),
        "gather": partial(pk.gather, table, ids),
        "rolling_mean": partial(pk.avg_pool, x, k, stride=1, padding="causal"),
        "box": partial(pk.avg_pool, x, (k, k), stride=1, padding="same", dtype=x.dtype),
    }
    yield Trial(work.op, calls.get(work.op) or partial(pk.max_pool, x, (k, k), stride=1, padding="same"))


def numpy(work: Everyday, arrays: Arrays, options: Options) -> Iterator[Trial]:
    if not work.has_ids:
        return
    x, ids, table = arrays["x"], arrays["ids"], arrays["table"]

    def add_at(target: Array) -> Array:
        np.add.at(target, ids, x)
        return target

    def bincount() -> Any:
        if x.ndim == 1:
            return np.bincount(ids, x, work.size)
        return np.stack([np.bincount(ids, column, work.size) for column in x.T], 1)

    if work.op == "gather":
        yield Trial("take", lambda: table.take(ids, 0))
    elif work.op == "scatter":
        yield Trial("add.at", lambda: add_at(table))
        yield Trial("bincount", lambda: np.add(table, bincount(), out=table))
    else:
        yield Trial("add.at", lambda: add_at(np.zeros_like(table)))
        yield Trial("bincount", bincount)


def torch(work: Everyday, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import torch

    if not work.has_ids:
        return
    torch.set_num_threads(options.threads)
    x, ids, table = (torch.from_numpy(arrays[name]) for name in ("x", "ids", "table"))
    if work.op == "gather":
        yield Trial("index_select", lambda: table.index_select(0, ids))
        return
    target: Callable[[], Any] = (lambda: table) if work.op == "scatter" else partial(torch.zeros_like, table)
    each = ids if x.dim() == 1 else ids[:, None].expand_as(x)
    yield Trial("index_add_", lambda: target().index_add_(0, ids, x))
    yield Trial("scatter_add_", lambda: target().scatter_add_(0, each, x))


def bottleneck(work: Everyday, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import bottleneck

    if work.op == "rolling_mean":
        yield Trial("move_mean", partial(bottleneck.move_mean, arrays["x"], work.size, 1))


def opencv(work: Everyday, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import cv2

    cv2.setNumThreads(options.threads)
    if work.op == "box":
        yield Trial("blur", partial(cv2.blur, arrays["x"], (work.size, work.size)), interior_only=True)
