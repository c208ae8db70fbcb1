"""From any problem to its program."""

from __future__ import annotations

from poolkit.backends.gpu.program import GpuProgram, Setting
from poolkit.backends.gpu.table.dot import dot_program
from poolkit.backends.gpu.table.gather_scatter import gather_scatter_program
from poolkit.backends.gpu.table.unpool import placement_program
from poolkit.backends.gpu.window.families import gradient_program, pool_program, tangent_program
from poolkit.spec.problem import Problem
from poolkit.spec.table import Dot, GatherScatter
from poolkit.spec.unpool import Placement
from poolkit.spec.window import Pool, PoolGradient, PoolTangent, WindowProblem


def generate(problem: Problem, setting: Setting) -> GpuProgram:
    if isinstance(problem, WindowProblem) and 0 in next(iter(problem.outputs.values())).shape:
        return GpuProgram("nothing", "the result is empty")
    if isinstance(problem, Pool):
        return pool_program(problem, setting)
    if isinstance(problem, PoolGradient):
        return gradient_program(problem, setting)
    if isinstance(problem, PoolTangent):
        return tangent_program(problem, setting)
    if isinstance(problem, GatherScatter):
        return gather_scatter_program(problem, setting)
    if isinstance(problem, Dot):
        return dot_program(problem, setting)
    if isinstance(problem, Placement):
        return placement_program(problem, setting)
    raise NotImplementedError(f"the GPU back ends have no kernel for {type(problem).__name__}")
