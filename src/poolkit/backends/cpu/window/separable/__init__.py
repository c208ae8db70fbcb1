"""Separable kernels for overlapping windows, whose time hardly depends on the window's size.

`sliding` reduces one axis after another inside a tile: along the row by a `polyphase` pass or by `doubling`,
and along every other axis by a `van_herk` pass of prefixes and suffixes. None ever subtracts, so sums do not
drift, and a NaN stays in its own windows. The gradient of a sum is the same pass run over the outputs; that
of a maximum is a `scatter`. Many small planes go in `groups`, to `planes` and `plane_scatter`.
Long windows along the innermost axis alone go to `series`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.direct.layout import LARGEST_KNOWN
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.tiling import with_channels
from poolkit.formulas.signature import WindowSignature
from poolkit.spec.problem import Strides
from poolkit.spec.window import WindowProblem

# Measured crossovers with the direct kernels, whose time follows the taps.
LEAST_OVERLAP = 2  # windows over an element
LEAST_GROUPED_TAPS = 25
LEAST_COLUMN_TAPS = 4  # across long rows, which direct kernels read once for each tap
LEAST_TRACKED_TAPS = {1: 80, 2: 40}  # by element size: direct kernels keep positions in such narrow lanes
ROW_COST = 12_000  # of starting the passes over a row, in bytes of taps
LONG_ROW_BYTES = 1024  # direct kernels take such rows in short bands, and so reduce most of them twice


def prepare(problem: WindowProblem, strides: Mapping[str, Strides], target: Target) -> Kernel:
    axes = problem.geometry.windows
    taps = math.prod(min(axis.window, axis.present[1] - axis.present[0]) for axis in axes)
    overlap = math.prod(min(axis.window / axis.stride, axis.outputs) for axis in axes)
    if overlap >= LEAST_OVERLAP:
        nest = Nest.of(problem, strides)
        nest.check_monoid()
        if taps >= least_taps(nest):
            return prepare_any(nest, target)
        if taps >= LEAST_GROUPED_TAPS:
            from poolkit.backends.cpu.window.separable.choice import grouped_kernel

            if kernel := grouped_kernel(nest, target):
                return kernel
    raise Declined(f"windows of {taps} taps, {overlap:.3g} over each element, share too little work")


def least_taps(nest: Nest) -> float:
    """In a window, for sliding or scattering to beat the direct kernels."""
    pool, is_gradient = nest.pool, nest.problem is not nest.pool
    axes = [dim.axis for dim in nest.dims if dim.rank is not None]
    if all(axis.stride == 1 for axis in axes):
        least = 20 if len(axes) > 1 else 15 if is_gradient and pool.has_winners else 9
    elif len(axes) == 1:
        least = 15 if is_gradient else 30
    else:  # a pass along the row also finds the windows that its stride skips
        least = (35 if pool.has_winners == is_gradient else 75) * (len(axes) - 1) ** 2
    if not is_gradient and (pool.indices or pool.argmax):
        least = max(least, LEAST_TRACKED_TAPS.get(pool.source.size, 0))
    row, channels = (dim.axis for dim in with_channels(nest).dims[-2:])
    if row.window > LARGEST_KNOWN:  # direct kernels then loop over the taps, and suffer more from short rows
        return least
    row_bytes = row.size * channels.size * pool.source.size
    is_filter = row_bytes >= LONG_ROW_BYTES and all(axis.stride == 1 for axis in axes)
    if is_filter and len(axes) == 1 and row.window == 1 and not (is_gradient and pool.has_winners):
        return LEAST_COLUMN_TAPS * (2 if pool.reduction.heavy_parts or pool.indices or pool.argmax else 1)
    if is_filter and not is_gradient and len(axes) > 1 and not WindowSignature.of(pool).is_short_mean:
        return least
    return least + ROW_COST / (1 + is_gradient) / max(row_bytes, 1)


def prepare_any(nest: Nest, target: Target) -> Kernel:
    """`prepare`, even where the direct kernels would be faster."""
    from poolkit.backends.cpu.window.separable.choice import kernel_for

    return kernel_for(nest, target)
