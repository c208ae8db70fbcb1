"""Collects the launches of one table problem, with their tasks, constants and temporary memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import get_args

from poolkit.backends.base import Kernel
from poolkit.backends.cpu.program import KernelLaunch, Temporary, Varying, as_word, kernel_of
from poolkit.backends.cpu.table import schedule
from poolkit.backends.cpu.table.frame import Frame
from poolkit.backends.cpu.table.layout import TableLayout
from poolkit.backends.cpu.table.running import record_bytes
from poolkit.backends.cpu.target import Target, has_fast_streaming_stores
from poolkit.formulas.table import TableSignature, Terms
from poolkit.spec.index_map import Identity, IndexMap, Side
from poolkit.spec.problem import Strides
from poolkit.spec.sizes import CACHE_LINE, ceil_div, round_up
from poolkit.spec.table import Dot, GatherScatter

Emit = Callable[..., None]  # takes a Frame, and then the formula if it touches rows and there is one


def _counts(index_map: IndexMap) -> dict[str, int]:
    """The links, and the rows at each end, as they follow the problem's lengths."""
    links = Varying(index_map.count, "links", math.prod(index_map.shape[1:])) if index_map.shape else 1
    counts = {"links": links}
    for side in get_args(Side):
        is_own = isinstance(index_map.end(side), Identity)
        counts[f"{side}.rows"] = links if is_own else Varying(index_map.rows(side), index_map.length_of(side))
    return counts


class Stages:
    """A stage sees the runtime arguments and temporaries that exist when it is added."""

    def __init__(
        self,
        problem: GatherScatter | Dot,
        strides: Mapping[str, Strides],
        target: Target,
        layout: TableLayout,
        formula: Terms | None,
    ) -> None:
        self.problem, self.strides, self.target = problem, strides, target
        self.layout, self.formula = layout, formula
        self.row_bytes = max(1, layout.widest_block * problem.source.size)
        shape, dtype = problem.outputs["out"]
        streams = math.prod(shape) * dtype.size >= schedule.STREAM_BYTES and has_fast_streaming_stores()
        all_planes = self.row_bytes * layout.planes
        self.link_arguments = _counts(problem.index_map)
        self.arguments: dict[str, int] = {
            **{name: Varying(as_word(number), name) for name, number in problem.constants.items()},
            "planes": layout.planes,
            "streams": int(streams),
            "prefetch_links": schedule.prefetch_links(self.row_bytes, copies=formula is None),
            **{f"{side}.footprint": problem.index_map.rows(side) * all_planes for side in get_args(Side)},
        }
        self._temporaries: dict[str, Temporary | None] = {}
        self._takes_all_planes = isinstance(problem, Dot) or not problem.reduction.is_monoid
        if isinstance(formula, TableSignature) and formula.reduction.is_monoid:
            self.arguments["record_bytes"] = record_bytes(formula, layout)
        self.launches: list[KernelLaunch] = []

    @functools.cached_property
    def link_layout(self) -> TableLayout:
        return TableLayout.without_columns(self.problem, self.strides, self.problem.index_map.inputs)

    def reserve(self, name: str, size: int) -> None:
        """`size` bytes for each item of the batch."""
        size = self.link_arguments[f"{name}.bytes"] = round_up(size, CACHE_LINE)
        self._temporaries[name] = Temporary(name, size * self.layout.items) if size else None

    def reserve_records(self, name: str, per_plane: int) -> None:
        self.reserve(name, per_plane * self.layout.planes * self.arguments["record_bytes"])

    def over_ids(self, emit: Emit, total: int, unit_size: int, *, cost: int, scratch: int = 0) -> None:
        """Add a stage that touches no rows, and shares out `total` things for each item of the batch."""
        self._add(emit, self.link_layout, total, unit_size, 1, cost, scratch)

    def check_links(self, emit: Emit, total: int) -> None:
        self.over_ids(emit, total, schedule.CHECKED_TOGETHER, cost=8 * total)

    def over_rows(
        self,
        emit: Emit,
        total: int,
        unit_size: int = 0,
        *,
        links: int | None = None,
        records: int = 2,
        scratch: int = 0,
    ) -> None:
        """Add a stage that shares out `total` things a plane, and reads a row for each, or `links` rows.

        Its scratch holds so many `records`, or else bytes. A task of inner products or medians takes every
        plane.
        """
        planes = self.layout.planes * self.layout.heads
        apart, together = (1, planes) if self._takes_all_planes else (planes, 1)
        unit_size = unit_size or schedule.task_links(self.row_bytes * together, total)
        cost = (total if links is None else links) * planes * (self.row_bytes + schedule.LINK_BYTES)
        scratch = max(scratch, records * self.arguments.get("record_bytes", 0))
        self._add(emit, self.layout, total, unit_size, apart, cost, scratch)

    def _add(
        self,
        emit: Emit,
        layout: TableLayout,
        total: int,
        unit_size: int,
        planes: int,
        cost: int,
        scratch: int,
    ) -> None:
        formula, arguments = (self.formula, self.arguments) if layout is self.layout else (None, {})
        units, temporaries = ceil_div(total, unit_size), tuple(self._temporaries)
        parameters = {**layout.arguments, **self.link_arguments, **arguments}
        parameters |= {"units": units, "unit_size": unit_size}
        names = [*self.problem.inputs, *self.problem.outputs]
        arrays = [names.index(each.name) for each in layout.signature.operands]
        self.launches.append(
            KernelLaunch(
                lambda k, _: emit(
                    Frame(k, layout.signature, temporaries), *[formula] * (formula is not None)
                ),
                (layout.signature, formula, temporaries),
                parameters,
                self.target,
                tasks=units * planes * layout.items,
                cost=cost * layout.items,
                scratch_bytes=scratch,
                operands=[*arrays, *self._temporaries.values()],
                title=emit.__name__.removeprefix("emit_").replace("_", " "),
            )
        )

    def kernel(self, name: str, reason: str, choices: Mapping[str, object] | None = None) -> Kernel:
        signature = self.layout.signature
        columns = "unrolled" if signature.width else "in a loop"
        described = {
            "stages": ", ".join(f"{each.title} ({each.tasks} tasks)" for each in self.launches if each.tasks),
            "columns": f"{self.layout.widest_block} at a time, {columns}",
            "lanes": signature.lanes,
            "temporary bytes": sum(each.bytes for each in self._temporaries.values() if each),
            **{choice.replace("_", " "): value for choice, value in (choices or {}).items()},
        }
        return kernel_of(self.problem, name, reason, self.launches, described)
