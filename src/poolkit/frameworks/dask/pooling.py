"""Window pooling, block by block."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from poolkit.backends.reference.rounding import divided, quotients, rounded
from poolkit.frameworks.dask.graph import Array, Graph, Node, Run, named, solve
from poolkit.frameworks.dask.partials import combine, solve_partial
from poolkit.frameworks.dask.parts import BlockTiling, Part, local_pool, tap_counts
from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import BOOL, FLOAT64, INT64, argmax_dtype, dtype_of, sum_dtype
from poolkit.spec.problem import ArraySpec
from poolkit.spec.reduction import Partial
from poolkit.spec.window import Pool

Tile = Sequence[Part]


def pooled(graph: Graph, pool: Pool, arrays: Mapping[str, Any]) -> list[Any]:
    tiling = BlockTiling(pool, arrays["x"].chunks)
    arrays = {name: tiling.aligned(name, array) for name, array in arrays.items()}
    post = [name for name in arrays if Pool.is_pooled(name)]
    data = [name for name in arrays if name not in post]

    def read(names: Sequence[str], tile: Tile) -> Node:
        return named({name: tiling.read(graph, name, arrays[name], tile) for name in names})

    results = {}
    for index, tiles in tiling:
        if tiling.is_split:
            ranked = _needs_ranks(pool, tiles)
            partials = [graph.add(_pool_stretch, pool, tile, ranked, read(data, tile)) for tile in tiles]
            whole = graph.merged(_merge, pool, partials)
            results[index] = graph.add(_finish, pool, tiles[0], whole, read(post, tiles[0]))
        else:
            results[index] = graph.add(_pool_block, pool, tiles[0], read([*data, *post], tiles[0]))
    layouts = [(tiling.chunks, spec.dtype.numpy) for spec in pool.outputs.values()]
    return [tiling.as_result(array) for array in graph.arrays(results, layouts)]


def _pool_block(pool: Pool, tile: Tile, arrays: dict[str, Array]) -> list[Array]:
    outputs = solve(local_pool(pool, tile, arrays), arrays)
    if "indices" in outputs:
        outputs["indices"] = _whole_indices(pool, tile, outputs["indices"])
    return list(outputs.values())


def _needs_ranks(pool: Pool, tiles: Sequence[Tile]) -> bool:
    """Tiles along the first pooled axis alone already come in the order of their taps."""
    interleave = any(
        tile[n].first_tap != tiles[0][n].first_tap for n in pool.geometry.axes[1:] for tile in tiles
    )
    return pool.selects and bool(pool.indices or pool.argmax or interleave)


def _pool_stretch(pool: Pool, tile: Tile, ranked: bool, arrays: dict[str, Array]) -> Partial:
    reduction = pool.reduction
    wide = sum_dtype(pool.source) if reduction.is_linear and not pool.source.is_float else FLOAT64
    local = local_pool(pool, tile, arrays, post=(), post_arrays=())
    local = replace(
        local,
        op="sum" if pool.reduction.divides else pool.op,
        result=pool.source if pool.selects else wide,
        divisor="valid",
        min_count=1,
        fill=reduction.default_fill(pool.source) if pool.selects or reduction.has_empty_value else 0,
        argmax=argmax_dtype(local.geometry.taps) if ranked else None,
        counts=INT64 if local.is_masked else None,
        record_dtype=None,
    )
    partial = solve_partial(replace(local, **reduction.partial(pool)), arrays, is_sum=reduction.is_linear)
    if "counts" not in partial:
        own = [replace(part, outputs=range(len(part.outputs))) for part in tile]
        partial["counts"] = tap_counts(local, own, "valid")
    if "indices" in partial:
        partial["indices"] = _whole_indices(pool, tile, partial["indices"])
    if ranked:
        parts = [tile[number] for number in pool.geometry.axes]
        taps = [
            part.first_tap + np.arange(a.window)
            for part, a in zip(parts, local.geometry.windows, strict=True)
        ]
        partial["rank"] = _renumbered(
            partial.pop("argmax"), taps, [axis.window for axis in pool.geometry.windows]
        )
    return partial


def _merge(pool: Pool, partials: Sequence[Partial]) -> Partial:
    def join(a: Partial, b: Partial) -> Partial:
        if pool.selects or pool.reduction.is_linear:
            return combine(pool.reduction, a, b)
        with np.errstate(all="ignore"):
            return {**pool.reduction.combine(pool, a, b), "counts": a["counts"] + b["counts"]}

    return functools.reduce(join, partials)


def _finish(pool: Pool, tile: Tile, whole: Partial, post: dict[str, Array]) -> list[Array]:
    """Windows of one tap apply the fill, the post-ops and the rounding just as the whole pooling would."""
    with np.errstate(all="ignore"):
        concluded = pool.reduction.conclude(pool, whole)
    values, counts = concluded["out"], whole["counts"]
    stays_whole = values.dtype.kind in "iuO" and not (pool.result.is_float or pool.post)
    if pool.reduction.divides:
        values = _mean(pool, tile, values, counts, stays_whole)
    if values.dtype == object:
        with np.errstate(over="ignore"):
            values = rounded(values, FLOAT64 if pool.post else pool.result)
    is_full = counts >= pool.min_count
    arrays = post | {"x": values, "where": is_full}
    single = [
        Part(part.outputs, (Run(0, size),), part.axis and Axis.sliding(size, 1, 1))
        for part, size in zip(tile, values.shape, strict=True)
    ]
    last = Pool(
        pool.geometry,
        "max",
        dtype_of(values.dtype),
        pool.result,
        where=ArraySpec(is_full.shape, BOOL),
        fill=pool.fill_value,
        post=pool.post,
        post_arrays=pool.post_arrays,
    )
    outputs = solve(local_pool(last, single, arrays), arrays)
    outputs["counts"] = np.broadcast_to(counts, values.shape)
    outputs |= {name: concluded[name] for name in pool.records}
    for name, source in (("indices", "indices"), ("argmax", "rank")):
        if name in pool.outputs:
            outputs[name] = np.where(is_full, whole[source], -1)
    return [outputs[name].astype(spec.dtype.numpy, copy=False) for name, spec in pool.outputs.items()]


def _mean(pool: Pool, tile: Tile, totals: Array, counts: Array, stays_whole: bool) -> Array:
    divisors = np.where(
        counts > 0, counts if pool.divisor == "valid" else tap_counts(pool, tile, pool.divisor), 1
    )
    if totals.dtype.kind != "f" and pool.source.size > 2 and (divisors % 1 == 0).all():
        # float64 might round these sums
        whole = divisors.astype(np.int64)
        totals, whole = totals.astype(object) * np.sign(whole), abs(whole)
        if stays_whole:
            return divided(totals, whole)
        return quotients(totals, whole, FLOAT64 if pool.post else pool.result)
    means: Array = totals.astype(np.float64) / divisors
    return means


def _whole_indices(pool: Pool, tile: Tile, indices: Array) -> Array:
    sizes = [axis.size for axis in pool.geometry.windows]
    parts = [tile[number] for number in pool.geometry.axes]
    if all(part.runs == ((0, size, 1),) for part, size in zip(parts, sizes, strict=True)):
        return indices
    return _renumbered(indices, [part.positions() for part in parts], sizes).astype(indices.dtype, copy=False)


def _renumbered(numbers: Array, coordinates: Sequence[Array], sizes: Sequence[int]) -> Array:
    """Row-major numbers in a part as numbers in the whole, given each axis's coordinates. None is -1."""
    is_none = numbers == ~numbers.dtype.type(0)
    if is_none.all():
        return np.full(numbers.shape, -1)
    local = np.unravel_index(
        np.where(is_none, 0, numbers).astype(np.int64).ravel(), list(map(len, coordinates))
    )
    whole = np.ravel_multi_index([each[at] for each, at in zip(coordinates, local, strict=True)], sizes)
    return np.where(is_none, -1, whole.reshape(numbers.shape))
