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
from poolkit.spec.elements import element_of
from poolkit.spec.links import Bags, Ids
from poolkit.spec.problem import Problem, Shape
from poolkit.spec.table import Fold


class Lookup(NamedTuple):
    problem: Fold
    operands: list[Any]
    result_shape: Shape  # with the mapped axis at `axis`
    axis: int


def as_one_lookup(problem: Problem, count: int, operands: Sequence[Any]) -> Lookup | None:
    """None for any other work. Each operand has a leading axis, of length 1 for the table."""
    if not isinstance(problem, Fold) or problem.accumulates or problem.shares:
        return None
    links = problem.links
    is_lookup = isinstance(links.source, Ids) and not isinstance(links.target, Ids)
    if not is_lookup or links.batch or problem.winners or problem.counts or not count:
        return None

    table, *others = operands
    if isinstance(links.target, Bags) and any(is_sharded(jax.typeof(each)) for each in others):
        return None  # offsets cannot be joined where they lie
    specs = list(problem.inputs.values())[1:]
    others = [jnp.broadcast_to(each, (count, *spec.shape)) for each, spec in zip(others, specs, strict=True)]
    joined = replace(links, shape=(count, *links.shape))
    if isinstance(links.target, Bags):
        offsets = [] if links.target.element is None else [_joined_offsets(others.pop(), links.count)]
        bags = Bags(count * links.target.rows, element_of(offsets[0].dtype) if offsets else None)
        joined = replace(links, shape=(count * links.shape[0], *links.shape[1:]), target=bags)
        others = [each.reshape(joined.shape) for each in others] + offsets
    shape = (*links.outer, count, *links.row_shape("target"), *links.inner)
    return Lookup(replace(problem, links=joined), [table[0], *others], shape, links.axis)


def _joined_offsets(offsets: Any, ids_each: int) -> Any:
    offsets = offsets.astype(int)
    starts = jnp.arange(len(offsets) + 1) * ids_each
    # Joining hides each example's first and last offset, so a bad one is passed on as -1.
    is_whole = (offsets[:, :1] == 0) & (offsets[:, -1:] == ids_each)
    return jnp.append(jnp.where(is_whole, offsets[:, :-1] + starts[:-1, None], -1), starts[-1])
