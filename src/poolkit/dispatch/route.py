"""A route takes the values that travel beside a key to the operands of a binding, and on to the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from poolkit.dispatch.cache import cached, remember
from poolkit.dispatch.frameworks import Binding
from poolkit.dispatch.key import Key
from poolkit.spec.classes import EXACT_UP_TO, typical
from poolkit.spec.problem import Problem


class Route(NamedTuple):
    # For each operand: a value's position and its excess over the operand, or None, 0 and the operand itself.
    picks: tuple[tuple[int | None, int, Any], ...]
    run: Callable[..., Sequence[Any]]
    present: Callable[[Sequence[Any]], Any]


def file_route(key: Key, values: Sequence[Any], route: Route, pinned: tuple[int, ...]) -> None:
    """Under the key's hash. If it holds for `pinned` values alone, under those and a token that is there."""
    found: object = route
    if pinned:
        found = cached((object, key, pinned), object)
        remember((found, *(values[at] for at in pinned)), route)
    digest, words, objects = key
    remember(digest, (words, objects, pinned, found))


def make_route(
    problem: Problem,
    arrays: Sequence[Any],
    binding: Binding,
    present: Callable[[Sequence[Any]], Any],
    values: Sequence[Any],
) -> tuple[Route, tuple[int, ...]] | None:
    """With the positions of the values that must stay as they are.

    None unless every array is used as it came, in a role that is beyond doubt.
    """
    passed = [at for at, value in enumerate(values) if type(value) not in (int, float)]
    position = {id(values[at]): at for at in passed}
    if len(position) < len(passed) or set(position) != set(map(id, arrays)):
        return None
    array_positions = [position[id(array)] for array in arrays]
    sources, used = _sources(problem, binding.fixed | problem.fixed, array_positions, values)
    pinned = tuple(at for at, value in enumerate(values) if at not in used and _has_classmates(value))

    picks: list[Any] = [(*sources.get(name, (None, 0)), own) for name, own in problem.arguments.items()]
    picks += [(at, 0, None) for at in array_positions]
    return Route(tuple(picks), binding.run, present), pinned


def _sources(
    problem: Problem, fixed: frozenset[str], array_positions: Sequence[int], values: Sequence[Any]
) -> tuple[dict[str, tuple[int, int]], set[int]]:
    """For each argument that may vary, a value's position and excess over it; and the values so explained.

    Lengths that are equal or one apart in this call are so in all that share its key.
    """
    sources: dict[str, tuple[int, int]] = {}
    used = set()
    for operand, at in zip((*problem.inputs, *problem.outputs), array_positions, strict=False):
        name, excess = problem.length_axes().get((operand, 0), ("", 0))
        if name and name not in fixed:
            sources[name] = at + 1, excess
            used.add(at + 1)
    of_arrays = {at + 1 for at in array_positions}
    for at, value in enumerate(values):
        if at in of_arrays or type(value) not in (int, float):
            continue
        candidates = problem.lengths if type(value) is int else problem.constants
        names = [name for name, own in candidates.items() if type(own) is type(value) and own == value]
        # Equal constants may part in the next call, and which came from where is not known.
        rivals = [*(other for other in values if type(other) is float), *problem.constants.values()]
        is_plain = type(value) is int or rivals.count(value) == 2
        if names and is_plain and fixed.isdisjoint(names) and _has_classmates(value):
            sources |= dict.fromkeys(names, (at, 0))
            used.add(at)
    return sources, used


def _has_classmates(value: Any) -> bool:
    if type(value) is int:
        return value > EXACT_UP_TO
    return type(value) is float and abs(typical(value)) in (0.5, EXACT_UP_TO + 1)
