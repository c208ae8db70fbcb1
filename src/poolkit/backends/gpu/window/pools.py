"""When each kernel family suits a pool, its gradient or its tangent, and what it is built from."""

from __future__ import annotations

import math

from poolkit.backends.base import Declined
from poolkit.backends.gpu.program import VECTOR_BYTES, GpuProgram, Setting
from poolkit.backends.gpu.window.chords import add_chords
from poolkit.backends.gpu.window.derivatives import Flow, Summing, TangentResults, TangentTerms
from poolkit.backends.gpu.window.gradients import add_gradient_loops, add_gradient_tiles
from poolkit.backends.gpu.window.packed import can_pack
from poolkit.backends.gpu.window.separable import add_separable, check_overlap, overlap
from poolkit.backends.gpu.window.separable_gradients import is_separable
from poolkit.backends.gpu.window.space import Space
from poolkit.backends.gpu.window.stages import Elements, Method, PoolResults, pads_neutrally
from poolkit.backends.gpu.window.teams import BUSY_THREADS, add_teams, schedule_teams
from poolkit.backends.gpu.window.tiles import TilePass
from poolkit.spec.window import Pool, PoolGradient, PoolTangent

TAPS_WORTH_A_TEAM = 32
MOST_TILED_OVERLAP = 49  # windows over each element; beyond it, arithmetic costs more than a second pass


def _merging_space(pool: Pool, setting: Setting) -> Space:
    if not pool.reduction.is_monoid:
        raise Declined("the reduction has no states to merge")
    return Space.of(pool, setting, "x")


def tiles(program: GpuProgram, pool: Pool, setting: Setting) -> None:
    space, method = _merging_space(pool, setting), Method(pool, neutral_padding=pads_neutrally(pool))
    if overlap(space) > MOST_TILED_OVERLAP:
        raise Declined("too many windows cover an element")
    packs = can_pack(method, setting.limits.capability)
    tile_pass = TilePass(space, method, Elements(method), PoolResults(method), packs=packs)
    schedule, last = tile_pass.schedule(setting), space.axes[-1]
    is_few = math.prod(schedule.tiling.counts) < BUSY_THREADS and not any(a.overlaps for a in space.axes)
    if is_few and not schedule.staging and pool.geometry.taps >= TAPS_WORTH_A_TEAM:
        raise Declined("there are too few windows to keep the device busy")
    is_aligned = space.layouts["x"].vector * pool.source.size == VECTOR_BYTES
    if last.window >= TAPS_WORTH_A_TEAM and is_aligned and not last.overlaps:
        raise Declined("a team reads long, aligned rows in wider pieces")
    schedule.add_to(program, "pool", setting, tile_pass.emit)


def separable(program: GpuProgram, pool: Pool, setting: Setting) -> None:
    space, method = _merging_space(pool, setting), Method(pool)
    if space.footprint:
        raise Declined("a footprint does not factor into axes")
    check_overlap(space)
    trimmed = space.with_axes([axis.trimmed() for axis in space.axes])
    results = PoolResults(method, pool.geometry.first_busy_tap)
    add_separable(program, setting, trimmed, method, Elements(method), results)


def chords(program: GpuProgram, pool: Pool, setting: Setting) -> None:
    add_chords(program, setting, _merging_space(pool, setting), Method(pool))


def teams(program: GpuProgram, pool: Pool, setting: Setting) -> None:
    space, method = _merging_space(pool, setting), Method(pool, any_order=True)
    if schedule_teams(space, method, Elements(method), setting).team == 1:
        method = Method(pool)  # which has no need to track positions
    add_teams(program, setting, space, method, Elements(method), PoolResults(method))


def gradient_tiles(program: GpuProgram, problem: PoolGradient, setting: Setting) -> None:
    space = Space.of(problem, setting, "dx")
    if overlap(space) > MOST_TILED_OVERLAP and is_separable(space, problem.pool):
        raise Declined("too many windows cover an element")
    add_gradient_tiles(program, setting, space, Flow(problem))


def gradient_loops(program: GpuProgram, problem: PoolGradient, setting: Setting) -> None:
    add_gradient_loops(program, setting, Space.of(problem, setting, "dx"), Flow(problem))


def tangent_teams(program: GpuProgram, problem: PoolTangent, setting: Setting) -> None:
    space = Space.of(problem, setting, "dx")
    add_teams(program, setting, space, Summing(problem), TangentTerms(problem), TangentResults(problem))
