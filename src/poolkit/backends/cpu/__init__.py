"""Vector kernels generated with LLVM: the families, best first. Each is imported when it is first asked."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from poolkit.backends.base import Kernel, first_willing
from poolkit.backends.cpu.target import current_target
from poolkit.spec.problem import Problem, Strides
from poolkit.spec.table import Dot, GatherScatter
from poolkit.spec.unpool import Placement
from poolkit.spec.window import Pool, WindowProblem

# A name, the problems that it is offered, and its `prepare(problem, strides, target)`, which may decline.
FAMILIES: list[tuple[str, type, str]] = [
    ("chords", WindowProblem, "window.chords.prepare"),
    ("short rows", WindowProblem, "window.short_rows.prepare"),
    ("large windows", WindowProblem, "window.separable.prepare"),
    ("direct", WindowProblem, "window.direct.prepare"),
    ("long ranks", Pool, "window.rank.large.prepare_long"),
    ("selection network", Pool, "window.rank.columns.prepare"),
    ("sorted runs", Pool, "window.rank.tap_rows.prepare_runs"),
    ("sorted taps", Pool, "window.rank.tap_rows.prepare_sorted"),
    ("large ranks", Pool, "window.rank.large.prepare"),
    ("staged taps", Pool, "window.rank.tap_rows.prepare"),
    ("radix selection", Pool, "window.rank.radix.prepare"),
    ("unpool", Placement, "unpool.prepare"),
    ("row products", Dot, "table.prepare_dot"),
    ("medians", GatherScatter, "table.medians.prepare"),
    ("copy rows", GatherScatter, "table.prepare_copy"),
    ("grouped scatter", GatherScatter, "table.prepare_scatter"),
    ("bags", GatherScatter, "table.prepare_bags"),
    ("gather", GatherScatter, "table.prepare_gather"),
]


def prepare(problem: Problem, strides: Mapping[str, Strides], device: None) -> Kernel:
    def ask(family: str) -> Kernel:
        module, _, function = f"{__name__}.{family}".rpartition(".")
        return cast(Kernel, getattr(importlib.import_module(module), function)(problem, strides, target))

    if isinstance(problem, WindowProblem) and 0 in next(iter(problem.outputs.values())).shape:
        from poolkit.backends.cpu.program import kernel_of

        return kernel_of(problem, "nothing", "the result is empty", [], {})
    target = current_target()
    kernel, declined = first_willing(
        {name: functools.partial(ask, family) for name, kind, family in FAMILIES if isinstance(problem, kind)}
    )
    return replace(kernel, declined=declined)
