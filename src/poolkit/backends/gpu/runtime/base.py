"""What the CUDA and OpenCL runtimes both offer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from poolkit.backends.gpu.program import GpuProgram, Limits
from poolkit.backends.gpu.runtime.sizer import Sizes


class GroupTooLarge(Exception):
    """The device's compiler cannot fit a kernel's block. The program must be made with a smaller one."""


class Executable(Protocol):
    """A program that is loaded on a device. `arrays` are the operands, and `addresses` theirs."""

    def run(self, device: Any, arrays: Sequence[Any], addresses: list[int], sizes: Sizes) -> bool:
        """Queue the launches, waiting only for a check. False if that failed."""


class Runtime(Protocol):
    limits: Limits

    def load(self, program: GpuProgram, operands: Sequence[str]) -> Executable: ...
