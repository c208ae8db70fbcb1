"""What makes a function a stand-in for its namesake in `torch.nn.functional`: when it runs, and when not."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling

from poolkit.api.public import describe_call
from poolkit.arrays.device import device_of
from poolkit.dispatch.call import Call, dispatch
from poolkit.frameworks.torch.direct import ORDINARY, current_mode, has_own_memory
from poolkit.system.critical import critical_section

Function = TypeVar("Function", bound=Callable[..., Any])

_SETTINGS = frozenset({type(None), bool, int, float, str, tuple, list, torch.Size, np.int32, np.int64})
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_TYPES = frozenset({*_FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})


class RefusedError(ValueError):
    """Arguments that are left to PyTorch, whose exception or result is the one that callers expect."""


def drop_in(function: Function) -> Function:
    """Make a stand-in of `function`, which describes a call for `dispatch`. PyTorch gets what it refuses."""
    original, event = getattr(torch.nn.functional, function.__name__), f"poolkit::{function.__name__}"

    def describe(*args: Any, **kwargs: Any) -> Any:
        if is_watched() or not are_plain((*args, *kwargs.values())):
            raise RefusedError
        return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            try:
                if not profiler._is_profiler_enabled:
                    return dispatch(describe, args, kwargs)
                if not is_watched() and are_plain((*args, *kwargs.values())):
                    with torch._C._profiler._RecordFunctionFast(event):
                        return dispatch(describe, args, kwargs)
            except RefusedError:
                pass
        return original(*args, **kwargs)

    return cast(Function, call)


def trapping(call: Call) -> Call:
    """On a GPU a bad id then stops the device, as it does in PyTorch, so that the host need not wait."""
    if device_of(call.inputs[0]):
        call.problem = call.problem.checking("trap")
    return call


def never_waiting(op: Function) -> Function:
    """One of poolkit's table functions, `trapping`."""

    def describe(*args: Any, **kwargs: Any) -> Call:
        return trapping(describe_call(op, *args, **kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        return dispatch(describe, args, kwargs) if args[0].is_cuda else op(*args, **kwargs)

    return cast(Function, call)


def is_watched() -> bool:
    """Whether a compiler, tracer, mode or transform expects to see PyTorch's own functions.

    A compiler also fuses those with their neighbours, which it cannot do with poolkit's.
    """
    return is_dynamo_compiling() or current_mode() is None


def are_plain(arguments: Iterable[Any]) -> bool:
    """Whether all but the settings are ordinary dense tensors, on one device that poolkit has kernels for."""
    tensors = [each for each in arguments if type(each) not in _SETTINGS]
    return all(map(_is_plain, tensors)) and len(set(map(Tensor.get_device, tensors))) == 1


def _is_plain(x: Any) -> bool:
    is_dense = type(x) in ORDINARY and not x.is_nested and has_own_memory(x)
    return is_dense and x.dtype in _TYPES and has_kernels(x) and x.data_ptr() != 0  # null if it is empty


@functools.cache
@critical_section()
def _has_cuda_back_end() -> bool:
    """ROCm's tensors also call themselves CUDA tensors, and the back end's packages are an extra."""
    return torch.version.hip is None and all(map(importlib.util.find_spec, ("cuda", "cuda.bindings")))


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and _has_cuda_back_end())
