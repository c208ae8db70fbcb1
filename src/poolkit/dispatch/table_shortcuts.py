"""Runs a table call on NumPy arrays by the checks and plan of an earlier one with other counts or scale.

Along axis 0, counts show only in the arrays' lengths. So all that is left to check is that those agree.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from poolkit.arrays import recycling
from poolkit.arrays.layout import memory_order
from poolkit.backends.base import plan_cache, remember
from poolkit.dispatch.key import is_exact, split_by_layout
from poolkit.dispatch.plan import chosen_backend, lay_out
from poolkit.spec.index_map import Bags, Identity, Ids, IndexMap, Side
from poolkit.spec.problem import Order, Shape
from poolkit.spec.rounding import EXACT_FROM, round_up, typical_scale
from poolkit.spec.table import GatherScatter
from poolkit.system.critical import critical_section

if TYPE_CHECKING:
    from poolkit.backends.cpu.table.stages import StagedKernel
    from poolkit.dispatch.call import Call

_SIDES: tuple[Side, Side] = ("source", "target")


class _Arguments(NamedTuple):
    key: Hashable  # says all but the lengths and the scale
    arrays: list[Any]
    lengths: list[int]  # of the arrays, and then any `count`
    scale: float


class _Known(NamedTuple):
    """What serves the calls whose counts round alike."""

    plan: StagedKernel
    fill: float
    places: list[int]  # of the inputs and any `out`, among the arrays that were passed
    has_out: bool
    new_outputs: list[tuple[Shape, np.dtype[Any], Order]]


class _Family:
    """Calls that differ only in lengths and scale. Counts are named "links", "source" and "target"."""

    def __init__(self, problem: GatherScatter, operands: Sequence[str]) -> None:
        """`operands` says whose length each of the arguments' is."""
        index_map = problem.index_map
        self.known: dict[Hashable, _Known] = {}
        self.result_count = _count_name(index_map, "target")
        self._index_map = index_map
        self._meanings = [_meaning(problem, name) for name in operands]
        # A negative padding_id counts from the end of the table.
        source = index_map.source
        self._has_padding = isinstance(source, Ids) and (source.ignored, source.frozen) != (None, None)

    def counts(self, lengths: Sequence[int]) -> dict[str, int] | None:
        """None if the lengths disagree."""
        counts: dict[str, int] = {}
        for (name, extra), length in zip(self._meanings, lengths, strict=True):
            if counts.setdefault(name, length - extra) != length - extra:
                return None
        return counts

    def key(self, counts: Mapping[str, int], scale: float) -> Hashable:
        return *map(round_up, counts.values()), typical_scale(scale), self._has_padding and counts["source"]

    def totals(self, counts: Mapping[str, int]) -> list[int]:
        """The number of links, and of rows on each side."""
        links = total = counts["links"]
        for size in self._index_map.shape[1:]:
            total *= size
        rows = (
            total if isinstance(self._index_map.end(side), Identity) else counts.get(side, links)
            for side in _SIDES
        )
        return [total, *rows]


class TableShortcuts:
    """Those of one public function."""

    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = plan_cache()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result; or None, with nothing written, if the call must go the long way, as errors do."""
        if not self._families or (given := _arguments(args, kwargs)) is None:
            return None
        family = self._families.get(given.key)
        if family is None or (counts := family.counts(given.lengths)) is None:
            return None
        known, totals = family.known.get(family.key(counts, given.scale)), family.totals(counts)
        if known is None or max(totals) >= EXACT_FROM:
            return None
        arrays = [given.arrays[place] for place in known.places]
        outputs = arrays[-1:] * known.has_out
        if outputs and not _can_write(outputs[0], arrays[:-1]):
            return None
        for shape, dtype, order in known.new_outputs:
            outputs.append(recycling.empty((counts[family.result_count], *shape[1:]), dtype, order))
        program = known.plan.program().given(known.plan.arguments(totals, given.scale, known.fill))
        if program.attempt(*arrays, *outputs[known.has_out :]):
            return None
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def learn(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Take note of a call that has succeeded."""
        problem = call.problem
        if (
            not isinstance(problem, GatherScatter)
            or call.read_values
            or chosen_backend.get() not in (None, "cpu")
        ):
            return
        if (given := _arguments(args, kwargs)) is None or not is_exact(args, kwargs):
            return
        used = [*call.inputs, *[call.out] * (call.out is not None)]
        passed = [*map(id, given.arrays)]
        if sorted(map(id, used)) != sorted(set(passed)) or len(used) != len(passed):
            return
        if (
            problem.index_map.outer
            or not problem.index_map.shape
            or not all(array.dtype.isnative for array in used)
        ):
            return
        out_strides = None if call.out is None else call.out.strides
        strides, new_outputs = lay_out(problem, [array.strides for array in call.inputs], out_strides, None)
        # Unless the first axis is outermost, a length takes part in the strides of what is written.
        if any(memory_order(spec.shape, strides[name])[0] for name, spec in problem.outputs.items()):
            return

        places = [passed.index(id(array)) for array in used]
        if (family := self._families.get(given.key)) is None:
            names = dict(zip(places, (*problem.inputs, "out"), strict=False))
            family = _Family(problem, [names.get(place, "out") for place in range(len(given.lengths))])
            remember(self._families, given.key, family)
        counts = family.counts(given.lengths)
        if counts is not None and max(family.totals(counts)) < EXACT_FROM:
            with critical_section():
                from poolkit.backends.cpu.table import shared_plan

                plan = shared_plan(problem, strides)
            known = _Known(plan, problem.fill, places, call.out is not None, new_outputs)
            remember(family.known, family.key(counts, given.scale), known)


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    settings = dict(kwargs)
    scale, count = settings.get("scale", 1), settings.get("count")
    if isinstance(scale, np.floating):
        scale = float(scale)
    if type(scale) not in (int, float) or type(count) not in (int, type(None)):
        return None
    # The names stay in the key, since not every function takes them.
    for name in kwargs.keys() & ("scale", "count"):
        settings[name] = settings[name] is None
    arrays, key = split_by_layout(args, settings)
    if not isinstance(key, tuple) or not all(type(array) is np.ndarray and array.ndim for array in arrays):
        return None
    key = *key[: -len(arrays)], *[(array.shape[1:], array.strides, array.dtype) for array in arrays]
    return _Arguments(key, arrays, [*map(len, arrays), *([] if count is None else [count])], scale)


def _count_name(index_map: IndexMap, side: Side) -> str:
    end = index_map.end(side)
    return "links" if isinstance(end, Identity) or (isinstance(end, Bags) and end.dtype is None) else side


def _meaning(problem: GatherScatter, operand: str) -> tuple[str, int]:
    """The count that an operand's length stands for, and by how much the length is the greater."""
    if operand == "offsets":
        return "source" if isinstance(problem.index_map.source, Bags) else "target", 1
    side = problem.sides.get(operand)
    return "links" if side is None else _count_name(problem.index_map, side), 0


def _can_write(out: Any, inputs: Sequence[Any]) -> bool:
    return bool(out.flags.writeable) and not any(np.may_share_memory(array, out) for array in inputs)
