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
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from poolkit.arrays import recycling
from poolkit.arrays.device import device_of
from poolkit.arrays.layout import memory_order
from poolkit.arrays.memory import Allocator, Memory, storages_are_apart
from poolkit.backends.choice import chosen_backend
from poolkit.dispatch.frameworks import Binding, bind_to, framework_named
from poolkit.dispatch.plan import plan_for
from poolkit.frameworks import host
from poolkit.spec.dtypes import DTYPES, DType, dtype_of
from poolkit.spec.problem import Order, Problem, Shape, Strides
from poolkit.system.critical import critical_section

TORCH_TYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, name) for name, dtype in DTYPES.items()}
# What Inductor allocates with. `torch.empty_strided` spends longer on its arguments than a tiny kernel runs.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
ORDINARY = (Tensor, torch.nn.Parameter)
_dispatch_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_function_modes, _has_storage = torch._C._len_torch_function_stack, torch._C._has_storage
is_transformed = torch._C._are_functorch_transforms_active
_WITHOUT, _WITH_GRADIENTS = (Tensor.is_neg,), (Tensor.is_neg, operator.attrgetter("requires_grad"))
_memory_order = functools.lru_cache(maxsize=4096)(memory_order)

# `Tensor.numpy` would forbid resizing the tensor's storage for good, which sharded training relies on. So a
# tensor is viewed at an offset into a buffer that spans the address space. NumPy wants a non-null start.
_START = 1
_MEMORY: Any = (ctypes.c_char * 2**62).from_address(_START)


def current_mode() -> tuple[Callable[[Tensor], bool], ...] | None:
    """What matters of a tensor beside its layout; None if a tracer, mode or transform must see the call."""
    if _dispatch_modes() or _is_tracing() or is_transformed() or forward_ad._current_level >= 0:
        return None
    if _function_modes() and not _only_sets_the_default_device():
        return None
    return _WITH_GRADIENTS if is_grad_enabled() else _WITHOUT


def _only_sets_the_default_device() -> bool:
    """`torch.set_default_device` is a mode too, but one that looks only at functions that make tensors."""
    return all(type(torch._C._get_function_stack_at(at)) is DeviceContext for at in range(_function_modes()))


def can_run(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors' values are what their memory holds, and no tracer expects to see the call."""
    return not (_dispatch_modes() or _is_tracing()) and all(map(has_own_memory, tensors))


def has_own_memory(tensor: Tensor) -> bool:
    return bool(
        type(tensor) in ORDINARY
        and (tensor.is_cpu or tensor.is_cuda)
        and _has_storage(tensor)  # sparse tensors have none, nor those inside a transform
        and not tensor.is_neg()
        and (tensor.data_ptr() or 0 in tensor.shape)  # a lazy zero, or freed
    )


class _TensorMemory(Memory):
    """That of CPU tensors, whose addresses a launch reads by itself."""

    def strides(self, array: Tensor) -> Strides:
        return _layout(array.dtype, array.stride())[1]

    def allocator(self, shape: Shape, strides: Strides, dtype: np.dtype[Any]) -> Allocator:
        # Making a tensor of a leased block takes about as long as writing a tenth of this much.
        if math.prod(shape) * dtype.itemsize >= 16 * recycling.RECYCLED_FROM:
            return lambda *layout: tensor_of(recycling.empty(*layout)), (dtype, memory_order(shape, strides))
        return _empty_strided, (tuple(step // dtype.itemsize for step in strides), _torch_type(dtype))

    can_write = staticmethod(storages_are_apart)

    def launcher(self, launch: Callable[..., int]) -> Callable[..., int]:
        return functools.partial(_on_pytorch_threads(), launch)

    def download(self, array: Tensor) -> NDArray[Any]:
        return _array_of(array)  # type: ignore[no-any-return]


_TENSORS = _TensorMemory()


def bind(problem: Problem, inputs: Sequence[Any], out: Any, order: Order | None) -> Binding:
    """With no thought of derivatives. `inputs` and `out` may hold NumPy arrays beside tensors."""
    arrays = inputs if out is None else (*inputs, out)
    if any(map(device_of, arrays)):
        binding = framework_named("device").bind(problem, inputs, out, order)
    elif all(isinstance(array, Tensor) for array in arrays) and chosen_backend.get() in (None, "cpu"):
        out_strides = None if out is None else _TENSORS.strides(out)
        plan = plan_for(problem, "cpu", _TENSORS, [*map(_TENSORS.strides, inputs)], out_strides, order)
        binding = plan.guarded(problem, inputs, out, _solve_on_views)
    else:
        binding = bind_to(_solve_on_views, problem, inputs, out, order)
    if not isinstance(out, Tensor):
        return binding

    def run(*operands: Any) -> Sequence[Any]:
        outputs = binding.run(*operands)
        torch.autograd.graph.increment_version(operands[-1])  # so that a backward pass that saved it notices
        return outputs

    return binding._replace(run=run)


def _solve_on_views(problem: Problem, inputs: Sequence[Any], out: Any, order: Order | None) -> list[Any]:
    # The views do not own their memory: `inputs` and `out` outlive them.
    outputs = _on_pytorch_threads()(host.solve, problem, [*map(_array_of, inputs)], _array_of(out), order)
    return [*map(tensor_of, outputs)] if out is None else [out, *map(tensor_of, outputs[1:])]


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
