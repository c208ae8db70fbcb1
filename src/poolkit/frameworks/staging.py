"""Copies what kernels cannot take as it lies: another byte order, or memory shared with the result.

Of a table only the rows that ids name are copied, so a call's time and memory still follow its ids.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.arrays.layout import memory_order
from poolkit.backends.bad_indices import check_links, named_rows
from poolkit.spec.dtypes import INT64
from poolkit.spec.index_map import Ids, Side
from poolkit.spec.problem import Order, Problem
from poolkit.spec.table import Dot, GatherScatter

Array = NDArray[Any]
# Takes native arrays, of which no input overlaps `out`. Returns the outputs that it had to allocate.
Solve = Callable[[Problem, Sequence[Array], Array | None, Order | None], list[Array]]


def solve_staged(
    solve: Solve, problem: Problem, inputs: Sequence[Array], out: Array | None, order: Order | None
) -> list[Array]:
    """`solve` for host arrays in any byte order and overlap."""
    if isinstance(problem, GatherScatter | Dot) and (side := _side_to_compact(problem, inputs, out)):
        return _solve_compact(solve, problem, side, inputs, out, order)
    inputs = [_native(array) for array in inputs]
    if out is None:
        return solve(problem, inputs, None, order)
    target = _native(out)
    shared = [number for number, array in enumerate(inputs) if np.may_share_memory(array, target)]
    if stages_result(problem, shared):
        target = target.copy("K")
    elif shared:
        inputs = [array.copy("K") if number in shared else array for number, array in enumerate(inputs)]
    made = solve(problem, inputs, target, order)
    if target is not out:
        out[...] = target
    return made


def stages_result(problem: Problem, shared: Collection[int]) -> bool:
    """Whether to write to a copy of `out`, rather than copy the numbered inputs that overlap it."""
    return 0 in shared and isinstance(problem, GatherScatter) and isinstance(problem.index_map.source, Ids)


def _native(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _side_to_compact(problem: GatherScatter | Dot, inputs: Sequence[Array], out: Array | None) -> Side | None:
    """A side at which ids name the rows of an array that is not in native byte order."""
    index_map = problem.index_map
    if all(array.dtype.isnative for array in (inputs if out is None else (*inputs, out))) or index_map.batch:
        return None
    # Unless it updates them, a gather-scatter writes all its target rows anyway.
    only_updates = problem.updates and len(problem.outputs) == 1
    if only_updates and isinstance(index_map.target, Ids) and out is not None and not out.dtype.isnative:
        return "target"
    for name, array in zip(problem.inputs, inputs, strict=True):
        side = problem.sides.get(name)
        if side is None or array.dtype.isnative or (side == "target" and isinstance(problem, GatherScatter)):
            continue
        if isinstance(index_map.end(side), Ids) and index_map.rows(side) > index_map.count:
            return side
    return None


def _solve_compact(
    solve: Solve,
    problem: GatherScatter | Dot,
    side: Side,
    inputs: Sequence[Array],
    out: Array | None,
    order: Order | None,
) -> list[Array]:
    """Solve on a table of just the rows that one side's ids name, with the ids renumbered."""
    index_map, end = problem.index_map, problem.index_map.end(side)
    assert isinstance(end, Ids)
    arrays = dict(zip(problem.inputs, inputs, strict=True))
    check_links(index_map, arrays)  # while ids still mean what the caller meant
    order = order or problem.result_order(memory_order(inputs[0].shape, inputs[0].strides))

    named = named_rows(arrays[end.name].ravel(), end)
    rows, ids = np.unique(named, return_inverse=True)
    if rows.size and rows[0] < 0:
        rows, ids = rows[1:], ids - 1
    index: Any = (*[slice(None)] * index_map.axis, rows)  # `take` would first copy a strided table whole
    arrays |= {name: _native(arrays[name][index]) for name in arrays if problem.sides.get(name) == side}
    arrays[end.name] = ids.astype(np.int64, copy=False).reshape(index_map.shape)
    end = Ids(end.name, INT64, len(rows), "skip")
    index_map = replace(index_map, source=end) if side == "source" else replace(index_map, target=end)
    compact = replace(problem, index_map=index_map)

    if out is not None and problem.sides.get("out") == side:
        made = solve_staged(solve, compact, [*arrays.values()], updated := _native(out[index]), order)
        out[index] = updated
        return made
    made = solve_staged(solve, compact, [*arrays.values()], out, order)
    if "indices" in problem.outputs:
        indices = made[list(problem.outputs).index("indices") - (out is not None)]
        indices[...] = np.append(rows, -1)[indices]
    return made
