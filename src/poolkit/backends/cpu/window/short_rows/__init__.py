"""Sums and averages over many small, dense planes, whose rows are too short to fill vectors with outputs.

Along each axis, the pooling is a sparse matrix of ones, and its gradient is the transpose. Both are known
when the kernel is generated, so it is written out for one size of plane, with no masks.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.spec.problem import Strides
from poolkit.spec.window import WindowProblem

FEWEST_PLANES = 256  # to be worth a kernel for their size
LONGEST_LINE = 31  # longer rows fill vectors well enough
WHOLE_CELLS = range(16, 401)  # of a plane that is one window


def prepare(problem: WindowProblem, strides: Mapping[str, Strides], target: Target) -> Kernel:
    nest = Nest.of(problem, strides)
    pool, dtypes = nest.pool, nest.dtypes
    is_plain = set(dtypes) in ({"x", "out"}, {"dy", "dx"}) and not (pool.skipna or pool.post)
    if not (is_plain and pool.reduction.is_linear and all(dtype.is_float for dtype in dtypes.values())):
        raise Declined("only plain sums and averages of floats have this kernel")
    if not _has_small_planes(nest):
        raise Declined("these are not many small, dense planes")
    from poolkit.backends.cpu.window.short_rows.schedule import kernel_for

    return kernel_for(nest, target)


def _has_small_planes(nest: Nest) -> bool:
    if [dim.rank for dim in nest.dims] not in ([None, 0], [None, 0, 1]) or nest.pool.geometry.footprint:
        return False
    planes, *axes = (dim.axis for dim in nest.dims)
    if len(axes) == 1:  # merged from several: series come in too many lengths for a kernel each
        is_small = axes[0].is_whole and axes[0].size in WHOLE_CELLS and len(nest.pool.geometry.windows) > 1
    else:
        is_small = all(0 < axis.size <= LONGEST_LINE and axis.outputs <= LONGEST_LINE for axis in axes)
    return (
        is_small
        and planes.size >= FEWEST_PLANES
        and math.prod(axis.extent + axis.stride + abs(axis.before) for axis in axes) < 2**19
        and all(axis.edge == "omit" for axis in axes)
        and all(nest.spacing(name, 0) == "dense" for name in nest.dtypes)
    )
