"""Segment reductions as in `jax.ops`: ids out of range are dropped, and ties share an extreme's gradient."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import concrete_or_error
from jax.lax import GatherScatterMode

from poolkit.api.table import gather, segment_pool
from poolkit.jax._choice import ours_on_cpu

_EMPTY = {"sum": 0, "max": -math.inf, "min": math.inf}
_DROPPING = (GatherScatterMode.FILL_OR_DROP, GatherScatterMode.PROMISE_IN_BOUNDS)


def _stand_in(reduce: str, summary: str) -> Any:
    def function(
        data: Any,
        segment_ids: Any,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: GatherScatterMode | str | None = None,
        out_sharding: Any = None,
    ) -> Any:
        count: Any = jnp.max(segment_ids) + 1 if num_segments is None else num_segments
        if not jax.export.is_symbolic_dim(count):
            count = concrete_or_error(int, count, f"segment_{reduce} needs a static num_segments.")
        settings = indices_are_sorted, unique_indices, bucket_size, mode, out_sharding
        return _compiled(data, segment_ids, reduce, count, settings)

    function.__name__ = function.__qualname__ = f"segment_{reduce}"
    function.__doc__ = f"`jax.ops.segment_{reduce}`. {summary}"
    return function


segment_sum = _stand_in("sum", "Long sums are always added in blocks, whatever `bucket_size` is.")
segment_max = _stand_in("max", "An empty segment gives -inf.")
segment_min = _stand_in("min", "An empty segment gives inf.")


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _compiled(data: Any, ids: Any, reduce: str, count: int, settings: tuple[Any, ...]) -> Any:
    *_, bucket_size, mode, out_sharding = settings
    mode = GatherScatterMode.from_any(mode)

    def theirs(data: Any, ids: Any) -> Any:
        return getattr(jax.ops, f"segment_{reduce}")(data, ids, count, *settings)

    def ours(data: Any, ids: Any) -> Any:
        return _sum(data, ids, count) if reduce == "sum" else _extreme(reduce, count, data, ids)

    has_an_id_a_row = ids.ndim == 1 and ids.shape == data.shape[:1] and jnp.issubdtype(ids.dtype, jnp.integer)
    # Ties share a gradient bucket by bucket, which is JAX's to reproduce.
    is_usual = mode in _DROPPING and out_sharding is None and (reduce == "sum" or bucket_size is None)
    return ours_on_cpu(ours, theirs, data, ids) if has_an_id_a_row and is_usual else theirs(data, ids)


def _sum(data: Any, ids: Any, count: int) -> Any:
    return segment_pool(data, ids, count=count, invalid="skip")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(reduce: str, count: int, data: Any, ids: Any) -> Any:
    return segment_pool(data, ids, reduce, count=count, invalid="skip", fill=_EMPTY[reduce])


@_extreme.defjvp
def _mean_over_ties(reduce: str, count: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    data, ids = primals
    extremes = _extreme(reduce, count, data, ids)
    wins = data == gather(extremes, ids, invalid="skip")
    ties = _sum(wins, ids, count) + (extremes == _EMPTY[reduce])  # what a result starts from can tie too
    total = _sum(jnp.where(wins, tangents[0], 0), ids, count)
    return extremes, (total / ties.clip(1).astype(jnp.float32)).astype(extremes.dtype)
