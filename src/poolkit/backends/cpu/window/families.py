"""What the kernel families have in common: how one becomes a job."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from poolkit.backends.base import Program
from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import JobStep, Temporary, link
from poolkit.backends.cpu.runtime import Job, compile_kernel
from poolkit.backends.cpu.target import Target
from poolkit.spec.problem import Problem


@dataclass(frozen=True)
class KernelLaunch:
    """A kernel that is not compiled yet, with the runtime arguments for one problem.

    `emit(k, signature)` may depend on nothing but the signature, whose repr is the key in the cache.
    """

    emit: Callable[[VectorEmitter, Any], None]
    signature: object
    parameters: Mapping[str, int]
    target: Target
    tasks: int
    cost: float  # in bytes moved, or their equivalent in time
    scratch_bytes: int = 0

    def source(self) -> str:
        k = VectorEmitter(self.target, list(self.parameters))
        self.emit(k, self.signature)
        return k.text()

    def job(self) -> Job:
        compiled = compile_kernel(f"{self.signature!r} {' '.join(self.parameters)}", self.source, self.target)
        arguments = list(self.parameters.values())
        return Job(compiled, arguments, self.tasks, scratch_bytes=self.scratch_bytes, cost=self.cost)


Operands = Sequence[int | Temporary | None]


def load(problem: Problem, *steps: KernelLaunch | tuple[KernelLaunch, Operands]) -> Program:
    """A launch without operands of its own takes the problem's."""
    arrays = len(problem.inputs) + len(problem.outputs)
    pairs = (step if isinstance(step, tuple) else (step, range(arrays)) for step in steps)
    return link(problem.arguments, arrays, *(JobStep(launch.job(), operands) for launch, operands in pairs))
