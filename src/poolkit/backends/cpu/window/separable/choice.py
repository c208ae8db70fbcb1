"""Which of this family's kernels serves a problem."""

from __future__ import annotations

import re
from dataclasses import replace

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.program import KernelLaunch, kernel_of
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.padding_gradient import padding_gradient_launches
from poolkit.backends.cpu.window.separable.plane_scatter import plane_scatter_launch
from poolkit.backends.cpu.window.separable.planes import planes_launch
from poolkit.backends.cpu.window.separable.scatter import scatter_launch
from poolkit.backends.cpu.window.separable.schedule import Schedule
from poolkit.backends.cpu.window.separable.series_schedule import series_launch
from poolkit.backends.cpu.window.separable.tiling import with_channels
from poolkit.spec.window import Pool, PoolGradient

_REASONS = {
    "passes": "windows overlap widely, so one pass for each axis shares their work",
    "passes, then a fold": "windows overlap widely; the padding's gradient is folded back afterwards",
    "series": "windows overlap widely along a series, so they share the totals of its blocks",
    "planes": "windows overlap widely in many small planes, so a vector spans several planes",
    "scatter": "windows overlap widely, so each output adds to its winner in a tile that one thread owns",
    "scatter in planes": "windows overlap widely in many small planes, so each output adds to its winner",
}


def kernel_for(nest: Nest, target: Target) -> Kernel:
    if grouped := grouped_kernel(nest, target):
        return grouped
    if series := series_launch(nest, target):
        return _kernel(nest, "series", series)
    is_gradient = isinstance(nest.problem, PoolGradient)
    if is_gradient and nest.pool.has_winners:
        return _kernel(nest, "scatter", scatter_launch(with_channels(nest), target))
    if is_gradient and any(dim.axis.repeats for dim in nest.dims):
        return _kernel(
            replace(nest, batch=0), "passes, then a fold", *padding_gradient_launches(nest, target)
        )
    return _kernel(nest, "passes", Schedule(with_channels(nest), target).launch())


def grouped_kernel(nest: Nest, target: Target) -> Kernel | None:
    _check_covered(nest)
    if isinstance(nest.problem, Pool):
        method, launch = "planes", planes_launch(nest, target)
    else:
        method, launch = "scatter in planes", plane_scatter_launch(nest, target)
    return _kernel(nest, method, launch) if launch else None


def _kernel(nest: Nest, method: str, *launches: KernelLaunch) -> Kernel:
    first = launches[0]
    tile = tuple(size for name, size in first.parameters.items() if re.fullmatch(r"tile\d+", name))
    schedule = {
        "target": first.target.name,
        "tile": tile,
        "tasks": first.tasks,
        "scratch": first.scratch_bytes,
    }
    name = f"large windows ({method})"
    return kernel_of(nest.problem, name, _REASONS[method], launches, schedule, varies=nest.batch > 0)


def _check_covered(nest: Nest) -> None:
    if not isinstance(nest.problem, Pool | PoolGradient):
        raise Declined("only pooling and its gradient have these kernels")
    if any(dim.axis.adaptive for dim in nest.dims):
        raise Declined("adaptive windows vary in length")
    if 0 in nest.pool.geometry.shape or all(dim.rank is None for dim in nest.dims):
        raise Declined("there is nothing to slide over")
    if isinstance(nest.problem, PoolGradient) and nest.pool.reduction.shares_vary:
        raise Declined("an element's share differs from window to window")
    if nest.pool.geometry.footprint and not nest.pool.has_winners:
        raise Declined("a footprint does not factor into axes")
