"""Each library's way of making an everyday call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import poolkit as pk
from poolkit.bench.trial import Trial
from poolkit.bench.workloads.base import Array, Arrays
from poolkit.bench.workloads.everyday import Everyday


def poolkit(work: Everyday, arrays: Arrays, _: object) -> Iterator[Trial]:
    x, ids, table, k = arrays["x"], arrays.get("ids"), arrays.get("table"), work.size
    calls = {
        "group_sum": partial(pk.segment_pool, x, ids, count=k),
        "scatter": partial(pk.scatter, table, ids, x),
        "gather": partial(pk.gather, table, ids),
        "rolling_mean": partial(pk.avg_pool, x, k, stride=1, padding="causal"),
        "box": partial(pk.avg_pool, x, (k, k), stride=1, padding="same", dtype=x.dtype),
        "holed_raster": partial(
            pk.avg_pool, x, (k, k), padding=(0, (k // 2, 0)), edge=("omit", "wrap"), skipna=True
        ),
    }
    calls["trailing_mean"] = partial(calls["rolling_mean"], skipna=True)
    if "mask" in arrays:
        calls[work.op] = partial(pk.avg_pool, x, axes=1, where=arrays["mask"][..., None], keepdims=False)
    yield Trial(work.op, calls.get(work.op) or partial(pk.max_pool, x, (k, k), stride=1, padding="same"))


def _trailing_mean(x: Array, window: int) -> Any:
    present = ~np.isnan(x)
    totals, counts = np.where(present, x, 0).cumsum(dtype=np.float64), present.cumsum()
    totals[window:] -= totals[:-window]
    counts[window:] -= counts[:-window]
    return totals / counts


def _with_gaps(xp: Any, work: Everyday, x: Any, mask: Any) -> Iterator[Trial]:
    """`xp` is NumPy or PyTorch, which spell these alike."""
    if work.op == "masked_mean":
        rows, cast = mask[:, None], partial(xp.asarray, dtype=x.dtype)
        yield Trial("matmul", lambda: (cast(rows) @ x)[:, 0] / mask.sum(1, keepdims=True))
        if xp is np:
            yield Trial("mean(where=)", lambda: x.mean(1, where=mask[..., None]))
        else:
            yield Trial("multiply, sum", lambda: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
    elif work.op == "holed_raster":
        bins = work.result_shape[0], work.size, -1, work.size
        yield Trial("roll, nanmean", lambda: xp.nanmean(xp.roll(x, work.size // 2, 1).reshape(bins), (1, 3)))
    elif work.op == "trailing_mean" and xp is np:
        yield Trial("cumsum", partial(_trailing_mean, x, work.size))


def numpy(work: Everyday, arrays: Arrays, _: object) -> Iterator[Trial]:
    if not work.has_ids:
        yield from _with_gaps(np, work, arrays["x"], arrays.get("mask"))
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


def pytorch(work: Everyday, arrays: Arrays, _: object) -> Iterator[Trial]:
    import torch

    data = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if not work.has_ids:
        yield from _with_gaps(torch, work, data["x"], data.get("mask"))
        return
    x, ids, table = data["x"], data["ids"], data["table"]
    if work.op == "gather":
        yield Trial("index_select", lambda: table.index_select(0, ids))
        return
    target: Callable[[], Any] = (lambda: table) if work.op == "scatter" else partial(torch.zeros_like, table)
    each = ids if x.dim() == 1 else ids[:, None].expand_as(x)
    yield Trial("index_add_", lambda: target().index_add_(0, ids, x))
    yield Trial("scatter_add_", lambda: target().scatter_add_(0, each, x))


def bottleneck(work: Everyday, arrays: Arrays, _: object) -> Iterator[Trial]:
    import bottleneck

    if work.op in ("rolling_mean", "trailing_mean"):
        yield Trial("move_mean", partial(bottleneck.move_mean, arrays["x"], work.size, 1))


def opencv(work: Everyday, arrays: Arrays, _: object) -> Iterator[Trial]:
    import cv2

    if work.op == "box":
        yield Trial("blur", partial(cv2.blur, arrays["x"], (work.size, work.size)), interior_only=True)
