"""Arrays on a CUDA or OpenCL device: CuPy's, PyOpenCL's, PyTorch's, and any with a CUDA exchange protocol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolkit.arrays.device import Device, device_of
from poolkit.arrays.layout import memory_order
from poolkit.arrays.memory import READ_ONLY
from poolkit.backends.choice import chosen_backend
from poolkit.dispatch.frameworks import Binding, bind_to
from poolkit.dispatch.plan import Plan, plan_for
from poolkit.frameworks import host
from poolkit.frameworks.staging import stages_result
from poolkit.spec.dtypes import dtype_of
from poolkit.spec.index_map import Identity, IndexMap
from poolkit.spec.problem import Order, Problem
from poolkit.spec.table import GatherScatter


def bind(problem: Problem, inputs: Sequence[Any], out: Any, order: Order | None) -> Binding:
    arrays = inputs if out is None else (*inputs, out)
    device = device_of(arrays[0])
    if device and not device.wraps_arrays and all(map(device.owns, arrays)) and _is_chosen(device):
        return _plan(problem, device, inputs, out, order).guarded(problem, inputs, out, solve)
    return bind_to(solve, problem, inputs, out, order)


def solve(problem: Problem, inputs: Sequence[Any], out: Any = None, order: Order | None = None) -> list[Any]:
    """On the device of the first device array, in any overlap. NumPy inputs are copied there."""
    model, device = next((array, device) for array in (*inputs, out) if (device := device_of(array)))
    inputs = [array if device.owns(array) else _brought(device, array) for array in inputs]
    target = None if out is None else _target(device, out)
    solve_there = _solve_in_place if _is_chosen(device) else _solve_on_host
    outputs = solve_there(problem, device, inputs, target, order)
    return [device.release(array, model) for array in (outputs if out is None else [out, *outputs[1:]])]


def layout_reader(kind: type) -> Callable[[Any], tuple[Any, ...]] | None:
    if not hasattr(kind, "__len__") or kind.__module__.startswith("poolkit."):
        return None
    return lambda array: (array.shape, array.strides, array.dtype, device_of(array))


def order_of(array: Any) -> Order:
    device = device_of(array)
    return host.order_of(array) if device is None else memory_order(tuple(array.shape), device.strides(array))


def copy(array: Any) -> Any:
    device = device_of(array)
    return host.copy(array) if device is None else _copy(device, array)


def _is_chosen(device: Device) -> bool:
    return chosen_backend.get() in (None, device.backend)


def _plan(problem: Problem, device: Device, inputs: Sequence[Any], out: Any, order: Order | None) -> Plan:
    out_strides = None if out is None else device.strides(out)
    return plan_for(problem, device.backend, device, [*map(device.strides, inputs)], out_strides, order)


def _run(
    problem: Problem, device: Device, inputs: Sequence[Any], out: Any, order: Order | None
) -> Sequence[Any]:
    run = _plan(problem, device, inputs, out, order).binding.run
    return run(*problem.arguments.values(), *inputs, *[out] * (out is not None))


def _solve_in_place(
    problem: Problem, device: Device, inputs: Sequence[Any], out: Any, order: Order | None
) -> Sequence[Any]:
    shared = [n for n, array in enumerate(inputs) if out is not None and not device.can_write(out, [array])]
    if stages_result(problem, shared):
        staged, *others = _solve_in_place(problem, device, inputs, _copy(device, out), None)
        return [_copy(device, staged, out), *others]
    inputs = [_copy(device, array) if number in shared else array for number, array in enumerate(inputs)]
    return _run(problem, device, inputs, out, order)


def _solve_on_host(
    problem: Problem, device: Device, inputs: Sequence[Any], out: Any, order: Order | None
) -> Sequence[Any]:
    """`use_backend` has named another back end than the arrays' own."""
    host_out = None if out is None else device.download(out)
    copies = [*map(device.download, inputs)]
    outputs = host.solve(problem, copies, host_out, order)
    for name, array, changed in zip(problem.inputs, inputs, copies, strict=True):
        if name in problem.mutated:
            _copy(device, device.upload(changed), array)
    result, *others = map(device.upload, outputs)
    return [result if out is None else _copy(device, result, out), *others]


def _copy(device: Device, array: Any, out: Any = None) -> Any:
    dtype = dtype_of(array.dtype)
    whole = IndexMap((), Identity(), Identity(), inner=tuple(array.shape))
    return _run(GatherScatter(whole, "set", dtype, dtype), device, [array], out, None)[0]


def _brought(device: Device, array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return device.upload(array)
    raise ValueError(
        f"one call cannot mix a {type(array).__module__}.{type(array).__name__} on "
        f"{device_of(array) or 'the host'} with another kind of array or device ({device}). "
        "Move them to one device and framework first."
    )


def _target(device: Device, out: Any) -> Any:
    if isinstance(out, np.ndarray):
        raise ValueError(
            f"the array to write is in host memory, but an input is on {device}. Move one of them."
        )
    target = out if device.owns(out) else _brought(device, out)
    if not device.writable(target):
        raise ValueError(READ_ONLY)
    return target
