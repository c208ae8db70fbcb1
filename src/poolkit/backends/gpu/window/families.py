"""The kernel families for each window problem, best first. Each may decline, and the last never does."""

from __future__ import annotations

import math
from collections.abc import Callable

from poolkit.backends.base import Declined
from poolkit.backends.gpu.program import VECTOR_BYTES, GpuProgram, Setting
from poolkit.backends.gpu.window.derivatives import Flow, Summing, TangentResults, TangentTerms
from poolkit.backends.gpu.window.gradients import add_gradient_loops, add_gradient_tiles
from poolkit.backends.gpu.window.separable import add_separable, check_overlap, overlap
from poolkit.backends.gpu.window.separable_gradients import add_separable_gradient
from poolkit.backends.gpu.window.space import Space
from poolkit.backends.gpu.window.stages import Elements, Method, PoolResults, pads_neutrally
from poolkit.backends.gpu.window.teams import BUSY_THREADS, add_teams, schedule_teams
from poolkit.backends.gpu.window.tiles import TilePass
from poolkit.spec.window import Pool, PoolGradient, PoolTangent

TAPS_WORTH_A_TEAM = 32
MOST_TILED_OVERLAP = 49  # windows over each element; beyond it, arithmetic costs more than a second pass

Family = tuple[str, str, Callable[[GpuProgram], None]]  # its name, why it suits, and what adds its launches


def _first_willing(*families: Family) -> GpuProgram:
    declined: dict[str, str] = {}
    for name, reason, add in families:
        program = GpuProgram(name, reason, declined=declined)
        try:
            add(program)
        except Declined as refusal:
            declined[name] = str(refusal)
        else:
            return program
    raise AssertionError(declined)


def pool_program(pool: Pool, setting: Setting) -> GpuProgram:
    space = Space.of(pool, setting, "x")

    def tiles(program: GpuProgram) -> None:
        method = Method(pool, neutral_padding=pads_neutrally(pool))
        tile_pass = TilePass(space, method, Elements(method), PoolResults(method))
        schedule = tile_pass.schedule(setting)
        is_few = math.prod(schedule.tiling.counts) < BUSY_THREADS and not any(a.overlaps for a in space.axes)
        if is_few and not schedule.staging and pool.geometry.taps >= TAPS_WORTH_A_TEAM:
            raise Declined("there are too few windows to keep the device busy")
        if (
            space.axes[-1].window >= TAPS_WORTH_A_TEAM
            and space.layouts["x"].vector * pool.source.size == VECTOR_BYTES
            and not space.axes[-1].overlaps
        ):
            raise Declined("a team reads long, aligned rows in wider pieces")
        tile_pass.add_to(program, setting, schedule)

    def teams(program: GpuProgram) -> None:
        method = Method(pool, any_order=True)
        if schedule_teams(space, method, Elements(method), setting).team == 1:
            method = Method(pool)  # which has no need to track positions
        add_teams(program, setting, space, method, Elements(method), PoolResults(method))

    def separable(program: GpuProgram) -> None:
        check_overlap(space)
        method = Method(pool)
        trimmed = space.with_axes([axis.trimmed() for axis in space.axes])
        results = PoolResults(method, pool.geometry.first_busy_tap)
        add_separable(program, setting, trimmed, method, Elements(method), results)

    unrolled = ("tiles", "a thread can hold its windows in registers", tiles)
    return _first_willing(
        *_by_overlap(space, unrolled, ("separable", "large windows overlap", separable)),
        ("teams", "it takes any window, and shares a large one among threads", teams),
    )


def gradient_program(problem: PoolGradient, setting: Setting) -> GpuProgram:
    space = Space.of(problem, setting, "dx")
    arguments = setting, space, Flow(problem)
    tiles = "gradient tiles", "few windows cover each element", lambda p: add_gradient_tiles(p, *arguments)
    separable = "separable gradient", "large windows overlap", lambda p: add_separable_gradient(p, *arguments)
    loops = "gradient loops", "it takes any window", lambda p: add_gradient_loops(p, *arguments)
    return _first_willing(*_by_overlap(space, tiles, separable), loops)


def _by_overlap(space: Space, tiles: Family, separable: Family) -> tuple[Family, Family]:
    return (separable, tiles) if overlap(space) > MOST_TILED_OVERLAP else (tiles, separable)


def tangent_program(problem: PoolTangent, setting: Setting) -> GpuProgram:
    program, space = GpuProgram("teams", "it takes any window"), Space.of(problem, setting, "dx")
    add_teams(program, setting, space, Summing(problem), TangentTerms(problem), TangentResults(problem))
    return program
