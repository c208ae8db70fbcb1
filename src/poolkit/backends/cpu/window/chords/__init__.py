"""Windows of any shape, in a time that follows their height and not their area (Urbach and Wilkinson).

A footprint is cut into *chords*, its runs of taps along the row. Each row of the source is lifted into a
table of states, and doubling turns that into tables of longer runs. A window then merges one or two entries
for each chord. `tables` decides which tables there are, and the kernel reads that as data.
"""

from __future__ import annotations

from collections.abc import Mapping

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.spec.problem import Strides
from poolkit.spec.window import PoolGradient, WindowProblem


def prepare(problem: WindowProblem, strides: Mapping[str, Strides], target: Target) -> Kernel:
    geometry = problem.geometry
    is_needed = geometry.footprint is not None and "argmax" not in problem.inputs
    # Other kernels merge constant padding last, which would give a tie to the wrong tap.
    is_needed |= geometry.has_constant_edge and bool({"indices", "argmax"} & set(problem.outputs))
    if not is_needed:
        raise Declined("the windows are boxes, or their winners are known")
    nest = Nest.of(problem, strides)
    nest.check_monoid()
    if isinstance(problem, PoolGradient):
        pool = nest.pool
        is_sum = pool.reduction.is_linear and pool.divisor not in ("padded", "window")
        if not is_sum or any(axis.stride > 1 or axis.repeats for axis in geometry.windows):
            raise Declined("the gradient is not a sum over the mirrored footprint")

    from poolkit.backends.cpu.window.chords.schedule import chords_kernel

    return chords_kernel(nest, target)
