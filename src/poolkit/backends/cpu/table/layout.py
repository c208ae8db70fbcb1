"""Reduces any shapes and strides to what kernels walk: batch items, planes, rows, and a run of columns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from poolkit.backends.cpu.table import schedule
from poolkit.spec.dtypes import DType
from poolkit.spec.index_map import Bags, End, Ids, Side
from poolkit.spec.nest import Spacing, StridedLoop, merged_loops
from poolkit.spec.problem import ArraySpec, Strides
from poolkit.spec.sizes import CACHE_LINE, power_of_two_at_most
from poolkit.spec.table import Dot, TableProblem
from poolkit.spec.update import Update


class Access(NamedTuple):
    """What a kernel is told about an operand when it is generated."""

    name: str
    dtype: DType
    side: Side | None  # None for ids, offsets and whatever has one value a link
    row_axes: int  # 1, unless links have several axes that no single stride walks
    has_columns: bool  # as rows have, and weights for each head
    spacing: Spacing = "repeated"  # of its elements along the run
    row_bytes: int = 0  # the distance between rows, if they are unrolled or scalars, and follow on each other


@dataclass(frozen=True)
class LayoutSignature:
    """All that kernels are specialised on, which includes no count of rows, links or bags."""

    source: End  # each with 0 rows
    target: End
    operands: tuple[Access, ...]
    batch_axes: int
    plane_axes: int = 0
    width: int | None = 1  # of the run; None if it is taken a block at a time, and known only at run time
    lanes: int = 1
    is_bulky: bool = (
        False  # the code for one row is long: repeating it would bunch up prefetches, and slow the compile
    )
    head_width: int = 0  # if the run goes through several heads: the columns of each, in whole vectors
    head_axes: int = 0  # of inner products, whose planes and run then lie within one head

    def end(self, side: Side) -> End:
        return self.source if side == "source" else self.target


@dataclass(frozen=True)
class TableLayout:
    """A signature, and the sizes and strides that go with it."""

    signature: LayoutSignature
    arguments: Mapping[str, int]
    items: int  # of the batch
    planes: int = 1  # for each item: the blocks of the run, at each position of the other column axes
    widest_block: int = 1
    heads: int = 1  # of inner products

    def is_dense(self, name: str) -> bool:
        """Whether each plane of an operand is one run of elements."""
        size = next(each.dtype.size for each in self.signature.operands if each.name == name)
        is_run = self.widest_block == 1 or self.arguments[f"{name}.run"] == size
        return is_run and self.arguments[f"{name}.stride0"] == self.widest_block * size

    @classmethod
    def of(
        cls,
        problem: TableProblem,
        strides: Mapping[str, Strides],
        lanes: int,
        most_vectors: int,
        *,
        joins_far_columns: bool = True,
    ) -> TableLayout:
        """A run that fits `most_vectors` of `lanes` is unrolled.

        Columns are *far* if they lie further apart than rows, and than cache lines. Only arithmetic gains
        by joining them.
        """
        specs = {**problem.inputs, **problem.outputs}
        layout = cls.without_columns(problem, strides, specs)
        heads, planes = _column_axes(problem, strides, specs)
        run = min(planes, key=_distance, default=None)
        is_far = (
            run is not None
            and abs(run.strides["x"]) > max(abs(layout.arguments["x.stride0"]), specs["x"].dtype.size)
            and max(map(abs, run.strides.values())) > CACHE_LINE
        )
        if run is None or (is_far and not joins_far_columns):
            run = StridedLoop(1, dict.fromkeys(_with_columns(problem), 0))
        else:
            planes.remove(run)

        spacings = {name: _spacing(stride, specs[name].dtype) for name, stride in run.strides.items()}
        if "strided" in spacings.values():
            lanes, most_vectors = min(lanes, schedule.STRIDED_LANES), 1
        head_width = 0
        if not is_far and (head := _next_head(run, planes)):
            planes.remove(head)
            head_width, lanes = run.size, math.gcd(lanes, run.size)
            run = StridedLoop(head.size * run.size, {**run.strides, "weights": head.strides["weights"]})
        lanes = min(lanes, power_of_two_at_most(run.size))
        width: int | None = run.size
        if run.size > lanes * most_vectors and run.size >= 2 * lanes:
            width = None
            if most_vectors > 1 and head_width % (2 * lanes) == 0:
                lanes *= 2  # halves the cost of the loop along the row
        block = min(run.size, lanes if is_far and width is None else schedule.BLOCK_COLUMNS)
        if isinstance(problem, Update) and problem.rule.traits.per_row:
            block = run.size  # the rule needs the whole row's gradient
        blocks, runs = run.size // max(block, 1), math.prod(axis.size for axis in planes)

        is_bulky = width is not None and (most_vectors <= 2 or width > lanes * schedule.LINKS_TOGETHER)
        operands = tuple(
            each._replace(spacing=spacings[each.name], row_bytes=_packed(each, layout.arguments, width or 0))
            if each.has_columns
            else each
            for each in layout.signature.operands
        )
        arguments = {
            **layout.arguments,
            **_axis_arguments("plane", planes),
            **_axis_arguments("head", heads),
            **{f"{name}.run": stride for name, stride in run.strides.items()},
            "width": run.size,
            "block": block,
            "blocks": blocks,
            "runs": runs,
            "heads": math.prod(axis.size for axis in heads),
        }
        return cls(
            replace(
                layout.signature,
                operands=operands,
                plane_axes=len(planes),
                width=width,
                lanes=lanes,
                is_bulky=is_bulky,
                head_width=head_width,
                head_axes=len(heads),
            ),
            arguments,
            layout.items,
            blocks * runs,
            run.size - (blocks - 1) * block,
            arguments["heads"],
        )

    @classmethod
    def without_columns(
        cls, problem: TableProblem, strides: Mapping[str, Strides], specs: Mapping[str, ArraySpec]
    ) -> TableLayout:
        """Enough for kernels that read only ids and offsets, which so serve every width and element type."""
        index_map, sides = problem.index_map, problem.sides
        batch = merged_loops(
            StridedLoop(size, {name: strides[name][axis] for name in specs})
            for axis, size in enumerate(index_map.batch)
        )
        arguments = _axis_arguments("batch", batch)
        side: Side
        for side in ("source", "target"):
            end = index_map.end(side)
            if isinstance(end, Ids) and end.ignored is not None:
                arguments[f"{side}.ignored"] = end.ignored
            if isinstance(end, Bags) and end.dtype is None:
                arguments["bag_links"] = index_map.shape[-1]

        operands = []
        for name, (shape, dtype) in specs.items():
            first = index_map.axis if name in sides else len(index_map.batch)
            rows = index_map.row_shape(sides[name]) if name in sides else index_map.shape
            last = first + len(rows)  # offsets have one axis, as their links do
            axes = merged_loops(
                StridedLoop(shape[axis], {name: strides[name][axis]}) for axis in range(first, last)
            )
            axes = axes or [StridedLoop(1, {name: strides[name][first] if first < last else dtype.size})]
            for number, axis in enumerate(axes):
                arguments |= {f"{name}.size{number}": axis.size, f"{name}.stride{number}": axis.strides[name]}
            operand = Access(name, dtype, sides.get(name), len(axes), name in _with_columns(problem))
            operands.append(operand._replace(row_bytes=_packed(operand, arguments, 1)))
        signature = LayoutSignature(
            _without_sizes(index_map.source), _without_sizes(index_map.target), tuple(operands), len(batch)
        )
        return cls(signature, arguments, math.prod(index_map.batch))


def _packed(operand: Access, arguments: Mapping[str, int], width: int) -> int:
    """The bytes of a row of `width`, if that is also the distance between rows; else 0."""
    row_bytes, name = width * operand.dtype.size, operand.name
    follows = arguments[f"{name}.stride0"] == row_bytes or arguments[f"{name}.size0"] < 2
    return row_bytes * (follows and operand.row_axes == 1)


def _without_sizes(end: End) -> End:
    if isinstance(end, Ids):
        return replace(end, rows=0, ignored=None if end.ignored is None else 0, frozen=None)
    return replace(end, rows=0) if isinstance(end, Bags) else end


def _with_columns(problem: TableProblem) -> list[str]:
    has_heads = problem.index_map.head_axes and not isinstance(problem, Dot)
    return [*problem.sides, *["weights"] * bool(has_heads and "weights" in problem.inputs)]


def _column_axes(
    problem: TableProblem, strides: Mapping[str, Strides], specs: Mapping[str, ArraySpec]
) -> tuple[list[StridedLoop], list[StridedLoop]]:
    """The heads of inner products, and all the others."""
    index_map, sides = problem.index_map, problem.sides
    outer = enumerate(index_map.outer, len(index_map.batch))
    inner = enumerate(index_map.inner, -len(index_map.inner))
    axes = [
        StridedLoop(size, {name: strides[name][axis] * (specs[name].shape[axis] > 1) for name in sides})
        for axis, size in (*outer, *inner)
    ]
    head_axes, heads = range(len(index_map.outer), len(index_map.outer) + index_map.head_axes), []
    name = "out" if isinstance(problem, Dot) else "weights"
    if head_axes and name in specs:
        steps = dict(zip(head_axes, strides[name][-len(head_axes) :], strict=True))
        axes = [StridedLoop(size, {**own, name: steps.get(n, 0)}) for n, (size, own) in enumerate(axes)]
    if isinstance(problem, Dot):
        heads = [axes.pop(head_axes.start) for _ in head_axes]
        axes = [StridedLoop(size, {name: own[name] for name in sides}) for size, own in axes]
    return merged_loops(heads), merged_loops(sorted(axes, key=lambda axis: -_distance(axis)))


def _next_head(run: StridedLoop, planes: Sequence[StridedLoop]) -> StridedLoop | None:
    """The axis that the run would go on along but for the weights, if a link can then take it in one pass."""
    if run.strides.get("weights") != 0 or run.size % schedule.FEWEST_HEAD_LANES:
        return None
    for axis in planes:
        follows = all(axis.strides[n] == run.size * step for n, step in run.strides.items() if n != "weights")
        if follows and 0 < axis.size * run.size <= schedule.BLOCK_COLUMNS:
            return axis
    return None


def _distance(axis: StridedLoop) -> int:
    """How far apart an axis puts the elements that are read, or written if those that are read repeat."""
    return next((abs(stride) for stride in axis.strides.values() if stride), 0)


def _spacing(stride: int, dtype: DType) -> Spacing:
    return "dense" if stride == dtype.size else "strided" if stride else "repeated"


def _axis_arguments(kind: str, axes: Sequence[StridedLoop]) -> dict[str, int]:
    arguments = {}
    for number, axis in enumerate(axes):
        arguments[f"{kind}{number}"] = axis.size
        arguments |= {f"{name}.{kind}{number}": stride for name, stride in axis.strides.items()}
    return arguments
