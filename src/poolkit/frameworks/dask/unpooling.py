"""Unpooling and its gradient. An index may point anywhere in its plane, so a task has whole planes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from poolkit.frameworks.dask.graph import (
    Array,
    Chunks,
    Graph,
    auto_chunks,
    blocks,
    named,
    runs_of,
    solve,
    spans,
)
from poolkit.spec.unpool import Placement


def placed(graph: Graph, problem: Placement, arrays: Mapping[str, Any], wish: Chunks | None) -> Any:
    ((shape, dtype),) = problem.outputs.values()
    largest = auto_chunks(problem.full_shape, dtype.size, dict.fromkeys(problem.axes, -1))
    first = next(iter(arrays.values()))
    per_axis = [
        [range(size)] if axis in problem.axes else spans(min(first.chunks[axis], largest[axis], key=max))
        for axis, size in enumerate(shape)
    ]

    def read(array: Any, block: tuple[range, ...]) -> Any:
        own = [range(array.shape[axis]) if axis in problem.axes else span for axis, span in enumerate(block)]
        return graph.read(array, [runs_of(span) for span in own])

    results = {
        index: graph.add(_place, problem, named({name: read(array, block) for name, array in arrays.items()}))
        for index, block in blocks(per_axis)
    }
    (result,) = graph.arrays(results, [(tuple(tuple(map(len, each)) for each in per_axis), dtype.numpy)])
    return result.rechunk(wish) if wish else result


def _place(problem: Placement, arrays: dict[str, Array]) -> list[Array]:
    return list(solve(replace(problem, shape=arrays["indices"].shape), arrays).values())
