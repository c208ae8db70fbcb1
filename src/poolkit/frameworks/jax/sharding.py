"""Operands that are sharded on a mesh's explicit axes, where an array's sharding is part of its type.

Along an axis whose positions are independent, each device solves its own shard, and the results stay
sharded. Any other axis is gathered first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, reshard

from poolkit.spec.index_map import Bags, Identity, Ids
from poolkit.spec.problem import Problem, Shape
from poolkit.spec.table import GatherScatter, TableProblem
from poolkit.spec.unpool import Placement
from poolkit.spec.window import Pool, PoolDerivative, WindowProblem

# An independent axis of a problem, as the axis that it is in each operand that has it.
Parallel = dict[str, int]


class Partition:
    """Where a problem's operands and results lie while it is solved, given the operands' types."""

    def __init__(self, problem: Problem, types: Sequence[Any]) -> None:
        self._problem = problem
        self._mesh = next((each for each in types if is_sharded(each)), types[0]).sharding.mesh
        self._types = dict(zip(operand_names(problem), types, strict=True))
        self._specs = specs = {**problem.inputs, **problem.outputs}
        # For each axis of each operand, the mesh axes that cut it.
        self._cuts: dict[str, list[tuple[str, ...]]] = {
            n: [()] * len(spec.shape) for n, spec in specs.items()
        }
        used: set[str] = set()
        for axes in _parallel_axes(problem) if any(map(is_sharded, types)) else ():
            if not axes.keys() >= problem.outputs.keys():  # it is summed over
                continue
            axes = {name: n for name, n in axes.items() if specs[name].shape[n] != 1}
            given = (self._types[name].sharding.spec[n] for name, n in axes.items() if name in self._types)
            cut = next((each for each in map(_mesh_axes, given) if each and used.isdisjoint(each)), ())
            used.update(cut)
            for name, n in axes.items():
                self._cuts[name][n] = cut

    @property
    def result_shardings(self) -> list[NamedSharding]:
        """An updated table keeps its sharding, so that a loop can carry it."""
        kept = {name: each.sharding for name, each in self._types.items() if is_sharded(each)}
        return [kept.get(name, NamedSharding(self._mesh, self._spec(name))) for name in self._problem.outputs]

    def solve(self, solve_shard: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
        """`solve_shard(*shards, problem=...)` on every device."""
        shapes = {name: self._shard_shape(name) for name in self._specs}
        solve = functools.partial(solve_shard, problem=_resized(self._problem, shapes))
        in_specs = tuple(map(self._spec, self._types))
        out_specs = [*map(self._spec, self._problem.outputs)]
        mapped = jax.shard_map(
            solve,
            mesh=self._mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self._mesh.explicit_axes),
            check_vma=False,
        )
        placed = reshard(tuple(operands), tuple(NamedSharding(self._mesh, spec) for spec in in_specs))
        return list(reshard(mapped(*placed), self.result_shardings))

    def _spec(self, name: str) -> PartitionSpec:
        """An operand of length 1 is broadcast, so every device needs it."""
        sizes = zip(self._types.get(name, self._specs[name]).shape, self._cuts[name], strict=True)
        return PartitionSpec(*(cut if cut and size != 1 else None for size, cut in sizes))

    def _shard_shape(self, name: str) -> Shape:
        sizes = zip(self._specs[name].shape, self._cuts[name], strict=True)
        return tuple(size // math.prod(self._mesh.shape[axis] for axis in cut) for size, cut in sizes)


def operand_names(problem: Problem) -> list[str]:
    return [*problem.inputs, *list(problem.outputs)[: problem.updates]]


def is_sharded(aval: Any) -> bool:
    return any(aval.sharding.spec)


def resharded(array: Any, sharding: Any) -> Any:
    """JAX wants a derivative to have the sharding of the value that it lines up with."""
    own = jax.typeof(array).sharding
    if own.spec == sharding.spec:
        return array
    return _reshard(array, own.update(spec=sharding.spec) if sharding.mesh.empty else sharding)


_reshard = jax.jit(reshard, static_argnums=1)  # outside `jit` it would need a mesh to have been set


def _mesh_axes(entry: Any) -> tuple[str, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _parallel_axes(problem: Problem) -> list[Parallel]:
    ranks = {name: len(spec.shape) for name, spec in {**problem.inputs, **problem.outputs}.items()}
    match problem:
        case WindowProblem():
            # Spreading 1, 2, ... in place of strides says where each of an operand's axes goes.
            places = problem.spread({name: tuple(range(1, rank + 1)) for name, rank in ranks.items()})
            unpooled = (n for n in range(len(problem.geometry.shape)) if n not in problem.geometry.axes)
            return [{name: own[n] - 1 for name, own in places.items() if own[n]} for n in unpooled]
        case Placement():
            return [dict.fromkeys(ranks, n) for n in range(len(problem.shape)) if n not in problem.axes]
        case TableProblem():
            index_map, sides = problem.index_map, problem.sides
            found = [dict.fromkeys(ranks, n) for n in range(len(index_map.batch))]
            if _is_lookup(problem):
                ids = {name: len(index_map.batch) for name in ranks if name not in sides}
                found.append(ids | dict.fromkeys(problem.outputs, index_map.axis))
            columns = [*range(len(index_map.batch), index_map.axis), *range(-len(index_map.inner), 0)]
            per_head = [name for name in ranks if name not in sides and name not in index_map.inputs]
            for n in columns:
                head = n + len(index_map.inner) - index_map.head_axes  # from the end, if it is one
                found.append(dict.fromkeys(sides, n) | dict.fromkeys(per_head * (n < 0 and head < 0), head))
            return found
    return []


def _is_lookup(problem: Problem) -> bool:
    """Whether the ids' first axis is also the result's first row axis."""
    if not isinstance(problem, GatherScatter) or problem.factors or problem.winners:
        return False
    index_map = problem.index_map
    has_own_rows = isinstance(index_map.target, Identity) or index_map.target == Bags(index_map.target.rows)
    return isinstance(index_map.source, Ids) and has_own_rows and bool(index_map.shape)


def _resized(problem: Problem, shapes: Mapping[str, Shape]) -> Problem:
    """The same work on operands that are shorter along some of its parallel axes."""

    def resized_pool(pool: Pool, source: str) -> Pool:
        # A derivative may not read all of its pool's operands.
        return pool.reshaped(replace(pool.geometry, shape=shapes[source]), shapes.get)

    match problem:
        case Pool():
            return resized_pool(problem, "x")
        case PoolDerivative():
            return replace(problem, pool=resized_pool(problem.pool, "dx"))
        case Placement():
            return replace(problem, shape=shapes["indices"])
        case TableProblem():
            index_map, x = problem.index_map, shapes["x"]
            batch = len(index_map.batch)
            inner = x[len(x) - len(index_map.inner) :]
            index_map = replace(index_map, batch=x[:batch], outer=x[batch : index_map.axis], inner=inner)
            if _is_lookup(problem):
                rows = shapes["out"][index_map.axis]
                target = Bags(rows) if isinstance(index_map.target, Bags) else index_map.target
                index_map = replace(index_map, shape=(rows, *index_map.shape[1:]), target=target)
            return replace(problem, index_map=index_map)  # type: ignore[type-var]
    return problem
