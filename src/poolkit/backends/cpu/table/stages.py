"""Collects the launches of one table problem, with their tasks, constants and temporary memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import get_args

from poolkit.backends.base import Kernel
from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch, Temporary, Varying, as_word, kernel_of
from poolkit.backends.cpu.table import schedule
from poolkit.backends.cpu.table.frame import Frame
from poolkit.backends.cpu.table.layout import TableLayout
from poolkit.backends.cpu.target import Target, has_fast_streaming_stores
from poolkit.formulas.table import Terms
from poolkit.spec.index_map import Identity, IndexMap, Side
from poolkit.spec.problem import Strides
from poolkit.spec.sizes import CACHE_LINE, ceil_div, round_up
from poolkit.spec.table import Dot, GatherScatter, TableProblem


def _title(emit: Callable[..., None]) -> str:
    return emit.__name__.removeprefix("emit_").replace("_", " ")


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
        self, problem: TableProblem, strides: Mapping[str, Strides], layout: TableLayout, target: Target
    ) -> None:
        assert isinstance(problem, GatherScatter | Dot)
        self.problem, self.strides, self.layout, self.target = problem, strides, layout, target
        self.row_bytes = max(1, layout.widest_block * problem.source.size)
        shape, dtype = problem.outputs["out"]
        streams = math.prod(shape) * dtype.size >= schedule.STREAM_BYTES and has_fast_streaming_stores()
        self.link_arguments = _counts(problem.index_map)
        self.arguments: dict[str, int] = {
            **{name: Varying(as_word(number), name) for name, number in problem.constants.items()},
            "planes": layout.planes,
            "streams": int(streams),
            "prefetch_links": schedule.prefetch_links(self.row_bytes),
            "source.footprint": problem.index_map.rows("source") * self.row_bytes * layout.planes,
        }
        self._temporaries: dict[str, Temporary | None] = {}
        self._launches: list[KernelLaunch] = []

    @functools.cached_property
    def link_layout(self) -> TableLayout:
        return TableLayout.of_links(self.problem, self.strides)

    def reserve(self, name: str, size: int) -> None:
        """`size` bytes for each item of the batch."""
        size = self.link_arguments[f"{name}.bytes"] = round_up(size, CACHE_LINE)
        self._temporaries[name] = Temporary(name, size * self.layout.items) if size else None

    def reserve_records(self, name: str, per_plane: int) -> None:
        self.reserve(name, per_plane * self.layout.planes * self.arguments["record_bytes"])

    def over_ids(
        self, emit: Callable[..., None], total: int, unit_size: int, *, cost: int, scratch: int = 0
    ) -> None:
        """Add a stage that touches no rows, and shares out `total` things for each item of the batch."""
        self._add(emit, self.link_layout, None, {}, total, unit_size, 1, cost, scratch)

    def over_rows(
        self,
        emit: Callable[..., None],
        total: int,
        formula: Terms | None = None,
        *,
        unit_size: int | None = None,
        links: int | None = None,
        scratch_records: int = 0,
        by_plane: bool = True,
    ) -> None:
        """Add a stage that shares out `total` things a plane, and reads a row for each, or `links` rows."""
        planes, arguments = self.layout.planes, self.arguments
        unit_size = unit_size or schedule.task_links(self.row_bytes * (1 if by_plane else planes), total)
        cost = (total if links is None else links) * planes * (self.row_bytes + schedule.LINK_BYTES)
        scratch = scratch_records * arguments.get("record_bytes", 0)
        self._add(
            emit, self.layout, formula, arguments, total, unit_size, planes if by_plane else 1, cost, scratch
        )

    def over_planes(
        self,
        emit: Callable[..., None],
        layout: TableLayout,
        formula: Terms,
        arguments: Mapping[str, int],
        *,
        links: int,
        scratch: int,
    ) -> None:
        """Add a stage with columns of its own, whose tasks each read `links` rows of one plane."""
        row_bytes = max(1, layout.widest_block * self.problem.source.size)
        cost = links * layout.planes * (row_bytes + schedule.LINK_BYTES)
        constants = {name: self.arguments[name] for name in self.problem.constants}
        arguments = {"prefetch_links": schedule.prefetch_links(row_bytes), **constants, **arguments}
        self._add(emit, layout, formula, arguments, min(links, 1), 1, layout.planes, cost, scratch)

    def _add(
        self,
        emit: Callable[..., None],
        layout: TableLayout,
        formula: Terms | None,
        arguments: Mapping[str, int],
        total: int,
        unit_size: int,
        planes: int,
        cost: int,
        scratch: int,
    ) -> None:
        units = ceil_div(total, unit_size)
        parameters = {
            **layout.arguments,
            **self.link_arguments,
            **arguments,
            "units": units,
            "unit_size": unit_size,
        }
        names, temporaries = [*self.problem.inputs, *self.problem.outputs], tuple(self._temporaries)
        operands = [
            *(names.index(each.name) for each in layout.signature.operands),
            *self._temporaries.values(),
        ]

        def emit_stage(k: VectorEmitter, _: object) -> None:
            emit(Frame(k, layout.signature, temporaries), *[formula] * (formula is not None))

        signature, tasks, cost = (
            (layout.signature, formula, temporaries),
            units * planes * layout.items,
            cost * layout.items,
        )
        self._launches.append(
            KernelLaunch(
                emit_stage, signature, parameters, self.target, tasks, cost, scratch, operands, _title(emit)
            )
        )

    def runs(self, emit: Callable[..., None]) -> bool:
        return any(launch.title == _title(emit) and launch.tasks for launch in self._launches)

    def kernel(self, name: str, reason: str, choices: Mapping[str, object] | None = None) -> Kernel:
        signature = self.layout.signature
        columns = "unrolled" if signature.width else "in a loop"
        described = {
            "stages": ", ".join(
                f"{each.title} ({each.tasks} tasks)" for each in self._launches if each.tasks
            ),
            "columns": f"{self.layout.widest_block} at a time, {columns}",
            "lanes": signature.lanes,
            "temporary bytes": sum(each.bytes for each in self._temporaries.values() if each),
            **{choice.replace("_", " "): value for choice, value in (choices or {}).items()},
        }
        return kernel_of(self.problem, name, reason, self._launches, described)
