"""Table kernels. A problem becomes a short program of launches, chosen by how links find their target row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.program import as_word
from poolkit.backends.cpu.table import bags, grouping, in_place, rows, scatter, schedule
from poolkit.backends.cpu.table.layout import TableLayout
from poolkit.backends.cpu.table.running import state_sizes
from poolkit.backends.cpu.table.stages import Stages
from poolkit.backends.cpu.target import Target
from poolkit.formulas.table import Product, TableSignature
from poolkit.spec.index_map import Bags, Ids
from poolkit.spec.problem import Strides
from poolkit.spec.sizes import CACHE_LINE, floor_log2, power_of_two_at_least, round_up
from poolkit.spec.table import Dot, GatherScatter
from poolkit.spec.update import Update


def _reducing(
    problem: GatherScatter, strides: Mapping[str, Strides], target: Target, *, joins_far_columns: bool = True
) -> Stages:
    formula = TableSignature.of(problem)
    sizes = state_sizes(formula)
    # Converting a float8, or finishing a 128-bit sum, is long code that would take too long to unroll.
    has_float8 = any(each.is_float and each.size == 1 for each in (problem.source, problem.result))
    is_bulky = formula.is_long or has_float8 or problem.is_statistic
    most_vectors = 2 if is_bulky else schedule.REGISTER_VECTORS // len(sizes)
    lanes = target.vector_bytes // max(sizes)
    layout = TableLayout.of(problem, strides, lanes, most_vectors, joins_far_columns=joins_far_columns)
    return Stages(problem, strides, target, layout, formula)


def checked(stages: Stages) -> Stages:
    """Start with the checks that later stages would make too late, or not at all."""
    problem, index_map = stages.problem, stages.problem.index_map
    if "offsets" in index_map.inputs:
        stages.check_links(rows.emit_check_offsets, index_map.inputs["offsets"].shape[-1])
    can_fail = isinstance(index_map.source, Ids) and index_map.source.invalid != "skip"
    is_late = isinstance(problem, GatherScatter) and problem.checks_first
    if can_fail and (is_late or not index_map.columns) and not isinstance(index_map.target, Ids):
        stages.check_links(rows.emit_check_ids, index_map.count)
    return stages


def prepare_copy(problem: GatherScatter, strides: Mapping[str, Strides], target: Target) -> Kernel:
    if not problem.is_copy:
        raise Declined("the result is not just rows of the table")
    lanes = target.vector_bytes // problem.source.size
    layout = TableLayout.of(problem, strides, lanes, schedule.REGISTER_VECTORS, joins_far_columns=False)
    stages = checked(Stages(problem, strides, target, layout, None))
    stages.over_rows(rows.emit_copy, problem.index_map.count)
    return stages.kernel("copy rows", "each row of the result is one row of the table, bit for bit")


def prepare_dot(dot: Dot, strides: Mapping[str, Strides], target: Target) -> Kernel:
    layout = TableLayout.of(
        dot, strides, target.vector_bytes // dot.arithmetic.size, schedule.REGISTER_VECTORS
    )
    stages = checked(Stages(dot, strides, target, layout, Product.of(dot)))
    stages.over_rows(rows.emit_dot, dot.index_map.count)
    return stages.kernel("row products", "each link multiplies the rows at its two ends")


def prepare_gather(problem: GatherScatter, strides: Mapping[str, Strides], target: Target) -> Kernel:
    stages = checked(_reducing(problem, strides, target))
    stages.over_rows(bags.emit_single_links, problem.index_map.count)
    return stages.kernel("gather", "each row of the result has one link, and needs arithmetic")


def prepare_bags(problem: GatherScatter, strides: Mapping[str, Strides], target: Target) -> Kernel:
    if not isinstance(problem.index_map.target, Bags):
        raise Declined("the rows of the result are not bags")
    stages = checked(_reducing(problem, strides, target))
    index_map, bag_count = problem.index_map, problem.index_map.row_shape("target")[0]
    longest = index_map.count if "offsets" in index_map.inputs else index_map.shape[-1]
    pieces = index_map.count // schedule.PIECE_LINKS if longest >= schedule.LONG_BAG_LINKS else 0
    stages.arguments["pieces"] = pieces
    stages.reserve_records("pieces", pieces)
    stages.over_rows(
        bags.emit_pieces, pieces, schedule.task_pieces(stages.row_bytes), links=pieces * schedule.PIECE_LINKS
    )
    stages.over_rows(bags.emit_bags, index_map.count + bag_count)
    return stages.kernel("bags", "the links of each row are consecutive, so the row is folded in one go")


def add_grouping(stages: Stages, plan: schedule.LinkGrouping) -> int:
    """Add the stages that sort links by target, and say how many links they take."""
    index_map, signature = stages.problem.index_map, stages.layout.signature
    count, row_count = index_map.count, index_map.rows("target")
    if row_count.bit_length() > 63 - max(plan.link_bits, schedule.SLOT_BITS):
        raise ValueError(f"{count} ids into {row_count} rows are too many for one call. Pass them in parts.")
    stages.link_arguments |= vars(plan)
    for name, size in grouping.temporary_bytes(signature, plan, count).items():
        stages.reserve(name, size)

    grouped = 0 if plan.is_direct else count
    cost = grouped * schedule.LINK_BYTES
    scratch = grouping.sample_scratch_bytes(plan)
    stages.over_ids(grouping.emit_sample, min(plan.samples, 1), 1, cost=plan.samples * 64, scratch=scratch)
    scratch = grouping.split_scratch_bytes(signature, plan)
    stages.over_ids(grouping.emit_split, grouped, plan.chunk_links, cost=cost, scratch=scratch)
    scratch = grouping.sort_scratch_bytes(signature, plan, grouped)
    stages.over_ids(grouping.emit_sort, min(grouped, 1) << plan.bucket_bits, 1, cost=cost, scratch=scratch)
    return grouped


def _suits_in_place(problem: GatherScatter) -> bool:
    keeps_state = problem.selects or (problem.result.is_float and problem.result == problem.arithmetic)
    is_sum = not (problem.selects or problem.is_statistic or problem.reduction.divides)
    # A row of zeros must do both for an empty sum and for `fill`.
    starts_at_zero = is_sum and problem.divisor == "count" and as_word(float(problem.fill)) == 0
    is_plain = len(problem.outputs) == 1 and not (problem.index_map.batch or isinstance(problem, Update))
    return (problem.accumulates or starts_at_zero) and keeps_state and is_plain


def _add_in_place(stages: Stages, problem: GatherScatter) -> int:
    """Gives the number of chunks. With none, the stages are idle and another method must do the work."""
    layout, count, row_count = stages.layout, problem.index_map.count, problem.index_map.rows("target")
    size, is_new, is_dense = problem.result.size, not problem.accumulates, layout.is_dense("out")
    row_bytes, planes = layout.widest_block * size, layout.planes * (is_dense or not is_new)
    may_copy = is_dense and not (problem.reduction.overwrites or problem.result.is_narrow_float)
    chunks = schedule.in_place_chunks(count, row_count, row_bytes, planes, is_new=is_new, may_copy=may_copy)
    # Old contents stay as they are until every id has been checked. Otherwise the first chunk needs no copy.
    copies = max(chunks - 1, 0) if is_new or chunks == 1 else chunks
    if problem.checks_first:
        stages.check_links(rows.emit_check_ids, count * (copies < chunks))

    chunk_links = round_up(count // max(chunks, 1) + 1, schedule.PIECE_LINKS)
    samples, copy_bytes = chunk_links // schedule.SAMPLED_STRETCH, round_up(row_count * row_bytes, CACHE_LINE)
    cell_bits = floor_log2(4 * min(samples, row_count + 1))
    slots = power_of_two_at_least(2 * min(2 * samples // schedule.ASIDE_HITS, row_count))
    slots *= count > schedule.PIECE_LINKS  # fewer make no long sum
    stages.arguments |= {"cell_bits": cell_bits, "slots": slots, "copies": copies, "copy_bytes": copy_bytes}
    stages.arguments["target.footprint"] = row_count * abs(layout.arguments["out.stride0"])
    stages.reserve("copies", copies * planes * copy_bytes)
    scratch = (2 + slots) * stages.arguments["record_bytes"] + 8 * slots + (1 << cell_bits)
    # At half the usual cost of a link, no task that sets the caller's rows aside is long enough to interrupt.
    stages.over_rows(in_place.emit_in_place, chunks, 1, links=count // 2, scratch=scratch)
    merged, links = row_count * layout.widest_block * bool(copies), row_count * copies // 4
    stages.over_rows(in_place.emit_merge_copies, merged, schedule.MERGED_ELEMENTS, links=links)
    return chunks


def prepare_scatter(problem: GatherScatter, strides: Mapping[str, Strides], target: Target) -> Kernel:
    if not isinstance(problem.index_map.target, Ids):
        raise Declined("no ids name the rows to write")
    if not _suits_in_place(problem):
        return _grouped(checked(_reducing(problem, strides, target)), problem)
    stages = checked(_reducing(problem, strides, target, joins_far_columns=False))
    grouping_stages = _reducing(problem, strides, target)
    chunks = _add_in_place(stages, problem)
    # Both methods are compiled, and one is idle, so that other counts compile nothing new.
    if not chunks:
        grouping_stages.launches += stages.launches
        return _grouped(grouping_stages, problem)
    _grouped(grouping_stages, problem)
    stages.launches += [replace(each, tasks=0) for each in grouping_stages.launches]
    reason = "the call is short or its rows are narrow, so links are folded in place, or into private copies"
    return stages.kernel("grouped scatter", reason, {"chunks": chunks})


def _grouped(stages: Stages, problem: GatherScatter) -> Kernel:
    count, row_count = problem.index_map.count, problem.index_map.rows("target")
    state_bytes, planes = stages.arguments["record_bytes"], stages.layout.planes
    plan = schedule.LinkGrouping.of(
        count, row_count, stages.row_bytes, state_bytes, planes, stages.layout.items
    )
    stages.arguments["target.footprint"] = plan.slots * state_bytes
    grouped = add_grouping(stages, plan)
    stages.reserve_records("partials", plan.slots * plan.merged_chunks)
    chunks, slots = plan.merged_chunks, plan.slots
    frequent, direct = (0, plan.chunks) if plan.is_direct else (chunks, 0)
    stages.over_rows(scatter.emit_frequent_links, frequent, 1, links=count, records=slots)
    records = 2 + slots * (1 + plan.is_alone)
    stages.over_rows(scatter.emit_direct_links, direct, 1, links=count, records=records)
    # Every id has been checked by now, and only a task that was alone has written anything of the caller's.
    if len(problem.outputs) > 1 or not problem.accumulates:
        stages.over_rows(rows.emit_fill, 0 if plan.is_direct else row_count)
    unit_size = schedule.task_links(state_bytes * chunks, slots)
    stages.over_rows(scatter.emit_frequent_rows, slots if chunks else 0, unit_size, links=slots * chunks)
    stages.over_rows(scatter.emit_rare_rows, grouped)
    reason = "ids name the rows to write, so links are grouped by row and each row has one writer"
    if plan.is_direct:
        reason = "the table is small beside its ids, so chunks of links are folded as they lie, then merged"
    return stages.kernel("grouped scatter", reason, vars(plan))
