"""The gradient of a sum whose padding repeats the data, in two steps.

The first finds the gradient of the padded array, as if that were the data. The second folds the padding
back, which is the gradient of windows of one tap, and so a job for the direct kernels.
"""

from __future__ import annotations

from dataclasses import replace

from poolkit.arrays.layout import dense_strides
from poolkit.backends.cpu.program import KernelLaunch, Temporary
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.direct.backward_schedule import schedule_backward
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.schedule import Schedule
from poolkit.backends.cpu.window.separable.tiling import with_channels
from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import work_dtype
from poolkit.spec.geometry import Geometry
from poolkit.spec.problem import ArraySpec
from poolkit.spec.window import Pool, PoolGradient


def padding_gradient_launches(nest: Nest, target: Target) -> list[KernelLaunch]:
    dtype = work_dtype(nest.dtypes["dy"], nest.dtypes["dx"])
    axes = [_unfolded(dim.axis) for dim in nest.dims]
    strides = dense_strides(tuple(axis.size for axis in axes), dtype.size, tuple(range(len(axes))))
    padded = replace(
        nest,
        batch=0,
        dtypes={name: nest.dtypes[name] for name in ("dy", "counts") if name in nest.dtypes} | {"dx": dtype},
        dims=tuple(
            replace(dim, axis=axis, strides={**dim.strides, "dx": stride})
            for dim, axis, stride in zip(nest.dims, axes, strides, strict=True)
        ),
    )

    pool, shape = nest.pool, tuple(dim.axis.size for dim in nest.dims)
    copies = {
        number: replace(dim.axis, window=1, stride=1, dilation=1, outputs=axes[number].size)
        for number, dim in enumerate(nest.dims)
        if dim.axis.repeats
    }
    geometry = Geometry(shape, tuple(copies), tuple(copies.values()))
    where = pool.where and ArraySpec(shape, pool.where.dtype)
    padding = Pool(geometry, "sum", pool.source, dtype, where=where, skipna=pool.skipna)
    own_strides = {name: tuple(dim.strides[name] for dim in nest.dims) for name in nest.dtypes}
    fold = Nest.of(PoolGradient(padding, dtype, nest.dtypes["dx"]), own_strides | {"dy": strides})

    between = Temporary("padded gradient", padded.bytes_of("dx"))

    def placed(launch: KernelLaunch, step: Nest, replaced: str) -> KernelLaunch:
        own = [between if name == replaced else list(nest.dtypes).index(name) for name in step.dtypes]
        return replace(launch, operands=[*own, *(launch.operands or ())[len(own) :]])

    return [
        placed(Schedule(with_channels(padded), target).launch(), padded, "dx"),
        placed(schedule_backward(replace(fold, batch=0), target), fold, "dy"),
    ]


def _unfolded(axis: Axis) -> Axis:
    if not axis.repeats:
        return axis
    return replace(axis, size=axis.size + axis.before + axis.after, before=0, after=0, edge="omit")
