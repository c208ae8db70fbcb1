"""poolkit itself, called as its users call it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import poolkit as pk
from poolkit.bench.trial import Call, Trial
from poolkit.bench.workloads.base import Arrays
from poolkit.bench.workloads.filters import Filter
from poolkit.bench.workloads.table import STEP_SCALE, Table
from poolkit.bench.workloads.window import POST_SCALE, Window


def arguments(work: Window) -> dict[str, Any]:
    """The keywords that a user would write, for an array whose pooled axes are `work.axes`."""
    keywords: dict[str, Any] = {}
    if work.stride != work.window:
        keywords["stride"] = work.stride
    if any(work.padding):
        keywords["padding"] = work.padding[0]
    if work.layout == "last":
        keywords["axes"] = work.axes
    return keywords


def operation(work: Window) -> Callable[..., Any]:
    return pk.max_pool if work.op == "max" else pk.avg_pool


def window_call(work: Window, stored: Mapping[str, Any]) -> Call:
    pool, x, keywords = operation(work), stored["x"], arguments(work)
    if work.post:
        keywords["post"] = [pk.post.add(stored["bias"]), pk.post.linear(POST_SCALE, 0), pk.post.relu()]
    if not work.train:
        return partial(pool, x, work.window, **keywords)

    def step() -> tuple[Any, Any]:
        result, backward = pk.vjp(pool, x, work.window, **keywords)
        return result, backward(stored["grad"])

    return step


def table_call(work: Table, arrays: Mapping[str, Any], **keywords: Any) -> Call:
    table, ids, rows, offsets = (arrays.get(name) for name in ("table", "ids", "rows", "offsets"))
    calls = {
        "gather": partial(pk.gather, table, ids),
        "scatter": partial(pk.scatter, table, ids, rows),
        "gather_pool": partial(pk.gather_pool, table, ids, offsets, work.reduce),
        "bag_step": partial(pk.scatter, table, ids, rows, offsets=offsets, scale=STEP_SCALE),
        "segment_pool": partial(pk.segment_pool, table, arrays.get("segments"), count=work.segments, ids=ids),
    }
    return partial(calls[work.op], **keywords)


def filter_call(work: Filter, x: Any) -> Call:
    keywords: dict[str, Any] = {"stride": work.stride, "padding": work.padding}
    if work.op == "quantile":
        keywords["q"] = work.q
    if work.nan:
        keywords["skipna"] = True
    if work.op == "median" and "float" not in work.dtype:
        keywords["dtype"] = x.dtype
    keywords |= {"footprint": work.footprint} if work.disk else {"window": work.window}
    return partial(getattr(pk, f"{work.op}_pool"), x, **keywords)


def poolkit(work: Window | Table | Filter, arrays: Arrays, _: object) -> Iterator[Trial]:
    if isinstance(work, Window):
        stored = {name: work.stored(array) for name, array in arrays.items()}
        yield Trial(f"{work.op}_pool", window_call(work, stored), work.logical)
    elif isinstance(work, Table):
        yield Trial(work.op, table_call(work, arrays))
    else:
        yield Trial(f"{work.op}_pool", filter_call(work, arrays["x"]))
