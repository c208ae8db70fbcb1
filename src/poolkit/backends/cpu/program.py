"""From kernels that are not compiled yet to a program: a record that native code runs, for Python or XLA."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from poolkit.arrays.memory import HOST
from poolkit.backends.base import Kernel, Program
from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.runtime.jit import compile_kernel
from poolkit.backends.cpu.runtime.job import GIL_RELEASE_COST, LONG_TASK_COST, Job, native
from poolkit.backends.cpu.runtime.records import MAX_FRAME_WORDS
from poolkit.backends.cpu.target import Target
from poolkit.spec.problem import Problem
from poolkit.spec.sizes import CACHE_LINE, round_up

_BYTE = np.dtype(np.uint8)
_MOST_ON_STACK = 16 << 10  # in temporaries; a thread's whole stack may be only 128 KiB


class Varying(int):
    """A job's parameter or task count that follows one of the problem's arguments from launch to launch.

    It is its value in the plan, and grows by `slope` with each unit of the argument. A constant is copied.
    """

    argument: str
    slope: int

    def __new__(cls, value: int, argument: str, slope: int = 1) -> Varying:
        self = super().__new__(cls, value)
        self.argument, self.slope = argument, slope
        return self


def as_word(number: float) -> int:
    """What the launcher makes of a number: a float's bits, or an integer's lower 64."""
    if isinstance(number, float):
        return int(struct.unpack("q", struct.pack("d", number))[0])
    return (number + 2**63) % 2**64 - 2**63


@dataclass(frozen=True)
class Temporary:
    """Uninitialised memory that lasts for one run. Steps that name the same one share it."""

    name: str
    bytes: int


@dataclass(frozen=True)
class Constant:
    """Data that a plan has worked out for its kernel to read. It is aligned to 8 bytes."""

    data: bytes


Operand = int | Temporary | Constant | None


@dataclass(frozen=True)
class JobStep:
    """An integer operand is a position among the problem's inputs and outputs; None is a null pointer."""

    job: Job
    operands: Sequence[Operand]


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
    operands: Sequence[Operand] | None = None  # by default, the problem's own
    title: str = ""

    @property
    def polls(self) -> bool:
        return self.cost > LONG_TASK_COST * self.tasks > 0

    def source(self) -> str:
        k = VectorEmitter(self.target, list(self.parameters), polls=self.polls)
        self.emit(k, self.signature)
        return f"; {self.title}\n" * bool(self.title) + k.text()

    def job(self) -> Job:
        key = f"{self.title} {self.signature!r} {self.polls} {' '.join(self.parameters)}"
        compiled, words = compile_kernel(key, self.source, self.target), list(self.parameters.values())
        return Job(compiled, words, self.tasks, scratch_bytes=self.scratch_bytes, cost=self.cost)


def kernel_of(
    problem: Problem,
    name: str,
    reason: str,
    launches: Sequence[KernelLaunch],
    schedule: Mapping[str, object],
    *,
    varies: bool = True,
) -> Kernel:
    """Unless it `varies`, the launches serve only the problem's own lengths."""

    def load() -> Program:
        arrays = len(problem.inputs) + len(problem.outputs)
        # Idle launches are compiled too, so that larger counts compile nothing new.
        steps = [JobStep(launch.job(), launch.operands or range(arrays)) for launch in launches]
        return link(problem.arguments, arrays, *(step for step in steps if step.job.tasks))

    def source() -> str:
        return "\n".join(launch.source() for launch in launches)

    return Kernel(name, reason, source, load, schedule, fixed=frozenset(() if varies else problem.lengths))


def link(arguments: Mapping[str, float], arrays: int, *steps: JobStep) -> Program:
    """Steps that run in order, up to the first non-zero status, for a problem with these arguments.

    A launch passes the arguments, the arrays, and one block for all the temporaries.
    """
    names, block = list(arguments), len(arguments) + arrays
    starts: dict[Temporary, int] = {}
    size = 0
    body: list[int] = []
    kept: list[object] = [step.job.compiled for step in steps]
    for step in steps:
        frame, moves = step.job.record(), []
        for at, word in enumerate(frame):
            if isinstance(word, Varying):
                planned = as_word(arguments[word.argument])
                moves.append(
                    (at, names.index(word.argument), word.slope, as_word(word - word.slope * planned))
                )
        for at, operand in enumerate(step.operands, len(frame)):
            if isinstance(operand, Temporary):
                if starts.setdefault(operand, size) == size:
                    size += round_up(max(operand.bytes, 1), CACHE_LINE)
                moves.append((at, block, 1, starts[operand]))
            elif isinstance(operand, Constant):
                kept.append(data := np.frombuffer(operand.data, _BYTE).copy())
                moves.append((at, 0, 0, data.ctypes.data))
            else:
                moves.append((at, 0, 0, 0) if operand is None else (at, len(names) + operand, 1, 0))
        if len(frame) + len(step.operands) > MAX_FRAME_WORDS:
            raise ValueError("the call needs too many kernel parameters. Use fewer post-ops or axes.")
        body += [len(frame), len(moves), *frame, *(word for move in moves for word in move)]

    releases_gil = sum(step.job.cost for step in steps) >= GIL_RELEASE_COST
    allocates = size > _MOST_ON_STACK
    record = array("q", [block + allocates, 0 if allocates else size // 8, releases_gil, len(steps), *body])
    address = record.buffer_info()[0]
    launch: Callable[..., int] = native().bind((address, record, kept))

    empty, _ = HOST.allocator((size,), (1,), _BYTE)

    def with_temporaries(*operands: Any) -> int:
        return launch(*operands, empty((size,), _BYTE))

    is_serial = all(step.job.threads == 1 for step in steps)
    return Program(with_temporaries if allocates else launch, address, size, is_serial)
