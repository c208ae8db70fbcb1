"""Dask arrays. A problem becomes a graph of smaller problems, which workers plan and compile themselves."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Self

import dask.array as da
import numpy as np

from poolkit.dispatch.frameworks import bind_to
from poolkit.frameworks.dask.fetching import fetched
from poolkit.frameworks.dask.graph import Chunks, Graph, as_dask, check_chunk
from poolkit.frameworks.dask.pool_gradient import pool_gradient
from poolkit.frameworks.dask.pooling import pooled
from poolkit.frameworks.dask.reducing import folded
from poolkit.frameworks.dask.unpooling import placed
from poolkit.frameworks.immutable import check_out
from poolkit.spec.index_map import Identity
from poolkit.spec.problem import Order, Problem
from poolkit.spec.table import Dot, GatherScatter
from poolkit.spec.unpool import Placement
from poolkit.spec.window import Pool, PoolGradient


class Chunked(tuple[int, ...]):
    """A row-major order that also carries chunks, so that a gradient is cut like its argument."""

    chunks: Chunks

    @classmethod
    def like(cls, array: Any) -> Self:
        order = cls(range(array.ndim))
        order.chunks = array.chunks
        return order


def solve(problem: Problem, inputs: Sequence[Any], out: Any = None, order: Order | None = None) -> list[Any]:
    check_out(problem, out, "Dask")
    arrays = dict(zip(problem.inputs, inputs, strict=True))
    for name, array in (arrays if out is None else arrays | {"table": out}).items():
        _check_chunks(array, name)
    wish = order.chunks if isinstance(order, Chunked) else None
    if isinstance(problem, GatherScatter) and out is not None:
        arrays["out"], wish = out, out.chunks
    known = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    arrays = {name: as_dask(array) for name, array in arrays.items()}
    graph = Graph(problem, arrays.values(), wish, known)
    match problem:
        case Pool():
            return pooled(graph, problem, arrays)
        case PoolGradient():
            return [pool_gradient(graph, problem, arrays, wish)]
        case Placement():
            return [placed(graph, problem, arrays, wish)]
        case Dot():
            return [fetched(graph, problem, arrays)]
        case GatherScatter() if isinstance(problem.index_map.target, Identity):
            return [fetched(graph, problem, arrays)]
        case GatherScatter():
            return folded(graph, problem, arrays, wish)
    raise NotImplementedError(f"{type(problem).__name__} cannot run on Dask arrays. Compute them first.")


bind = functools.partial(bind_to, solve)


def layout_reader(kind: type) -> None:
    """Building a graph takes far longer than checking a call."""


def order_of(array: Any) -> Order | None:
    return Chunked.like(array) if isinstance(array, da.Array) else None


def copy(array: Any) -> Any:
    _check_chunks(array, "an operand")
    return as_dask(array).copy()


def _check_chunks(array: Any, name: str) -> None:
    if isinstance(array, np.ndarray):
        return
    if da.Array is not da.core.Array:
        raise NotImplementedError(
            'Dask\'s experimental "array.query-planning" is on, and its arrays cannot be built from a task '
            'graph. Call dask.config.set({"array.query-planning": False}) before importing dask.array.'
        )
    if not isinstance(array, da.Array):
        raise TypeError(
            f"{name} is a {type(array).__name__}. Pass a Dask array, such as its .to_dask_array()."
        )
    if np.isnan(array.size):
        raise ValueError(f"{name} has chunks of unknown size. Call {name}.compute_chunk_sizes() first.")
    check_chunk(array._meta, name, is_meta=True)
