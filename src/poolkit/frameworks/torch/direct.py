"""Running a problem on the memory of ordinary tensors."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from poolkit.arrays import recycling
from poolkit.arrays.device import device_of
from poolkit.arrays.layout import dense_strides, memory_order
from poolkit.backends.base import plan_cache, remember
from poolkit.dispatch import plan
from poolkit.spec.dtypes import DTYPES, DType, dtype_of
from poolkit.spec.problem import Order, Problem, Shape
from poolkit.system.critical import critical_section, import_module

Solver = Callable[[Sequence[Tensor]], list[Tensor]]

TORCH_TYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, name) for name, dtype in DTYPES.items()}
# What Inductor allocates with. `torch.empty_strided` spends longer on its arguments than a tiny kernel runs.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_ORDINARY = (Tensor, torch.nn.Parameter)
_dispatch_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_has_storage = torch._C._has_storage
_memory_order = functools.lru_cache(maxsize=4096)(memory_order)
_prepared: dict[tuple[Any, ...], tuple[Solver, Problem]] = plan_cache()

# `Tensor.numpy` would forbid resizing the tensor's storage for good, which sharded training relies on. So a
# tensor is viewed at an offset into a buffer that spans the address space. NumPy wants a non-null start.
_START = 1
_MEMORY: Any = (ctypes.c_char * 2**62).from_address(_START)


def can_run(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors' values are what their memory holds, and no tracer expects to see the call."""
    if _dispatch_modes() or _is_tracing():
        return False
    for tensor in tensors:
        if (
            type(tensor) not in _ORDINARY
            or not (tensor.is_cpu or tensor.is_cuda)
            or not _has_storage(tensor)  # sparse tensors, and those inside a transform
            or tensor.is_neg()
            or not (tensor.data_ptr() or 0 in tensor.shape)  # a lazy zero, or freed
        ):
            return False
    return True


def run(problem: Problem, inputs: Sequence[Any], out: Any = None, order: Order | None = None) -> list[Any]:
    """`inputs` and `out` may hold NumPy arrays beside tensors."""
    if out is None and plan.chosen_backend.get() is None:
        key: list[Any] = [id(problem), order]
        for tensor in inputs:
            if type(tensor) is np.ndarray:
                break
            key += tensor.stride(), tensor.get_device()
        else:
            if (prepared := _prepared.get(whole := tuple(key))) is None:
                # The entry holds the problem, so that no other can come to have its id.
                remember(_prepared, whole, prepared := (prepare(problem, inputs, order), problem))
            return prepared[0](inputs)
    outputs = _execute(problem, inputs, out, order)
    if isinstance(out, Tensor):
        torch.autograd.graph.increment_version(out)  # so that a backward pass that saved it notices
    return outputs


def _execute(problem: Problem, inputs: Sequence[Any], out: Any, order: Order | None) -> list[Any]:
    if any(getattr(array, "is_cuda", False) for array in (*inputs, out)):
        results: list[Any] = import_module("poolkit.dispatch.device_plan").execute(
            problem, inputs, out, order
        )
        return results
    # The views do not own their memory: `inputs` and `out` outlive them.
    arrays = [_array_of(array) for array in inputs]
    outputs = _on_pytorch_threads()(plan.execute, problem, arrays, _array_of(out), order)
    return [*map(tensor_of, outputs)] if out is None else [out, *map(tensor_of, outputs[1:])]


@critical_section()
def prepare(problem: Problem, inputs: Sequence[Tensor], order: Order | None) -> Solver:
    """All that can be settled once for tensors with these strides and devices."""
    if len({tensor.device for tensor in inputs}) > 1:
        return lambda tensors: _execute(problem, tensors, None, order)  # which words the refusal
    if device := device_of(inputs[0]):
        from poolkit.dispatch import device_plan

        on_device = device_plan.plan_for(problem, device, inputs, None, order)
        return lambda tensors: on_device(device, *tensors)
    from poolkit.backends.cpu.program import Program
    from poolkit.backends.cpu.runtime import job_address

    on_host = plan.plan_for(problem, [_array_of(tensor) for tensor in inputs], None, order)
    call, launch = _on_pytorch_threads(), on_host.launch
    if isinstance(launch, Program):
        launch = launch.attempt
    elif job_address(launch) is None:
        return lambda tensors: _execute(problem, tensors, None, order)
    makers = [_maker(*layout) for layout in on_host.new_outputs]

    def solve(tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = [*map(operator.call, makers)]
        if call(launch, *map(Tensor.data_ptr, (*tensors, *outputs))):
            return _execute(problem, tensors, None, order)  # again on arrays, from which the error is worded
        return outputs

    return solve


def _maker(shape: Shape, dtype: np.dtype[Any], order: Order) -> Callable[[], Tensor]:
    if math.prod(shape) * dtype.itemsize >= recycling.RECYCLED_FROM:
        return lambda: tensor_of(recycling.empty(shape, dtype, order))
    return functools.partial(_empty_strided, shape, dense_strides(shape, 1, order), _torch_type(dtype))


def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return TORCH_TYPES[dtype_of(dtype)]


def order_of(tensor: Any) -> Order | None:
    if not isinstance(tensor, Tensor):
        return memory_order(tensor.shape, tensor.strides)
    shape, strides = tensor.shape, tensor.stride()
    try:
        return _memory_order(shape, strides)
    except TypeError:  # symbolic sizes have no hash
        # An order is only a wish, so the example's sizes will do: comparing symbols would constrain them.
        sizes, steps = _examples(shape), _examples(strides)
        return None if None in sizes or None in steps else memory_order(sizes, steps)


def tensor_of(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(_torch_type(array.dtype))


def _array_of(tensor: Any) -> Any:
    """CUDA tensors stay as they are, since the device back end reads them directly."""
    if not (isinstance(tensor, Tensor) and tensor.is_cpu):
        return tensor
    dtype, strides = _layout(tensor.dtype, tensor.stride())
    view: NDArray[Any] = np.ndarray(tensor.shape, dtype, _MEMORY, (tensor.data_ptr() or 64) - _START, strides)
    return view


@functools.lru_cache(maxsize=4096)
def _layout(kind: torch.dtype, steps: tuple[int, ...]) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtype = dtype_of(kind).numpy
    return dtype, tuple(step * dtype.itemsize for step in steps)


def _examples(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(size if isinstance(size, int) else size.node.hint for size in sizes)


@functools.cache
@critical_section()
def _on_pytorch_threads() -> Callable[..., Any]:
    from poolkit.backends.cpu.runtime import openmp_caller

    return openmp_caller(torch._C.__file__, torch.get_num_threads)
