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
from poolkit.backends.bad_links import check_links, named_rows
from poolkit.spec.elements import INT64
from poolkit.spec.links import Ids, Side
from poolkit.spec.problem import Order, Problem
from poolkit.spec.table import Dot, Fold

Array = NDArray[Any]
# Takes native arrays, of which no input overlaps `out`. Returns the outputs that it had to allocate.
Solve = Callable[[Problem, Sequence[Array], Array | None, Order | None], list[Array]]


def solve_staged(
    solve: Solve, problem: Problem, inputs: Sequence[Array], out: Array | None, order: Order | None
) -> list[Array]:
    """`solve` for host arrays in any byte order and overlap."""
    if isinstance(problem, Fold | Dot) and (side := _side_to_compact(problem, inputs, out)):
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
    return 0 in shared and isinstance(problem, Fold) and isinstance(problem.links.source, Ids)


def _native(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _side_to_compact(problem: Fold | Dot, inputs: Sequence[Array], out: Array | None) -> Side | None:
    """A side at which ids name the rows of an array that is not in native byte order."""
    links = problem.links
    if all(array.dtype.isnative for array in (inputs if out is None else (*inputs, out))) or links.batch:
        return None
    # Unless it updates them, a fold writes all its target rows anyway.
    only_updates = problem.updates and len(problem.outputs) == 1
    if only_updates and isinstance(links.target, Ids) and out is not None and not out.dtype.isnative:
        return "target"
    for name, array in zip(problem.inputs, inputs, strict=True):
        side = problem.sides.get(name)
        if side is None or array.dtype.isnative or (side == "target" and isinstance(problem, Fold)):
            continue
        if isinstance(links.end(side), Ids) and links.rows(side) > links.count:
            return side
    return None


def _solve_compact(
    solve: Solve,
    problem: Fold | Dot,
    side: Side,
    inputs: Sequence[Array],
    out: Array | None,
    order: Order | None,
) -> list[Array]:
    """Solve on a table of just the rows that one side's ids name, with the ids renumbered."""
    links, end = problem.links, problem.links.end(side)
    assert isinstance(end, Ids)
    arrays = dict(zip(problem.inputs, inputs, strict=True))
    check_links(links, arrays)  # while ids still mean what the caller meant
    order = order or problem.result_order(memory_order(inputs[0].shape, inputs[0].strides))

    named = named_rows(arrays[end.name].ravel(), end)
    rows, ids = np.unique(named, return_inverse=True)
    if rows.size and rows[0] < 0:
        rows, ids = rows[1:], ids - 1
    index: Any = (*[slice(None)] * links.axis, rows)  # `take` would first copy a strided table whole
    arrays |= {name: _native(arrays[name][index]) for name in arrays if problem.sides.get(name) == side}
    arrays[end.name] = ids.astype(np.int64, copy=False).reshape(links.shape)
    end = Ids(end.name, INT64, len(rows), "skip")
    links = replace(links, source=end) if side == "source" else replace(links, target=end)
    compact = replace(problem, links=links)

    if out is not None and problem.sides.get("out") == side:
        made = solve_staged(solve, compact, [*arrays.values()], updated := _native(out[index]), order)
        out[index] = updated
        return made
    made = solve_staged(solve, compact, [*arrays.values()], out, order)
    if "indices" in problem.outputs:
        indices = made[list(problem.outputs).index("indices") - (out is not None)]
        indices[...] = np.append(rows, -1)[indices]
    return made
