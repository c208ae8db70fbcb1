"""Gradients as gathers: each element reads the windows over it and is written once, with no atomics."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from poolkit.backends.base import Declined
from poolkit.backends.gpu.codegen.builder import Builder, split
from poolkit.backends.gpu.codegen.emitter import StateVariable
from poolkit.backends.gpu.codegen.views import open_views, read_lanes, write_lanes
from poolkit.backends.gpu.program import MOST_LANES, GpuProgram, Setting
from poolkit.backends.gpu.window.derivatives import Flow
from poolkit.backends.gpu.window.patches import Offsets, Patch, Reach
from poolkit.backends.gpu.window.schedule import MOST_OUTPUTS, MOST_REGISTERS, schedule_tiles
from poolkit.backends.gpu.window.space import Space, Windows, axis_values
from poolkit.backends.gpu.window.tiling import ThreadTiling, Views
from poolkit.formulas.axes import AxisValues
from poolkit.formulas.emitter import Value
from poolkit.formulas.monoids import State
from poolkit.spec.axis import Axis


def _period(axis: Axis) -> int:
    """The elements after which the pattern of windows repeats. A lone window has any stride it likes."""
    return axis.stride if axis.outputs > 1 else max(axis.extent - axis.before, 1)


@functools.lru_cache(1024)
def _readers(period: int, before: int, window: int, dilation: int, element: int) -> list[tuple[int, int]]:
    """The outputs, counted from a tile's first, that read one of its elements; each with its tap."""
    reaches = ((element + before - tap * dilation, tap) for tap in reversed(range(window)))
    return [(distance // period, tap) for distance, tap in reaches if distance % period == 0]


def _readers_on(axis: Axis, element: int) -> list[tuple[int, int]]:
    return _readers(_period(axis), axis.before, axis.window, axis.dilation, element)


def add_gradient_tiles(program: GpuProgram, setting: Setting, space: Space, flow: Flow) -> None:
    """A tile spans whole strides, so which tap of which window covers each element is known in advance."""
    axes = space.axes
    if any(axis.adaptive or axis.repeats for axis in axes):
        raise Declined("the windows over an element follow no fixed pattern")
    if any(axis.window > MOST_REGISTERS for axis in axes):
        raise Declined("too many windows cover an element")
    smallest = list(map(_period, axes))
    lanes = min(space.layouts[flow.written[0]].vector, 4)
    if space.dimensions[-1].is_idle and math.prod(smallest) * lanes > MOST_OUTPUTS:
        raise Declined("the stride is too long to unroll")

    def tiling_of(tile: Sequence[int]) -> ThreadTiling:
        own = tuple(Reach.own(axis.size, length) for axis, length in zip(axes, tile, strict=True))
        reach = tuple(
            Reach(
                footprint.tiles,
                footprint.step // _period(axis),
                tuple(sorted({output for i in footprint.offsets for output, _ in _readers_on(axis, i)})),
                axis.outputs,
            )
            for axis, footprint in zip(axes, own, strict=True)
        )
        return ThreadTiling(space, own, reach, flow.gathered, flow.beside, flow.written)

    schedule = schedule_tiles(tiling_of, smallest, setting)
    schedule.add_to(program, "gradient", setting, functools.partial(_emit_tile, space, flow))


def _emit_tile(space: Space, flow: Flow, own: Patch, reach: Patch, read: Views, written: Views) -> None:
    k, a, windows = own.k, flow.bind(own.k), Windows(own.k, space, unrolled=True)
    gathered, beside = reach.read_all(read, flow.gathered), own.read_all(read, flow.beside)

    def total(remaining: Sequence[int], element: Offsets, output: Offsets, tap: int) -> State:
        if not remaining:
            here = gathered[output] | beside[element]
            present, place = reach.is_present(output), reach.coordinates(output)
            return flow.term(a, here.__getitem__, present, k.fixed(tap), windows, place)
        d, *others = remaining
        axis, tap_step = space.axes[d], space.dimensions[d].tap_step
        terms = [
            total(others, element, (*output[:d], reader, *output[d + 1 :]), tap + own * tap_step)
            for reader, own in _readers_on(axis, element[d])
        ]
        return functools.reduce(functools.partial(flow.add, a), terms) if terms else flow.start(k)

    own.write_all(
        written, {at: flow.finish(a, total(space.active, at, at, 0), beside[at].__getitem__) for at in own}
    )


def add_gradient_loops(program: GpuProgram, setting: Setting, space: Space, flow: Flow) -> None:
    """Any geometry. A thread writes one vector of elements, having looped over the windows on each."""
    last = space.dimensions[-1]
    lanes = math.gcd(space.layouts[flow.written[0]].vector, last.axis.size, MOST_LANES)
    counts = [*(axis.size for axis in space.axes[:-1]), last.axis.size // lanes]
    items = math.prod(counts)
    k = Builder("gradient_loops", setting.limits.threads, space.index(items), setting.alignments)
    k.exit_unless(k.item < k.size(items))
    place = k.digits(k.item, counts)
    a, windows = flow.bind(k), Windows(k, space)
    written = open_views(k, space.select(flow.written), writable=True)
    gathered = open_views(k, space.select(flow.gathered))
    beside = read_lanes(open_views(k, space.select(flow.beside)), place, lanes)
    axes = {d: axis_values(k, space.axes[d]) for d in space.active}
    tap_steps = {d: k.size(space.dimensions[d].tap_step) for d in space.active}

    def totals(remaining: Sequence[int], output: list[Value], tap: Value, own_lanes: range) -> list[State]:
        """Along a free last dimension the lanes share their windows; along a pooled one each has its own."""
        if not remaining:
            width = len(own_lanes)
            terms = []
            for number, here in enumerate(read_lanes(gathered, output, width)):
                read, own = (here | beside[own_lanes[number]]).__getitem__, output[-1] * width + number
                terms.append(flow.term(a, read, True, tap, windows, [*output[:-1], own]))
            return terms
        d, sums = remaining[0], [StateVariable(k, flow.start(k)) for _ in own_lanes]
        for reader, own_tap in _each_reader(k, axes[d], output[d]):
            moved = [*output[:d], reader, *output[d + 1 :]]
            inner = totals(remaining[1:], moved, tap + own_tap * tap_steps[d], own_lanes)
            for running, term in zip(sums, inner, strict=True):
                running.set(flow.add(a, running.get(), term))
        return [running.get() for running in sums]

    if last.is_idle:
        states = totals(space.active, place, k.fixed(0), range(lanes))
    else:
        states = []
        for lane in range(lanes):
            element = [*place[:-1], place[-1] * lanes + lane]
            states += totals(space.active, element, k.fixed(0), range(lane, lane + 1))
    results = [flow.finish(a, state, beside[lane].__getitem__) for lane, state in enumerate(states)]
    write_lanes(written, place, results)
    program.launches.append(k.launch_items(items))
    program.schedule = {**program.schedule, "lanes": lanes}


def _each_reader(k: Builder, axis: AxisValues, element: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over the output and tap of all that read an element, itself or through the padding."""
    if not axis.signature.repeats:
        yield from _each_window_over(k, axis, element)
        return
    runs, run = axis.copies(element, element + 1)
    with k.loop(0, 1 + runs) as turn:  # turn 0 is the element itself
        low, high = run(turn - 1)
        low, high = k.select(turn.eq(0), element, low), k.select(turn.eq(0), element + 1, high)
        with k.loop(low, k.minimum(high, axis.bounds()[1])) as position:
            yield from _each_window_over(k, axis, position)


def _each_window_over(k: Builder, axis: AxisValues, position: Value) -> Iterator[tuple[Value, Value]]:
    if axis.signature.whole:
        yield k.fixed(0), position
        return
    first, end = axis.covering(position, position)
    with k.when(position >= -axis.before if axis.signature.shifted else True), k.loop(first, end) as output:
        tap, between = split(position - axis.start(output), axis.dilation)
        with k.when(True if axis.signature.dilation == 1 else between.eq(0)):
            yield output, tap
