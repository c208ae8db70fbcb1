"""One way for one peer to do a workload, and how it is checked and timed."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from poolkit.bench.workloads.base import Array, Expected

Call = Callable[[], Any]

_SHORTEST_SAMPLE = 2e-4  # shorter calls are timed in batches, so that reading the clock does not count
_SLOW_CALL = 0.25  # a longer call is timed once
_VERY_SLOW_CALL = 0.5
_FEWEST_SAMPLES = 3
# A short call stops early, with this many samples over this share of its time: the sweep has hundreds.
_ENOUGH_SAMPLES, _LEAST_SHARE = 40, 1 / 8


class Skipped(Exception):
    """The peer cannot do this workload, or not in a useful time."""


def wall_clock(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - start


def median_of(count: int) -> Callable[[Call, int], float]:
    """A clock for a slow call, which is otherwise timed once, though its page faults vary widely."""
    return lambda call, repeats: statistics.median(wall_clock(call, repeats) for _ in range(count))


@dataclass(frozen=True)
class Trial:
    """`call` is timed. It returns a result, or a tuple of them, that `read` turns into NumPy arrays."""

    name: str
    call: Call
    read: Callable[[Any], Array] | None = np.asarray
    clock: Callable[[Call, int], float] = wall_clock
    # The library's usual call treats the border in its own way, and is not charged for mending that.
    interior_only: bool = False
    count: Callable[[Call], tuple[int, int]] | None = None  # a call's launches and waits

    def check(self, expected: Sequence[Expected]) -> None:
        returned = self.call()
        if self.read is None:
            return
        results = returned if isinstance(returned, tuple) else (returned,)
        for result, truth in zip(results, expected, strict=True):
            truth.check(self.read(result), interior_only=self.interior_only)

    def samples(self, seconds: float) -> list[float]:
        """The time of a call, measured again and again for about `seconds`."""
        gc.disable()
        try:
            start = time.perf_counter()
            first = self.clock(self.call, 1)
            if first > _SLOW_CALL:
                return [first]
            repeats = max(1, round(_SHORTEST_SAMPLE / max(first, 1e-7)))
            found = [first] if repeats == 1 else []
            while len(found) < _FEWEST_SAMPLES or time.perf_counter() - start < (
                seconds if len(found) < _ENOUGH_SAMPLES else seconds * _LEAST_SHARE
            ):
                found.append(self.clock(self.call, repeats) / repeats)
            return found
        finally:
            gc.enable()


def without_warm_up(name: str, call: Call, read: Callable[[Any], Array] = np.asarray, **rest: Any) -> Trial:
    """For a call that compiles and caches nothing: if it is very slow, the checked call is the timed one."""
    taken: list[float] = []

    def checked() -> Any:
        start = time.perf_counter()
        result = call()
        taken[:] = [time.perf_counter() - start]
        return result

    def clock(_: Call, repeats: int) -> float:
        return taken[0] * repeats if taken and taken[0] > _VERY_SLOW_CALL else wall_clock(call, repeats)

    return Trial(name, checked, read, clock, **rest)


def fastest(trials: Iterable[Trial], seconds: float) -> tuple[Trial, list[float]]:
    """The trial with the lowest median, and its samples."""
    trials = list(trials)
    if len(trials) == 1:
        return trials[0], trials[0].samples(seconds)
    heats = [(trial, trial.samples(seconds / len(trials))) for trial in trials]
    winner, samples = min(heats, key=lambda heat: statistics.median(heat[1]))
    return winner, samples + winner.samples(seconds / 2) if samples[0] < seconds / 4 else samples
