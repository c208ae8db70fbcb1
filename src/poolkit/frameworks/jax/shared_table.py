"""`vmap` over the ids of one table, as a single longer lookup.

A batch of lookups would also do, but its gradient holds a whole table for each example before it is summed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from poolkit.frameworks.jax.sharding import is_sharded
from poolkit.spec.dtypes import dtype_of
from poolkit.spec.index_map import Bags, Ids
from poolkit.spec.problem import Problem, Shape
from poolkit.spec.table import GatherScatter


class Lookup(NamedTuple):
    problem: GatherScatter
    operands: list[Any]
    result_shape: Shape  # with the mapped axis at `axis`
    axis: int


def as_one_lookup(problem: Problem, count: int, operands: Sequence[Any]) -> Lookup | None:
    """None for any other work. Each operand has a leading axis, of length 1 for the table."""
    if not isinstance(problem, GatherScatter) or problem.accumulates or problem.factors:
        return None
    index_map = problem.index_map
    is_lookup = isinstance(index_map.source, Ids) and not isinstance(index_map.target, Ids)
    if not is_lookup or index_map.batch or problem.winners or problem.counts or not count:
        return None

    table, *others = operands
    if isinstance(index_map.target, Bags) and any(is_sharded(jax.typeof(each)) for each in others):
        return None  # offsets cannot be joined where they lie
    specs = list(problem.inputs.values())[1:]
    others = [jnp.broadcast_to(each, (count, *spec.shape)) for each, spec in zip(others, specs, strict=True)]
    joined = replace(index_map, shape=(count, *index_map.shape))
    if isinstance(index_map.target, Bags):
        offsets = [] if index_map.target.dtype is None else [_joined_offsets(others.pop(), index_map.count)]
        bags = Bags(count * index_map.target.rows, dtype_of(offsets[0].dtype) if offsets else None)
        joined = replace(index_map, shape=(count * index_map.shape[0], *index_map.shape[1:]), target=bags)
        others = [each.reshape(joined.shape[0], *each.shape[2:]) for each in others] + offsets
    shape = (*index_map.outer, count, *index_map.row_shape("target"), *index_map.inner)
    return Lookup(replace(problem, index_map=joined), [table[0], *others], shape, index_map.axis)


def _joined_offsets(offsets: Any, ids_each: int) -> Any:
    offsets = offsets.astype(int)
    starts = jnp.arange(len(offsets) + 1) * ids_each
    # Joining hides each example's first and last offset, so a bad one is passed on as -1.
    is_whole = (offsets[:, :1] == 0) & (offsets[:, -1:] == ids_each)
    return jnp.append(jnp.where(is_whole, offsets[:, :-1] + starts[:-1, None], -1), starts[-1])
