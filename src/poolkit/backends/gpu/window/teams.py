"""Cooperative reduction of any window: a team of threads shares its taps, and a huge one spans blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from poolkit.backends.gpu.codegen.blocks import merge_team
from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import StateVariable, both
from poolkit.backends.gpu.codegen.views import open_views, read_lanes, write_lanes
from poolkit.backends.gpu.program import MOST_LANES, WARP, GpuProgram, GridLaunch, Setting
from poolkit.backends.gpu.window.space import Dimension, Space, Windows, axis_values
from poolkit.backends.gpu.window.stages import Method, SavedStates, SaveStates, Sink, Source
from poolkit.formulas.emitter import Value
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM
from poolkit.spec.axis import Axis
from poolkit.spec.nest import unpooled
from poolkit.spec.sizes import ceil_div, power_of_two_at_least, power_of_two_at_most

BUSY_THREADS = 2**17  # about a thousand for each multiprocessor of a large device
LOADS_IN_FLIGHT = 4
STEPS_WORTH_A_PART = 16  # a thread with fewer would spend longer on the second pass than it saved


@dataclass(frozen=True)
class TeamSchedule:
    lanes: int  # neighbouring outputs along the last dimension, for each thread
    tap_lanes: int  # or else neighbouring taps along it, for each load
    team: int
    parts: int  # blocks for each window
    members_adjacent: bool  # neighbouring threads share a window, rather than take neighbouring windows


def _most_taps(axis: Axis) -> int:
    low, high = axis.present
    return max(min(axis.window, ceil_div(high - low, axis.dilation)), 1)


def schedule_teams(space: Space, method: Method, source: Source, setting: Setting) -> TeamSchedule:
    threads, last = setting.limits.threads, space.axes[-1]
    state_bytes = sum(ty.size for ty in method.state_types)
    vector = min(space.layouts[source.operands[0]].vector, MOST_LANES)
    lanes = tap_lanes = 1
    if space.dimensions[-1].is_idle:
        room = power_of_two_at_most(setting.limits.shared_bytes // (threads * state_bytes))
        lanes = math.gcd(vector, last.size, room)
    elif space.active[-1] == len(space.axes) - 1 and not (
        last.adaptive or last.is_clipped or last.dilation > 1 or last.before or last.after
    ):
        tap_lanes = math.gcd(vector, last.window, last.stride if last.outputs > 1 else 0)
    items = int(math.prod(axis.outputs for axis in space.axes)) // lanes
    steps = math.prod(map(_most_taps, space.axes)) // tap_lanes
    adjacent = _most_taps(last) // tap_lanes >= 8 and last.dilation == 1
    if method.is_ordered or threads * state_bytes > setting.limits.shared_bytes:
        return TeamSchedule(lanes, tap_lanes, 1, 1, False)

    for_accuracy = 1 if method.pool.selects else ceil_div(steps, LONGEST_FLOAT32_SUM // tap_lanes)
    for_speed = min(ceil_div(BUSY_THREADS, items), steps // LOADS_IN_FLIGHT)
    if adjacent:
        for_speed = max(for_speed, min(WARP, steps // LOADS_IN_FLIGHT))
    # Otherwise a quarter of a warp should read one line, so a block keeps that many windows.
    largest = threads if adjacent else max(threads // min(WARP // 4, power_of_two_at_least(items)), 1)
    team = min(max(power_of_two_at_least(for_accuracy), power_of_two_at_most(for_speed)), largest)
    busy_parts = min(BUSY_THREADS // (items * team), steps // (team * STEPS_WORTH_A_PART))
    parts = max(ceil_div(for_accuracy, team), busy_parts)
    return TeamSchedule(lanes, tap_lanes, team, parts, adjacent)


def add_teams(
    program: GpuProgram, setting: Setting, space: Space, method: Method, source: Source, sink: Sink
) -> None:
    schedule = schedule_teams(space, method, source, setting)
    own = {"lanes": schedule.lanes * schedule.tap_lanes, "team": schedule.team, "parts": schedule.parts}
    program.schedule = {**own, **program.schedule}
    if schedule.parts == 1:
        program.launches.append(_launch(setting, space, method, source, sink, schedule))
        return
    # Each part is a further outermost dimension of the first pass's outputs, which a second pass pools away.
    layouts = {name: replace(layout, strides=(0, *layout.strides)) for name, layout in space.layouts.items()}
    space = Space((Dimension(unpooled(schedule.parts)), *space.dimensions), layouts, space.footprint)
    space, names = space.with_temporaries(program, method.state_types, [axis.outputs for axis in space.axes])
    program.launches.append(_launch(setting, space, method, source, SaveStates(names), schedule))
    axes = [Axis.whole(schedule.parts), *(unpooled(axis.outputs) for axis in space.axes[1:])]
    add_teams(program, setting, space.with_axes(axes), method, SavedStates(names), sink)


def _launch(
    setting: Setting, space: Space, method: Method, source: Source, sink: Sink, schedule: TeamSchedule
) -> GridLaunch:
    lanes, team, threads = schedule.lanes, schedule.team, setting.limits.threads
    counts = [*(axis.outputs for axis in space.axes[:-1]), space.axes[-1].outputs // lanes]
    items, windows_per_block = math.prod(counts), threads // team
    steps = math.prod(map(_most_taps, space.axes))
    k = Builder("pool_teams", threads, space.index(items, 2 * steps), setting.alignments, roomy=True)
    if schedule.members_adjacent:
        member, slot = k.thread & team - 1, k.thread >> team.bit_length() - 1
    else:
        member, slot = k.thread >> windows_per_block.bit_length() - 1, k.thread & windows_per_block - 1
    item, total = k.block_number * windows_per_block + slot.to(k.index), k.size(items)
    output = k.digits(k.minimum(item, total - 1), counts)  # spare threads must still reach the barriers

    written = open_views(k, space.select(sink.outputs), writable=True)
    walk = _Walk(k, space, method, source, schedule, output)
    totals = walk.reduce(member.to(k.index))
    spacing = 1 if schedule.members_adjacent else windows_per_block
    merge_team(k, totals, walk.a.merge_any_order, member, team, spacing)

    k.exit_unless((item < total) & member.eq(0))
    windows, beside = Windows(k, space), read_lanes(open_views(k, space.select(sink.operands)), output, lanes)
    results = [
        sink.finish(walk.a, running.get(), here.__getitem__, windows, [*output[:-1], output[-1] * lanes + n])
        for n, (running, here) in enumerate(zip(totals, beside, strict=True))
    ]
    write_lanes(written, output, results)
    return k.launch(ceil_div(items, windows_per_block))


class _Walk:
    """One member's share of the taps of a window. Padding is stepped over, however wide it is."""

    def __init__(
        self,
        k: Builder,
        space: Space,
        method: Method,
        source: Source,
        schedule: TeamSchedule,
        output: list[Value],
    ) -> None:
        self._beside = read_lanes(open_views(k, space.select(source.beside_output)), output, schedule.lanes)
        self.k, self.a = k, method.bind(k)
        self._source, self._schedule, self._output = source, schedule, output
        self._views = open_views(k, space.select(source.operands))
        axes, width = space.axes, schedule.tap_lanes
        if width > 1:  # count the last dimension in vectors
            last, stride = axes[-1], max(axes[-1].stride // width, 1)
            axes[-1] = Axis(last.size // width, last.window // width, stride, last.outputs)
        self._order = space.active if method.is_ordered else sorted(space.active)
        # The parts of a window interleave if its first pass followed memory rather than rows.
        self._in_order = self._order == space.active and all(space.dimensions[d].pooled for d in self._order)
        self._radices = [_most_taps(axes[d]) for d in self._order]
        self._digits = k.radix(self._radices)
        self._axes = {d: axis_values(k, axes[d]) for d in self._order}
        self._bounds = {d: (axis.start(output[d]), *axis.taps(output[d])) for d, axis in self._axes.items()}
        self._tap_steps = {d: k.size(space.dimensions[d].tap_step) for d in self._order}

    def reduce(self, member: Value) -> list[StateVariable]:
        k, schedule, steps = self.k, self._schedule, math.prod(self._radices)
        totals = [StateVariable(k, self.a.reduction.start(k)) for _ in range(schedule.lanes)]
        begin, end = member, k.size(steps)
        if schedule.parts > 1:
            share = k.size(ceil_div(steps, schedule.parts * schedule.team) * schedule.team)
            begin, end = self._output[0] * share + member, k.minimum((self._output[0] + 1) * share, end)
        merge = self.a.merge if self._in_order else self.a.merge_any_order
        with k.loop(begin, end, LOADS_IN_FLIGHT * schedule.team) as first:
            batch = [self._load(first + turn * schedule.team, end) for turn in range(LOADS_IN_FLIGHT)]
            for lane, total in enumerate(totals):
                state = total.get()
                for loaded, present, number in batch:
                    for tap in range(schedule.tap_lanes):
                        here = loaded[lane + tap] | self._beside[lane]
                        own = number + self._tap_steps[len(self._output) - 1] * tap if tap else number
                        state = merge(state, self._source.lift(self.a, here.__getitem__, present, own))
                total.set(state)
        return totals

    def _load(self, step: Value, end: Value) -> tuple[list[dict[str, Value]], Value | bool, Value]:
        """What one step reads, whether it is there, and the number of its first tap."""
        k, coordinates = self.k, list(self._output)
        present, number = both(step < end), k.fixed(0)
        for d, digit in zip(self._order, self._digits(step), strict=True):
            axis, (start, first, stop) = self._axes[d], self._bounds[d]
            tap = first + digit
            if stop is not axis.window:
                present = both(present, tap < stop)
            coordinates[d] = axis.source(start + tap * axis.dilation)
            width = self._schedule.tap_lanes if d == len(coordinates) - 1 else 1
            number += tap * self._tap_steps[d] * width
        lanes = self._schedule.lanes * self._schedule.tap_lanes
        return read_lanes(self._views, coordinates, lanes, present), present, number
