"""Collects the launches of one table problem, with their tasks, constants and temporary memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, get_args

from poolkit.backends.base import Kernel, Program
from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import JobStep, Temporary, Varying, as_word, link
from poolkit.backends.cpu.runtime import Compiled, Job, compile_kernel
from poolkit.backends.cpu.table import schedule
from poolkit.backends.cpu.table.frame import Frame
from poolkit.backends.cpu.table.layout import LayoutSignature, TableLayout
from poolkit.backends.cpu.target import Target, has_fast_streaming_stores
from poolkit.formulas.table import Terms
from poolkit.spec.index_map import Identity, IndexMap, Side
from poolkit.spec.problem import Strides
from poolkit.spec.sizes import CACHE_LINE, ceil_div, round_up
from poolkit.spec.table import Dot, GatherScatter, TableProblem


class Stage(NamedTuple):
    emit: Callable[..., None]  # takes a Frame, and then the formula if there is one
    signature: LayoutSignature
    formula: Terms | None
    temporaries: tuple[str, ...]
    parameters: Mapping[str, int]
    tasks: int
    scratch_bytes: int
    cost: int

    @property
    def name(self) -> str:
        return self.emit.__name__.removeprefix("emit_").replace("_", " ")

    def source(self, target: Target) -> str:
        k = VectorEmitter(target, list(self.parameters))
        self.emit(Frame(k, self.signature, self.temporaries), *[self.formula] * (self.formula is not None))
        return k.text()

    def compiled(self, target: Target) -> Compiled:
        names = " ".join((*self.temporaries, *self.parameters))
        key = f"table {self.name} {self.signature} {self.formula} {names}"
        return compile_kernel(key, lambda: self.source(target), target)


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
        self._temporaries: dict[str, int] = {}  # the bytes for each item of the batch
        self._stages: list[Stage] = []

    @functools.cached_property
    def link_layout(self) -> TableLayout:
        return TableLayout.of_links(self.problem, self.strides)

    def reserve(self, name: str, size: int) -> None:
        self._temporaries[name] = round_up(size, CACHE_LINE)
        self.link_arguments[f"{name}.bytes"] = self._temporaries[name]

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
        """Add a stage that shares out `total` things a plane, and reads a row for each, or `index_map`
        rows.
        """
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
        """Add a stage with columns of its own, whose tasks each read `index_map` rows of one plane."""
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
        tasks, temporaries = units * planes * layout.items, tuple(self._temporaries)
        self._stages.append(
            Stage(
                emit, layout.signature, formula, temporaries, parameters, tasks, scratch, cost * layout.items
            )
        )

    def runs(self, emit: Callable[..., None]) -> bool:
        return any(stage.emit is emit and stage.tasks for stage in self._stages)

    def kernel(self, name: str, reason: str, choices: Mapping[str, object] | None = None) -> Kernel:
        signature = self.layout.signature
        columns = "unrolled" if signature.width else "in a loop"
        described = {
            "stages": ", ".join(
                f"{stage.name} ({stage.tasks} tasks)" for stage in self._stages if stage.tasks
            ),
            "columns": f"{self.layout.widest_block} at a time, {columns}",
            "lanes": signature.lanes,
            "temporary bytes": sum(self._temporaries.values()) * self.layout.items,
            **{choice.replace("_", " "): value for choice, value in (choices or {}).items()},
        }
        return Kernel(name, reason, self._source, self._load, described)

    def _source(self) -> str:
        return "\n".join(f"; {stage.name}\n{stage.source(self.target)}" for stage in self._stages)

    def _load(self) -> Program:
        names = [*self.problem.inputs, *self.problem.outputs]
        temporaries = {
            name: Temporary(name, size * self.layout.items)
            for name, size in self._temporaries.items()
            if size
        }
        steps = []
        for stage in self._stages:
            compiled = stage.compiled(self.target)  # even if idle, so that larger counts compile nothing new
            if stage.tasks:
                values = list(stage.parameters.values())
                job = Job(compiled, values, stage.tasks, scratch_bytes=stage.scratch_bytes, cost=stage.cost)
                arrays = [names.index(operand.name) for operand in stage.signature.operands]
                steps.append(JobStep(job, [*arrays, *map(temporaries.get, stage.temporaries)]))
        return link(self.problem.arguments, len(names), *steps)
