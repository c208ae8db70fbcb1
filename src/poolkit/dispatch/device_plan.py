"""Runs a problem on CUDA or OpenCL arrays where they live, as `plan` does for NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from poolkit.arrays.device import Device, byte_span, device_of
from poolkit.arrays.layout import dense_strides
from poolkit.backends.base import plan_cache, remember
from poolkit.backends.gpu.runtime.runner import Runner
from poolkit.dispatch import plan
from poolkit.dispatch.staging import stages_result
from poolkit.spec.dtypes import dtype_of
from poolkit.spec.index_map import Identity, IndexMap
from poolkit.spec.problem import Order, Problem, Strides
from poolkit.spec.table import GatherScatter

_plans: dict[tuple[Problem, object], DevicePlan] = plan_cache()
_recent: dict[tuple[int, object], tuple[DevicePlan, Problem]] = plan_cache()


class DevicePlan:
    """A problem bound to a device and to the strides of its arrays."""

    def __init__(
        self,
        problem: Problem,
        backend: str,
        device: object,
        input_strides: Sequence[Strides],
        out_strides: Strides | None = None,
        order: Order | None = None,
    ) -> None:
        strides, new_outputs = plan.lay_out(problem, input_strides, out_strides, order)
        self._new_outputs = [
            (shape, dense_strides(shape, dtype.itemsize, own_order), dtype)
            for shape, dtype, own_order in new_outputs
        ]
        specs = [*problem.inputs.values(), *problem.outputs.values()]
        self._spans = [
            byte_span(s.shape, steps, s.dtype.size) for s, steps in zip(specs, strides.values(), strict=True)
        ]
        if out_strides is not None:
            spec = specs[len(input_strides)]
            plan.check_writable(spec.shape, out_strides, spec.dtype.size, writable=True)
        self._runner = Runner(problem, strides, cast(Any, plan.backend_named(backend)).runtime_for(device))

    def __call__(self, device: Device, *given: Any) -> list[Any]:
        """Run on the inputs and any `out`, and return the outputs that had to be allocated."""
        made = [device.empty(*layout) for layout in self._new_outputs]
        self._runner(device, (*given, *made))
        return made

    def overlapping(self, device: Device, inputs: Sequence[Any], out: Any) -> list[int]:
        """The numbers of the inputs that may share memory with `out`."""
        first, end = (device.address(out) + reach for reach in self._spans[len(inputs)])
        return [
            number
            for number, (array, (low, high)) in enumerate(zip(inputs, self._spans, strict=False))
            if first - high < device.address(array) < end - low and device.memory(array) == device.memory(out)
        ]


def plan_for(
    problem: Problem, device: Device, inputs: Sequence[Any], out: Any = None, order: Order | None = None
) -> DevicePlan:
    """The arrays must all be `device`'s own."""
    out_strides = None if out is None else device.strides(out)
    setting = (device.backend, device.handle, tuple(map(device.strides, inputs)), out_strides, order)
    # A repeated call brings the same object, and hashing a problem takes as long as a launch.
    if entry := _recent.get((id(problem), setting)):
        return entry[0]
    found = _plans.get((problem, setting))
    if found is None:
        found = DevicePlan(problem, *setting)
        remember(_plans, (problem, setting), found)
    remember(_recent, (id(problem), setting), (found, problem))  # the entry keeps the id in use
    return found


def execute(
    problem: Problem, inputs: Sequence[Any], out: Any = None, order: Order | None = None
) -> list[Any]:
    """Solve a problem on the device of its first device array. NumPy inputs are copied there."""
    for model in (*inputs, out):
        if device := device_of(model):
            break
    assert device is not None
    inputs = [array if device.owns(array) else _brought(device, array) for array in inputs]
    target = None if out is None else _target(device, out)
    if plan.chosen_backend.get() not in (None, device.backend):
        made = _through_host(problem, device, inputs, target, order)
    elif target is None:
        made = plan_for(problem, device, inputs, None, order)(device, *inputs)
    else:
        made = _solve_into(problem, device, inputs, target)
    return [device.release(array, model) for array in (made if out is None else [out, *made])]


def _solve_into(problem: Problem, device: Device, inputs: Sequence[Any], out: Any) -> list[Any]:
    found = plan_for(problem, device, inputs, out)
    shared = found.overlapping(device, inputs, out)
    if stages_result(problem, shared):
        made = _solve_into(problem, device, inputs, staged := copy(device, out))
        copy(device, staged, out)
        return made
    if shared:
        inputs = [copy(device, array) if number in shared else array for number, array in enumerate(inputs)]
        found = plan_for(problem, device, inputs, out)
    return found(device, *inputs, out)


def copy(device: Device, array: Any, out: Any = None) -> Any:
    dtype = dtype_of(array.dtype)
    problem = GatherScatter(
        IndexMap((), Identity(), Identity(), inner=tuple(array.shape)), "set", dtype, dtype
    )
    given = (array,) if out is None else (array, out)
    made = plan_for(problem, device, [array], out)(device, *given)
    return made[0] if out is None else out


def _brought(device: Device, array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return device.upload(array)
    home = device_of(array)
    raise ValueError(
        f"one call cannot mix a {type(array).__module__}.{type(array).__name__} on {home or 'the host'} with "
        f"another kind of array or device ({device}). Move them to one device and framework first."
    )


def _target(device: Device, out: Any) -> Any:
    if isinstance(out, np.ndarray):
        raise ValueError(
            f"the array to write is in host memory, but an input is on {device}. Move one of them."
        )
    target = out if device.owns(out) else _brought(device, out)
    if not device.writable(target):
        plan.check_writable((), (), 1, writable=False)
    return target


def _through_host(
    problem: Problem, device: Device, inputs: Sequence[Any], target: Any, order: Order | None
) -> list[Any]:
    """`use_backend` has named another back end than the arrays' own."""
    host_out = None if target is None else device.download(target)
    results = plan.execute(problem, [device.download(array) for array in inputs], host_out, order)
    made = [device.upload(result) for result in results]
    if target is not None:
        copy(device, made.pop(0), target)
    return made
