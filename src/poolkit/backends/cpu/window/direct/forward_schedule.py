"""Chooses how the direct kernel for pooling fills its vectors and orders its loops."""

from __future__ import annotations

import math
from dataclasses import replace

from poolkit.backends.cpu.program import KernelLaunch, Temporary
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.direct.forward import emit_forward
from poolkit.backends.cpu.window.direct.layout import (
    ENOUGH_TASKS,
    LARGEST_KNOWN,
    LARGEST_SHUFFLED_STRIDE,
    Overrun,
    TaskLayout,
    can_roll,
    has_short_rows,
    is_small,
    lane_axis,
    prefers_memory_order,
    step_cells,
    widest_step,
)
from poolkit.backends.cpu.window.direct.plans import Forward, ForwardMethod
from poolkit.backends.cpu.window.nest import Nest
from poolkit.formulas.emitter import I32, I64
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM, WindowSignature
from poolkit.spec.axis import Axis
from poolkit.spec.sizes import ceil_div, power_of_two_at_most, round_up
from poolkit.spec.window import PoolTangent

UNROLLED_LOADS = 40  # registers' worth in one body; compile time grows with it
SWEPT_FROM = 32  # rows of taps
SWEPT_ROWS = 4  # at a time; more, a power of two apart, would push each other out of L1
PART_BYTES = 128 * 1024  # the least source that is worth a task of its own within one window
LONGEST_SHARED_WINDOW = 256  # up to here, folding a vector's lanes costs enough to do for several at once
SHARED_WINDOWS = 8  # each has its own address, and more would not fit the integer registers
LONGEST_UNEVEN_WINDOW = 64  # its taps can be numbered in lanes of one byte
UNEVEN_REGISTERS = 6  # of taps in a step; their masks take as many again
LARGEST_STATE = 32  # bytes in a lane, unless the reduction is heavy


def schedule_forward(nest: Nest, target: Target) -> list[KernelLaunch]:
    """One launch or, for a split axis, the one that makes the parts and the one that joins them."""
    return _Schedule(nest, target).launches()


class _Schedule:
    def __init__(self, nest: Nest, target: Target) -> None:
        signature = WindowSignature.of(nest.pool)
        self.target, self.signature = target, signature
        self.is_tangent = isinstance(nest.problem, PoolTangent)
        self.is_plain_extremum = signature.selects and not (
            signature.is_masked or signature.no_winner or self.is_tangent
        )
        self.lead = "dx" if self.is_tangent else "x"
        self.lane_bytes, self.state_parts = _state_size(nest, self.signature)
        self.per_register = target.vector_bytes // self.lane_bytes

        nest = nest if nest.dims else nest.with_unit_dim()
        if nest.dims[-1].axis.window <= LONGEST_SHARED_WINDOW:
            nest = nest.with_rows_joined()
        dim, channels = (len(nest.dims) - 1, 1) if self.is_tangent else lane_axis(nest, self.lead)
        method = _method(nest.dims[dim].axis, channels, self.per_register)
        if method == "unrolled" and signature.formula.has_costly_taps and nest.dims[dim].axis.window > 2:
            method = "looped"
        if method is None:
            nest = nest if channels > 1 else nest.with_unit_dim()
            dim, channels, method = dim + 1, 1, "unrolled"
        self.nest, self.dim, self.channels, self.method = nest, dim, channels, method
        self.is_across_taps = method in ("taps", "uneven")
        self.axes = [each.axis for each in nest.dims[: dim + 1]]
        self.axis = self.axes[dim]
        # The walked axes that are pooled, in row-major order.
        ranks = {number: each.rank for number, each in enumerate(nest.dims[:dim]) if each.rank is not None}
        self.pooled = sorted(ranks, key=ranks.__getitem__)
        self.walked_taps = math.prod(self.axes[number].window for number in self.pooled)
        self.taps = nest.pool.geometry.taps
        self.outputs = math.prod(axis.outputs for axis in self.axes) * channels
        self.work = self.outputs * self.taps * nest.dtypes[self.lead].size

    def launches(self) -> list[KernelLaunch]:
        nest, signature, axis, rank = self.nest, self.signature, self.axis, self.nest.dims[self.dim].rank
        cells, tap_cells = self._step(rolls=False)
        sweeps = rank is None and self.walked_taps > SWEPT_FROM and axis.outputs > cells
        layout = self._layout(cells, None, sweeps)
        split_axis, parts = self._split(layout.tasks)
        if split_axis is not None and nest.batch:  # the parts are outermost, so the batch is fixed
            self.nest = replace(nest, batch=0)
            return self.launches()
        is_plain = not sweeps and split_axis is None
        in_order = not self.is_across_taps and split_axis is None and rank in (None, len(self.pooled))
        rolls = is_plain and in_order and self._should_roll()
        if rolls:
            cells, tap_cells = self._step(rolls=True)
            layout = self._layout(cells, self.pooled[0], sweeps)
        elif is_plain and self._has_masks_to_keep(cells):
            layout = self._layout(cells, self.dim - 1, sweeps)
        lanes, arguments = layout.finish(self._overrun(cells, tap_cells), is_plain=is_plain)
        if split_axis is not None:
            lanes = replace(lanes, unchecked=())  # the layout does not know which taps a part reads

        reach = math.prod(each.size + each.extent + abs(each.before) for each in nest.pool.geometry.windows)
        plan = Forward(
            nest.signature(LARGEST_KNOWN),
            signature,
            lanes,
            self.method,
            tap_cells,
            absent_taps=_absent_taps(axis) if self.method == "unrolled" else (),
            unrolled_axes=self._unrolled_axes(cells) if is_plain else (),
            rolls=rolls,
            repeats_taps=self.is_plain_extremum and nest.pool.geometry.fewest_taps > 0,
            in_order=in_order,
            fast_max=split_axis is None and self._allows_fast_max(in_order=in_order),
            chain=next(size for size in (LONGEST_FLOAT32_SUM, 1024, 2**62) if self.taps <= size * tap_cells),
            index_type=I32 if reach < 2**30 or not signature.indices else I64,
            sweeps=sweeps,
            split_axis=split_axis,
        )
        parameters = layout.nest.parameters(signature) | arguments
        if sweeps:
            parameters |= self._sweep_parameters(lanes.prefetched)
        scratch = layout.steps * lanes.count * _room_for_state(signature)
        cost = nest.bytes_moved + self.work // 4
        launch = KernelLaunch(
            emit_forward,
            plan,
            parameters,
            self.target,
            layout.tasks,
            cost,
            scratch if sweeps else layout.scratch_bytes,
        )
        if split_axis is None:
            return [launch]
        part = round_up(ceil_div(self.axes[split_axis].window, parts), tap_cells)
        operands = [*range(len(nest.dtypes)), Temporary("parts", layout.tasks * parts * scratch)]
        launch = replace(launch, parameters=parameters | {"parts": parts, "part": part}, operands=operands)
        joining, cost = replace(plan, sweeps=False, joins=True), self.outputs * parts * self.lane_bytes
        return [
            replace(launch, tasks=layout.tasks * parts),
            replace(launch, signature=joining, cost=cost, scratch_bytes=0),
        ]

    def _step(self, *, rolls: bool) -> tuple[int, int]:
        """The outputs in a step, and the taps in a vector."""
        nest, axis, registers = self.nest, self.axis, self._registers(rolls=rolls)
        if self.method == "taps":
            return self._windows_in_step(), self._taps_in_vector(registers)
        if self.method == "uneven":
            taps = power_of_two_at_most(2 * axis.window - 1)
            lanes = UNEVEN_REGISTERS * self.per_register // self.state_parts
            return power_of_two_at_most(min(max(lanes // (taps * self.channels), 2), 16, axis.outputs)), taps
        reads_by_output = "accumulate" in self.signature.post or any(
            nest.problem.is_pooled(name) and nest.spacing(name, self.dim) != "repeated"
            for name in nest.problem.inputs
        )
        overhangs = self.method == "unrolled" and not axis.repeats and not reads_by_output
        cells = step_cells(axis.outputs, self.per_register, registers, self.channels, may_overhang=overhangs)
        return cells, 1

    def _registers(self, *, rolls: bool) -> int:
        """For each part of a step's state. Shuffles need half of the registers, and plain loads fewer."""
        states, reach = self.state_parts, self.axis.window * self.axis.stride
        if rolls:
            rolled = self.axes[self.pooled[0]]
            states *= rolled.window - rolled.stride + 1
        most = 4
        if self.signature.formula.heavy_parts:
            most = 1
        elif (self.method == "unrolled" and reach > 1) or self.signature.post:  # which multiply the code
            most = 2 if reach * self.state_parts <= 8 else 1
        room = self.target.registers * (3 if rolls and self.axis.is_identity else 2) // 4
        return power_of_two_at_most(min(most, room // states))

    def _windows_in_step(self) -> int:
        axis = self.axis
        is_irregular = axis.is_clipped or axis.adaptive
        if axis.window > LONGEST_SHARED_WINDOW or is_irregular or self.signature.formula.heavy_parts:
            return 1
        return power_of_two_at_most(min(SHARED_WINDOWS // (self.state_parts * self.channels), axis.outputs))

    def _taps_in_vector(self, registers: int) -> int:
        """Several registers hide the latency of a long fold, but cost a short one more to fold together."""
        window, widest = self.axis.window, min(widest_step(self.per_register, registers, self.channels), 64)
        is_long = window >= 16 * widest and window > LONGEST_SHARED_WINDOW
        fitting = widest if is_long else min(self.per_register, widest, window)
        return power_of_two_at_most(max(fitting, 2))

    def _allows_fast_max(self, *, in_order: bool) -> bool:
        signature = self.signature
        if not (self.is_plain_extremum and signature.source.is_float and self.taps > 2):
            return False
        can_name_winner = in_order and not signature.source.is_narrow_float
        can_run_twice = "accumulate" not in signature.post
        return can_run_twice and (can_name_winner or not signature.reports_winner)

    def _layout(self, cells: int, band_axis: int | None, sweeps: bool) -> TaskLayout:
        spans = [axis.stride for axis in self.axes]
        spans[-1] = max(spans[-1], self.axis.window if self.is_across_taps else 1)
        lengths = [axis.outputs for axis in self.axes]
        return TaskLayout(
            self.nest, self.lead, lengths, spans, self.channels, cells, band_axis, sweeps=sweeps
        )

    def _sweep_parameters(self, prefetched: tuple[str, ...]) -> dict[str, int]:
        """The taps of the first pooled axis in a sweep. Each sweep prefetches the rows of the next."""
        swept, is_pooled = self.nest.dims[self.pooled[0]], self.nest.problem.is_pooled
        taps = max(1, SWEPT_ROWS * swept.axis.window // self.walked_taps)
        ahead = {f"{name}.ahead": taps * swept.strides[name] for name in prefetched if not is_pooled(name)}
        return {"sweep": taps, **ahead}

    def _split(self, tasks: int) -> tuple[int | None, int]:
        """The axis whose taps several tasks share when outputs are too few, and how many do."""
        candidates = [*self.pooled, self.dim] if self.method == "taps" else self.pooled
        if not candidates or tasks >= ENOUGH_TASKS // 4:
            return None, 1
        number = max(candidates, key=lambda number: self.axes[number].window)
        # Each part folds enough taps to make its state a small share of the memory that it reads.
        most = min(self.work // PART_BYTES, self.taps // (16 * LARGEST_STATE), self.axes[number].window)
        parts = min(ENOUGH_TASKS // 2 // tasks, most)
        return (number, parts) if parts > 1 else (None, 1)

    def _should_roll(self) -> bool:
        signature = self.signature
        if not self.pooled or self.method != "unrolled" or self.is_tangent or signature.formula.heavy_parts:
            return False
        first = self.axes[self.pooled[0]]
        if not (first.overlaps and can_roll(first)) or (signature.is_masked and signature.reports_winner):
            return False
        if prefers_memory_order(self.nest, self.lead, first):
            return False
        # A band of long rows has more streams of addresses, which only a large saving makes up for.
        return 2 * first.stride <= first.window or has_short_rows(self.nest, self.lead, self.pooled[0])

    def _has_masks_to_keep(self, cells: int) -> bool:
        """Whether going down a band of short rows saves making a step's masks for each."""
        has_masks = self.method == "unrolled" and self.axis.is_clipped and self.axis.outputs > cells
        return has_masks and has_short_rows(self.nest, self.lead, self.dim - 1)

    def _unrolled_axes(self, cells: int) -> tuple[int, ...]:
        if self.method != "unrolled" or self.signature.formula.heavy_parts:
            return ()
        loads = self.axis.window * ceil_div(cells * self.channels, self.per_register)
        unrolled: list[int] = []
        for number in reversed(self.pooled):
            axis = self.axes[number]
            loads *= axis.window
            if loads > UNROLLED_LOADS or axis.window > LARGEST_KNOWN or axis.adaptive or axis.repeats:
                break
            unrolled.append(number)
        return tuple(unrolled)

    def _overrun(self, cells: int, tap_cells: int) -> Overrun | None:
        axis = self.axis
        if self.is_across_taps:
            runs_over = axis.is_clipped or axis.adaptive
        else:
            # A vector of every stride-th cell is picked from loads that go on to the next such cell.
            has_spare_cells = axis.stride > (1 if self.method == "looped" else axis.extent)
            runs_over = axis.is_clipped or has_spare_cells or cells > axis.outputs
        if not runs_over:
            return None

        def reads(number: int, first: int, last: int) -> tuple[int, int]:
            axis = self.axes[number]
            return (axis.start(first), axis.stop(last - 1)) if not axis.repeats else (0, axis.size)

        off_the_data = max(axis.before, axis.stop(axis.outputs - 1) - axis.size, 0)
        operands = [name for name in self.nest.problem.inputs if not self.nest.problem.is_pooled(name)]
        return Overrun(operands, off_the_data + cells * axis.stride + tap_cells, reads)


def _method(axis: Axis, channels: int, per_register: int) -> ForwardMethod | None:
    """None if vectors cannot lie along this axis."""
    if axis.size == 0:
        return None
    if not axis.adaptive:
        outputs_fill_vectors = axis.outputs * channels >= min(axis.window, per_register) or axis.dilation > 1
        if is_small(axis) and (outputs_fill_vectors or axis.outputs > 1):
            return "unrolled"
        is_dense = axis.stride <= 2 or (axis.dilation > 1 and axis.stride <= LARGEST_SHUFFLED_STRIDE)
        if is_dense and outputs_fill_vectors:
            return "looped"
    if axis.dilation != 1:
        return None
    is_uneven = (axis.adaptive or axis.is_clipped) and axis.outputs > 1
    is_short = 1 < axis.window * channels <= 2 * per_register and axis.window <= LONGEST_UNEVEN_WINDOW
    has_small_offsets = axis.stride < 2**20 and axis.size < 2**40  # for 32-bit lanes and float64
    if is_uneven and is_short and has_small_offsets:
        return "uneven"
    return "taps" if axis.window >= 4 else None


def _room_for_state(signature: WindowSignature) -> int:
    return max(LARGEST_STATE, 8 * (signature.formula.heavy_parts + 1))


def _state_size(nest: Nest, signature: WindowSignature) -> tuple[int, int]:
    """The bytes of the widest part of a lane's state, and the number of parts, roughly."""
    if isinstance(nest.problem, PoolTangent):
        return max(4, signature.source.size), 2
    if not signature.selects:
        if parts := signature.formula.heavy_parts:
            return 8, parts + signature.is_masked
        narrow_sum = not signature.source.is_float and signature.largest_sum < 2**16
        is_double = signature.source.size == 8 or signature.most_taps > LONGEST_FLOAT32_SUM
        return 8 if is_double else 2 if narrow_sum and not signature.is_masked else 4, 1 + signature.is_masked
    widest = signature.position_type.size if signature.reports_winner else signature.source.size
    parts = 1 + signature.source.is_narrow_float + signature.reports_winner + signature.is_masked
    return max(widest, 4 * signature.is_masked), parts


def _absent_taps(axis: Axis) -> tuple[int, ...]:
    ends = axis.taps(0), axis.taps(axis.outputs - 1)
    return tuple(tap for tap in range(axis.window) if not all(tap in taps for taps in ends))
