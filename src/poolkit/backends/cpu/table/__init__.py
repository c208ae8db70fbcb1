"""Table kernels. A problem becomes a short program of launches, chosen by how links find their target row."""

from __future__ import annotations

from collections.abc import Mapping

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.table import bags, grouping, in_place, rows, scatter, schedule
from poolkit.backends.cpu.table.layout import TableLayout
from poolkit.backends.cpu.table.running import record_bytes, state_sizes
from poolkit.backends.cpu.table.stages import Stages
from poolkit.backends.cpu.target import Target
from poolkit.formulas.table import Product, TableSignature
from poolkit.spec.index_map import Bags, Ids
from poolkit.spec.problem import Strides
from poolkit.spec.table import Dot, GatherScatter, TableProblem

_CHECKED_TOGETHER = 4096  # ids or offsets in a task


def _layout(
    problem: GatherScatter, strides: Mapping[str, Strides], target: Target, *, joins_far_columns: bool = True
) -> TableLayout:
    formula = TableSignature.of(problem)
    sizes = state_sizes(formula)
    # Converting a float8, or finishing a 128-bit sum, is long code that would take too long to unroll.
    has_float8 = any(each.is_float and each.size == 1 for each in (problem.source, problem.result))
    most_vectors = 2 if formula.is_long or has_float8 else schedule.REGISTER_VECTORS // len(sizes)
    lanes = target.vector_bytes // max(sizes)
    return TableLayout.of(problem, strides, lanes, most_vectors, joins_far_columns=joins_far_columns)


def _reducing(
    problem: GatherScatter, strides: Mapping[str, Strides], target: Target
) -> tuple[TableSignature, Stages]:
    formula, stages = (
        TableSignature.of(problem),
        _checked(problem, strides, _layout(problem, strides, target), target),
    )
    stages.arguments["record_bytes"] = record_bytes(formula, stages.layout)
    return formula, stages


def _checked(
    problem: TableProblem, strides: Mapping[str, Strides], layout: TableLayout, target: Target
) -> Stages:
    """Start with the checks that later stages would make too late, or not at all."""
    index_map = problem.index_map
    stages = Stages(problem, strides, layout, target)
    if "offsets" in index_map.inputs:
        offsets = index_map.inputs["offsets"].shape[-1]
        stages.over_ids(rows.emit_check_offsets, offsets, _CHECKED_TOGETHER, cost=8 * offsets)
    can_fail = isinstance(index_map.source, Ids) and index_map.source.invalid != "skip"
    is_late = isinstance(problem, GatherScatter) and problem.checks_first
    if can_fail and (is_late or not index_map.columns) and not isinstance(index_map.target, Ids):
        stages.over_ids(rows.emit_check_ids, index_map.count, _CHECKED_TOGETHER, cost=8 * index_map.count)
    return stages


def prepare_copy(problem: GatherScatter, strides: Mapping[str, Strides], target: Target) -> Kernel:
    if not problem.is_copy:
        raise Declined("the result is not just rows of the table")
    lanes = target.vector_bytes // problem.source.size
    layout = TableLayout.of(problem, strides, lanes, schedule.REGISTER_VECTORS, joins_far_columns=False)
    stages = _checked(problem, strides, layout, target)
    stages.over_rows(rows.emit_copy, problem.index_map.count)
    return stages.kernel("copy rows", "each row of the result is one row of the table, bit for bit")


def prepare_dot(dot: Dot, strides: Mapping[str, Strides], target: Target) -> Kernel:
    layout = TableLayout.of(
        dot, strides, target.vector_bytes // dot.arithmetic.size, schedule.REGISTER_VECTORS
    )
    stages = _checked(dot, strides, layout, target)
    stages.over_rows(rows.emit_dot, dot.index_map.count, Product.of(dot), by_plane=False)
    return stages.kernel("row products", "each link multiplies the rows at its two ends")


def prepare_gather(problem: GatherScatter, strides: Mapping[str, Strides], target: Target) -> Kernel:
    formula, stages = _reducing(problem, strides, target)
    stages.over_rows(bags.emit_single_links, problem.index_map.count, formula, scratch_records=2)
    return stages.kernel("gather", "each row of the result has one link, and needs arithmetic")


def prepare_bags(problem: GatherScatter, strides: Mapping[str, Strides], target: Target) -> Kernel:
    if not isinstance(problem.index_map.target, Bags):
        raise Declined("the rows of the result are not bags")
    formula, stages = _reducing(problem, strides, target)
    index_map, bag_count = problem.index_map, problem.index_map.row_shape("target")[0]
    longest = index_map.count if "offsets" in index_map.inputs else index_map.shape[-1]
    pieces = index_map.count // schedule.PIECE_LINKS if longest >= schedule.LONG_BAG_LINKS else 0
    stages.arguments["pieces"] = pieces
    stages.reserve_records("pieces", pieces)
    stages.over_rows(
        bags.emit_pieces,
        pieces,
        formula,
        unit_size=schedule.task_pieces(stages.row_bytes),
        links=pieces * schedule.PIECE_LINKS,
        scratch_records=2,
    )
    stages.over_rows(bags.emit_bags, index_map.count + bag_count, formula, scratch_records=2)
    return stages.kernel("bags", "the links of each row are consecutive, so the row is folded in one go")


def _try_in_place(
    problem: GatherScatter, formula: TableSignature, stages: Stages, layout: TableLayout
) -> None:
    count, row_bytes = problem.index_map.count, layout.widest_block * problem.source.size
    if not schedule.is_in_place(count, problem.index_map.rows("target"), row_bytes, layout.planes):
        count = 0
    arguments = {
        "cell_bits": schedule.crowd_cell_bits(count),
        "record_bytes": record_bytes(formula, layout),
        "target.footprint": problem.index_map.rows("target") * abs(layout.arguments["out.stride0"]),
    }
    scratch = max(1 << arguments["cell_bits"], 2 * arguments["record_bytes"])
    stages.over_planes(in_place.emit_in_place, layout, formula, arguments, links=count, scratch=scratch)


def prepare_scatter(problem: GatherScatter, strides: Mapping[str, Strides], target: Target) -> Kernel:
    if not isinstance(problem.index_map.target, Ids):
        raise Declined("no ids name the rows to write")
    formula, stages = _reducing(problem, strides, target)
    if in_place.suits(problem):
        _try_in_place(problem, formula, stages, _layout(problem, strides, target, joins_far_columns=False))
    count, signature = problem.index_map.count, stages.layout.signature
    (row_count,) = problem.index_map.row_shape("target")
    state_bytes, planes = stages.arguments["record_bytes"], stages.layout.planes
    plan = schedule.LinkGrouping.of(
        count, row_count, stages.row_bytes, state_bytes, planes, stages.layout.items
    )
    if row_count.bit_length() > 63 - max(plan.link_bits, schedule.SLOT_BITS):
        raise ValueError(f"{count} ids into {row_count} rows are too many for one call. Pass them in parts.")
    stages.link_arguments |= vars(plan)
    stages.arguments["slots.footprint"] = plan.slots * state_bytes
    for name, size in grouping.temporary_bytes(signature, plan, count).items():
        stages.reserve(name, size)
    stages.reserve_records("partials", plan.slots * plan.merged_chunks)

    grouped = 0 if plan.is_direct else count
    cost = grouped * schedule.LINK_BYTES
    scratch = grouping.sample_scratch_bytes(plan)
    stages.over_ids(grouping.emit_sample, min(plan.samples, 1), 1, cost=plan.samples * 64, scratch=scratch)
    scratch = grouping.split_scratch_bytes(signature, plan)
    stages.over_ids(grouping.emit_split, grouped, plan.chunk_links, cost=cost, scratch=scratch)
    scratch = grouping.sort_scratch_bytes(signature, plan, grouped)
    stages.over_ids(grouping.emit_sort, min(grouped, 1) << plan.bucket_bits, 1, cost=cost, scratch=scratch)
    chunks = plan.merged_chunks
    stages.over_rows(
        scatter.emit_frequent_links,
        0 if plan.is_direct else chunks,
        formula,
        unit_size=1,
        links=count,
        scratch_records=plan.slots,
    )
    stages.over_rows(
        scatter.emit_direct_links,
        plan.chunks if plan.is_direct else 0,
        formula,
        unit_size=1,
        links=count,
        scratch_records=2 + plan.slots * (1 + plan.is_alone),
    )
    # Every id has been checked by now, and only a task that was alone has written anything of the caller's.
    if len(problem.outputs) > 1 or not problem.accumulates:
        stages.over_rows(rows.emit_fill, 0 if plan.is_direct else row_count, formula)
    stages.over_rows(
        scatter.emit_frequent_rows,
        plan.slots if chunks else 0,
        formula,
        unit_size=schedule.task_links(state_bytes * chunks, plan.slots),
        links=plan.slots * chunks,
        scratch_records=2,
    )
    stages.over_rows(scatter.emit_rare_rows, grouped, formula, scratch_records=2)
    reason = "ids name the rows to write, so links are grouped by row and each row has one writer"
    if plan.is_direct:
        reason = (
            "the table is small beside its ids, so chunks of links are folded as they lie, and then merged"
        )
    if stages.runs(in_place.emit_in_place):
        reason = f"links are folded in place, unless a sample finds a long sum; then {reason}"
    return stages.kernel("grouped scatter", reason, vars(plan))
