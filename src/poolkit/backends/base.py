"""What every back end offers: a kernel for a problem whose arrays have given strides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from poolkit.spec.problem import Problem, Strides


@dataclass(frozen=True)
class Kernel:
    """A prepared computation. Making one compiles nothing and needs no device; `load` does both."""

    name: str
    reason: str
    source: Callable[[], str]
    # Gives `launch(*inputs, *outputs)`, which takes the arrays in the problem's order and raises on bad ids.
    load: Callable[[], Callable[..., object]]
    schedule: Mapping[str, object] = field(default_factory=dict)
    declined: Mapping[str, str] = field(default_factory=dict)  # kernels tried first, each with its reason


class Declined(Exception):
    """A kernel family does not suit a problem. The message is the reason that `explain` shows."""


class Backend(Protocol):
    """The package `poolkit.backends.<name>` is one of these."""

    def prepare(self, problem: Problem, strides: Mapping[str, Strides]) -> Kernel:
        """`strides` are each operand's own, in bytes. Arrays may be empty; no output overlaps an input."""


_plan_caches: list[dict[Any, Any]] = []
PLANS_KEPT = 2048


def plan_cache() -> dict[Any, Any]:
    """A table of prepared calls, which `forget_plans` empties. Fill it through `remember`."""
    _plan_caches.append({})
    return _plan_caches[-1]


def remember(cache: dict[Any, Any], key: object, plan: object) -> None:
    # Starting afresh needs no lock and no bookkeeping on a hit; compiled code is cached apart from plans.
    if len(cache) >= PLANS_KEPT:
        cache.clear()
    cache[key] = plan


def forget_plans() -> None:
    """Drop every prepared call, after a change to a setting that they were built on."""
    for cache in _plan_caches:
        cache.clear()
