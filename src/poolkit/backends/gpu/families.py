"""Every kernel family of the GPU back ends, best first. The first that does not decline makes the program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from poolkit.backends.base import first_willing
from poolkit.backends.gpu.codegen.fusion import fused
from poolkit.backends.gpu.program import GpuProgram, Setting
from poolkit.backends.gpu.table import dot, gather_scatter, medians, unpool, update
from poolkit.backends.gpu.window import bit_planes, pools, ranks
from poolkit.backends.gpu.window.separable_gradients import separable_gradient
from poolkit.spec.problem import Problem
from poolkit.spec.table import Dot, GatherScatter
from poolkit.spec.unpool import Placement
from poolkit.spec.update import Update
from poolkit.spec.window import Pool, PoolGradient, PoolTangent, WindowProblem

Add = Callable[[GpuProgram, Any, Setting], None]  # adds a problem's launches, or raises Declined

FAMILIES: list[tuple[type, str, Add, str]] = [
    (Pool, "tiles", pools.tiles, "a thread can hold its windows in registers"),
    (Pool, "separable", pools.separable, "large windows overlap"),
    (Pool, "chords", pools.chords, "a large footprint slides along the rows"),
    (Pool, "teams", pools.teams, "it takes any window, and shares a large one among threads"),
    (Pool, "bit planes", bit_planes.bit_planes, "a thread can hold its window as bitmaps"),
    (Pool, "selection network", ranks.network, "a thread can sort its window in registers"),
    (Pool, "counting", ranks.counting, "it ranks any window, by passes that count its taps"),
    (PoolGradient, "gradient tiles", pools.gradient_tiles, "few windows cover each element"),
    (PoolGradient, "separable gradient", separable_gradient, "large windows overlap"),
    (PoolGradient, "gradient loops", pools.gradient_loops, "it takes any window"),
    (PoolTangent, "teams", pools.tangent_teams, "it takes any window"),
    (Update, "sorted update", update.update, "sorting gives each row one writer, which applies the rule"),
    (GatherScatter, "medians", medians.add_medians, "a median needs all of a row's links at once"),
    (GatherScatter, "gather", gather_scatter.gather, "each link has a row of the result to itself"),
    (GatherScatter, "bags", gather_scatter.bags, "each row of the result has consecutive links"),
    (
        GatherScatter,
        "sorted scatter",
        gather_scatter.scatter,
        "sorting gives each row one writer and one order of addition",
    ),
    (Dot, "inner products", dot.inner_products, "each link has one value"),
    (Placement, "unpool", unpool.add_placement, "each cell has one writer"),
]


def generate(problem: Problem, setting: Setting) -> GpuProgram:
    if isinstance(problem, WindowProblem) and 0 in next(iter(problem.outputs.values())).shape:
        return GpuProgram("nothing", "the result is empty")

    def attempt(name: str, add: Add, reason: str) -> GpuProgram:
        add(program := GpuProgram(name, reason), problem, setting)
        return program

    program, declined = first_willing(
        {
            name: partial(attempt, name, add, why)
            for kind, name, add, why in FAMILIES
            if isinstance(problem, kind)
        }
    )
    return replace(program if isinstance(problem, WindowProblem) else fused(program), declined=declined)
