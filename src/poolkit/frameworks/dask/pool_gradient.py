"""The gradient of window pooling: each tile's own, added back to where the tile was read from."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.task_spec import List

from poolkit.backends.reference.rounding import rounded
from poolkit.frameworks.dask.graph import (
    Array,
    Chunks,
    Graph,
    Node,
    auto_chunks,
    chunk_ends,
    cut,
    named,
    pieces,
    solve,
)
from poolkit.frameworks.dask.parts import BlockTiling, Part, local_pool, tap_counts
from poolkit.spec.dtypes import FLOAT64, DType, argmax_dtype, work_dtype
from poolkit.spec.problem import Shape
from poolkit.spec.window import Pool, PoolGradient


def pool_gradient(graph: Graph, problem: PoolGradient, arrays: Mapping[str, Any], wish: Chunks | None) -> Any:
    chunks = wish or auto_chunks(problem.geometry.shape, problem.result.size, {})
    ends = chunk_ends(chunks)
    tiling = BlockTiling(problem.pool, chunks)
    arrays = {name: tiling.aligned(name, array) for name, array in arrays.items()}
    # Where tiles share elements, their gradients are added before the one rounding.
    is_shared = any(axis.overlaps or axis.repeats for axis in problem.geometry.windows)
    work = replace(problem, result=work_dtype(problem.result)) if is_shared else problem

    terms: dict[tuple[int, ...], list[Node]] = defaultdict(list)
    places = defaultdict(list)
    for tile in (tile for _, tiles in tiling for tile in tiles):
        operands = named({name: tiling.read(graph, name, array, tile) for name, array in arrays.items()})
        gradient = graph.add(_stretch_gradient if tiling.is_split else _block_gradient, work, tile, operands)
        targets = list(itertools.product(*map(pieces, (part.runs for part in tile), ends)))
        for target in targets:
            index, place = tuple(each.chunk for each in target), tuple(each.place for each in target)
            terms[index].append(gradient if len(targets) == 1 else graph.add(cut, gradient, place))
            places[index].append(tuple(each.inside for each in target))
    results = {}
    for index in np.ndindex(*map(len, chunks)):
        shape = tuple(each[number] for each, number in zip(chunks, index, strict=True))
        results[index] = graph.add(_add_up, shape, problem.result, tuple(places[index]), List(*terms[index]))
    return graph.arrays(results, [(chunks, problem.result.numpy)])[0]


def _block_gradient(problem: PoolGradient, tile: Sequence[Part], arrays: dict[str, Array]) -> Array:
    return solve(replace(problem, pool=local_pool(problem.pool, tile, arrays)), arrays)["dx"]


def _stretch_gradient(problem: PoolGradient, tile: Sequence[Part], arrays: dict[str, Array]) -> Array:
    """A stretch knows nothing of its window's count, so the seed is divided, or dropped, beforehand."""
    pool = problem.pool
    op = "sum" if pool.reduction.divides else pool.op
    local = local_pool(pool, tile, arrays, op=op, divisor="valid", min_count=1, counts=None)
    if pool.selects:
        dtype = argmax_dtype(local.geometry.taps)
        arrays = arrays | {"argmax": _local_argmax(pool, tile, arrays["argmax"]).astype(dtype.numpy)}
        return solve(replace(problem, pool=replace(local, argmax=dtype)), arrays)["dx"]
    counts = arrays.get("counts", tap_counts(pool, tile, "valid"))
    is_full = counts >= max(pool.min_count, 1)
    seed = arrays["dy"].astype(np.float64)
    if pool.reduction.divides:
        seed /= np.where(
            is_full, counts if pool.divisor == "valid" else tap_counts(pool, tile, pool.divisor), 1
        )
    arrays = arrays | {"dy": np.where(is_full, seed, 0)}
    for name in {"out", *pool.records} & set(arrays):
        arrays[name] = np.where(is_full, arrays[name], np.zeros((), arrays[name].dtype))
    return solve(replace(problem, pool=local, seed=FLOAT64), arrays)["dx"]


def _local_argmax(pool: Pool, tile: Sequence[Part], argmax: Array) -> Array:
    """Tap numbers within a stretch, and -1 where the winner lies in another."""
    is_inside = argmax != ~argmax.dtype.type(0)
    numbers = np.where(is_inside, argmax, 0).astype(np.int64).ravel()
    local = np.zeros(argmax.shape, np.int64)
    all_taps = np.unravel_index(numbers, [axis.window for axis in pool.geometry.windows])
    for part, taps in zip((tile[number] for number in pool.geometry.axes), all_taps, strict=True):
        assert part.axis is not None
        own = taps.reshape(argmax.shape) - part.first_tap
        is_inside &= (own >= 0) & (own < part.axis.window)
        local = local * part.axis.window + own
    return np.where(is_inside, local, -1)


def _add_up(
    shape: Shape, dtype: DType, places: Sequence[tuple[slice, ...]], terms: Sequence[Array]
) -> list[Array]:
    if list(places) == [tuple(slice(0, size, 1) for size in shape)] and terms[0].shape == shape:
        return [terms[0].astype(dtype.numpy, copy=False)]
    total = np.zeros(shape)
    with np.errstate(all="ignore"):
        for place, term in zip(places, terms, strict=True):
            target = total[place]
            repeated = tuple(axis for axis in range(term.ndim) if term.shape[axis] != target.shape[axis])
            target += term.sum(repeated, np.float64, keepdims=True) if repeated else term
        return [rounded(total, dtype)]
