"""What the generator hands to a runtime: kernels as text, in the order that they are launched."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from poolkit.formulas.emitter import ScalarType

VECTOR_BYTES = 16  # the widest access that a thread can make
WARP = 32  # threads
MOST_LANES = 8  # neighbouring elements that a thread reduces side by side
FLAG = "flag"  # the buffer in which a checking kernel says that it found a bad id, index or offset


@dataclass(frozen=True)
class Limits:
    """What a device allows. The defaults are an H100's."""

    threads: int = 256  # in a block; a power of two
    shared_bytes: int = 48 * 1024
    capability: int = 90  # CUDA's compute capability; 0 under OpenCL

    @property
    def has_warps(self) -> bool:
        """Whether a block is made of whole warps, whose threads can vote and shuffle."""
        return self.capability > 0 and self.threads >= WARP


class Argument(NamedTuple):
    type: ScalarType
    number: float  # perhaps symbolic
    name: str = ""  # if the problem has a constant of this name, each launch brings the number


class Parameter(NamedTuple):
    name: str  # in the text; it ends in an underscore
    writable: bool


@dataclass(frozen=True)
class GridLaunch:
    """One kernel. It takes the buffers and then the runtime arguments, so that one text serves every size."""

    name: str
    blocks: int  # perhaps symbolic
    threads: int
    buffers: tuple[str, ...]  # operands of the problem, temporaries, or FLAG
    parameters: tuple[Parameter, ...]  # one for each buffer
    arguments: tuple[Argument, ...]
    shared: tuple[str, ...]  # declarations
    body: str
    roomy: bool = False

    @functools.cached_property
    def text(self) -> str:
        """In no dialect yet."""
        buffers = [f"{'OUTPUT' if writable else 'INPUT'}({name})" for name, writable in self.parameters]
        arguments = [f"{each.type} n{place}" for place, each in enumerate(self.arguments)]
        header = (
            f"{'ROOMY_' * self.roomy}KERNEL({self.threads}) {self.name}({', '.join(buffers + arguments)}) {{"
        )
        opening = [f"    OPEN({name});" for name, _ in self.parameters]
        return "\n".join([header, *self.shared, *opening, self.body, "}\n"])

    @property
    def written(self) -> set[str]:
        return {name for name, each in zip(self.buffers, self.parameters, strict=True) if each.writable}

    def renamed(self, names: Mapping[str, str]) -> GridLaunch:
        """The same kernel on other buffers."""
        return replace(self, buffers=tuple(names.get(name, name) for name in self.buffers))


@dataclass(frozen=True)
class Check:
    """A kernel that reports bad indices. The others are safe on them, but their results are void.

    It raises FLAG for a host that waits; given a null pointer instead, it stops a CUDA device.
    """

    launch: GridLaunch
    waits: bool
    holds_last: bool = False  # the outputs are the caller's own, so launches that write them await the check


@dataclass
class GpuProgram:
    name: str
    reason: str
    launches: list[GridLaunch] = field(default_factory=list)
    temporaries: dict[str, int] = field(default_factory=dict)  # bytes, perhaps symbolic; never initialised
    check: Check | None = None
    schedule: Mapping[str, object] = field(default_factory=dict)
    declined: Mapping[str, str] = field(default_factory=dict)

    def temporary(self, role: str, size: int) -> str:
        name = f"{role}{len(self.temporaries)}"
        self.temporaries[name] = size
        return name

    @property
    def kernels(self) -> list[GridLaunch]:
        return [self.check.launch, *self.launches] if self.check else self.launches

    def is_held(self, launch: GridLaunch) -> bool:
        """Whether a launch must not start before the check has passed."""
        return bool(self.check and self.check.holds_last and launch.written - {FLAG, *self.temporaries})


@dataclass(frozen=True)
class Setting:
    """All that a program depends on besides its problem."""

    strides: Mapping[str, tuple[int, ...]]
    limits: Limits = Limits()
    alignments: Mapping[str, int] = field(default_factory=dict)  # of operands not at a multiple of 16 bytes

    def alignment(self, name: str) -> int:
        return self.alignments.get(name, VECTOR_BYTES)
