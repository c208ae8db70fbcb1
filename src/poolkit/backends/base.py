"""What every back end offers: a kernel for a problem whose arrays have given strides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from poolkit.arrays.device import Device
    from poolkit.spec.problem import Problem, Strides

Made = TypeVar("Made")


class Program(NamedTuple):
    """Loaded code. `launch(*arguments, *inputs, *outputs)` gives 0, or another status if an index was bad."""

    launch: Callable[..., int]
    # For callers without Python, on the CPU: the program's record, and the memory to pass after the outputs.
    address: int = 0
    temporary_bytes: int = 0
    is_serial: bool = False  # on the CPU: too short to share between threads


@dataclass(frozen=True)
class Kernel:
    """A prepared computation. Making one compiles nothing and needs no device; `load` does both."""

    name: str
    reason: str
    source: Callable[[], str]
    load: Callable[[], Program]
    schedule: Mapping[str, object] = field(default_factory=dict)
    declined: Mapping[str, str] = field(default_factory=dict)  # kernels tried first, each with its reason
    fixed: frozenset[str] = frozenset()  # the problem's arguments that a launch cannot change


class Declined(Exception):
    """A kernel family does not suit a problem. The message is the reason that `explain` shows."""


class Backend(Protocol):
    """The package `poolkit.backends.<name>` is one of these."""

    def prepare(self, problem: Problem, strides: Mapping[str, Strides], device: Device | None) -> Kernel:
        """`strides` are each operand's own, in bytes. Arrays may be empty; no output overlaps an input.

        They live on `device`, or else on the host.
        """


def first_willing(families: Mapping[str, Callable[[], Made]]) -> tuple[Made, dict[str, str]]:
    """What the first family that does not decline makes, and the reasons of those before it."""
    declined: dict[str, str] = {}
    for name, prepare in families.items():
        try:
            return prepare(), declined
        except Declined as reason:
            declined[name] = str(reason)
    raise NotImplementedError(f"this back end has no kernel for the problem. Declined: {declined}")
