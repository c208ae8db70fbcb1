"""Separable pooling: a pass for each axis, from shared prefixes, suffixes and block totals (van Herk)."""

from __future__ import annotations

import math
from dataclasses import replace

from poolkit.backends.base import Declined
from poolkit.backends.gpu.program import GpuProgram, Setting
from poolkit.backends.gpu.window.space import Space
from poolkit.backends.gpu.window.stages import Method, SavedStates, SaveStates, Sink, Source
from poolkit.backends.gpu.window.teams import add_teams
from poolkit.backends.gpu.window.tiles import Core, TilePass
from poolkit.spec.axis import Axis
from poolkit.spec.sizes import ceil_div

RUN_ELEMENTS = 8  # a thread's outputs span this many elements, and share all but as many taps at each end
LEAST_OVERLAP = 8  # windows over each element; below this, reading it again from the cache is cheaper
FEWEST_CORE_BLOCKS = 3  # worth two more passes


def overlap(space: Space) -> float:
    """How many windows read a typical element."""
    return math.prod(axis.outputs * min(axis.window, axis.size) / max(axis.size, 1) for axis in space.axes)


def check_overlap(space: Space) -> None:
    if overlap(space) < LEAST_OVERLAP or any(axis.adaptive for axis in space.axes):
        raise Declined("the windows overlap too little")


def add_separable(
    program: GpuProgram, setting: Setting, space: Space, method: Method, source: Source, sink: Sink
) -> None:
    """The array's last axis goes first, which keeps ties in row-major order."""
    for d, along, names in space.passes(program, space.active[::-1], method.state_types, backward=False):
        _add_slide(program, setting, along, d, method, source, SaveStates(names) if names else sink)
        source = SavedStates(names)


def _add_slide(
    program: GpuProgram, setting: Setting, space: Space, d: int, method: Method, source: Source, sink: Sink
) -> None:
    """Pool along dimension d alone."""
    axis = space.axes[d]
    run = RUN_ELEMENTS // axis.stride if axis.stride in (1, 2, 4) else 2
    block, core = run * axis.stride, None
    slides = axis.dilation == 1 and block <= 2 * RUN_ELEMENTS and block <= axis.window
    if slides and axis.window // block - 1 >= FEWEST_CORE_BLOCKS:
        space, core = _add_core(program, setting, space, d, method, source, run)
    tile_pass = TilePass(space, method, source, sink, core)
    try:
        schedule = tile_pass.schedule(setting, (d, run) if slides else None)
    except Declined:
        add_teams(program, setting, space, method, source, sink)
    else:
        schedule.add_to(program, "slide" if slides else "pool", setting, tile_pass.emit)


def _add_core(
    program: GpuProgram, setting: Setting, space: Space, d: int, method: Method, source: Source, run: int
) -> tuple[Space, Core]:
    """Reduce the data in blocks of one run's span, then slide a shorter window over the blocks."""
    dimension, axis = space.dimensions[d], space.axes[d]
    block, runs = run * axis.stride, ceil_div(axis.outputs, run)
    blocks_per_core = axis.window // block - 1  # from the end of a run's own block on
    blocks = runs + blocks_per_core - 1

    def add_pass(space: Space, along: Axis, tap_step: int, source: Source) -> tuple[Space, SavedStates]:
        dimensions = list(space.dimensions)
        dimensions[d] = replace(dimension, axis=along, tap_step=tap_step)
        space = replace(space, dimensions=tuple(dimensions))
        space, names = space.with_temporaries(program, method.state_types, [a.outputs for a in space.axes])
        _add_slide(program, setting, space, d, method, source, SaveStates(names))
        return space, SavedStates(names)

    in_blocks = replace(axis, window=block, stride=block, outputs=blocks, before=axis.before - block)
    inner, totals = add_pass(space, in_blocks, dimension.tap_step, source)
    inner, cores = add_pass(inner, Axis(blocks, blocks_per_core, 1, runs), block * dimension.tap_step, totals)
    return replace(space, layouts=inner.layouts), Core(d, range(block, block * (blocks_per_core + 1)), cores)
