"""What the generator hands to a runtime: kernels as text, in the order that they are launched."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from poolkit.formulas.emitter import ScalarType

VECTOR_BYTES = 16  # the widest access that a thread can make
MOST_LANES = 8  # neighbouring elements that a thread reduces side by side
FLAG = "flag"  # the buffer in which a checking kernel says that it found a bad id, index or offset


@dataclass(frozen=True)
class Limits:
    """What a device allows. The defaults hold on every CUDA device."""

    threads: int = 256  # in a block; a power of two
    shared_bytes: int = 48 * 1024


class Argument(NamedTuple):
    type: ScalarType
    number: float  # perhaps symbolic
    name: str = ""  # if the problem has a constant of this name, each launch brings the number


@dataclass(frozen=True)
class GridLaunch:
    """One kernel. It takes the buffers and then the runtime arguments, so that one text serves every size."""

    name: str
    text: str  # in no dialect yet
    blocks: int  # perhaps symbolic
    threads: int
    buffers: tuple[str, ...]  # operands of the problem, temporaries, or FLAG
    arguments: tuple[Argument, ...]

    def renamed(self, names: Mapping[str, str]) -> GridLaunch:
        """The same kernel on other buffers."""
        return replace(self, buffers=tuple(names.get(name, name) for name in self.buffers))


@dataclass(frozen=True)
class Check:
    """A kernel that raises FLAG on bad data. The others are safe on it, but their results are void."""

    launch: GridLaunch
    # While a CUDA graph is being captured nothing can be awaited: the check is left out, or this is raised.
    refusal: str | None = None
    holds_last: bool = False  # the last launch writes the caller's own array, so it must await the check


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


@dataclass(frozen=True)
class Setting:
    """All that a program depends on besides its problem."""

    strides: Mapping[str, tuple[int, ...]]
    limits: Limits = Limits()
    alignments: Mapping[str, int] = field(default_factory=dict)  # of operands not at a multiple of 16 bytes

    def alignment(self, name: str) -> int:
        return self.alignments.get(name, VECTOR_BYTES)
