"""Shared by the libraries that visit every tap of every window."""

from __future__ import annotations

import math

from poolkit.bench.peers import Options
from poolkit.bench.workloads.window import Window

_MOST_TAPS = 1e9  # seconds of work for these libraries, on rows where an image filter takes milliseconds
_SEPARATE_FROM = 49  # taps in a window


def ways(work: Window, options: Options) -> list[tuple[str, list[Window]]]:
    """Each sequence of calls worth trying, with a suffix for its name."""
    found = [("", [work])]
    if work.rank > 1 and math.prod(work.window) >= _SEPARATE_FROM and work.stride != work.window:
        found.append((", axis by axis", work.axis_by_axis()))
    taps = [sum(step.taps for step in steps) for _, steps in found]
    options.require_patience(min(taps), _MOST_TAPS)
    return [way for way, own in zip(found, taps, strict=True) if options.patient or own <= _MOST_TAPS]
