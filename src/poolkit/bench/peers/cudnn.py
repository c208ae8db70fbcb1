"""cuDNN's pooling, called in the library that PyTorch has loaded. PyTorch's own pooling does not use it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from poolkit.bench.peers import Options
from poolkit.bench.peers.cuda import DEVICE, Work, rotated
from poolkit.bench.peers.pytorch import as_2d, reader
from poolkit.bench.trial import Skipped, Trial
from poolkit.bench.workloads.base import Arrays
from poolkit.bench.workloads.window import Window

# From cudnn_ops.h and cudnn_graph.h.
_MODES = {"max": 0, "avg": 2}  # the average that excludes padding
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 9}
_PROPAGATE_NAN = 1
_NOT_SUPPORTED = range(3000, 4000)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcudnn.so.9")


def _call(name: str, *arguments: Any) -> None:
    status = getattr(_library(), f"cudnn{name}")(*arguments)
    if status:
        raise (Skipped if status in _NOT_SUPPORTED else RuntimeError)(f"cudnn{name} gave status {status}")


def _create(kind: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call(f"Create{kind}", ctypes.byref(handle))
    return handle


@functools.cache
def _context() -> ctypes.c_void_p:
    return _create("")


def _integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int * len(values))(*values)


def _address(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def trials(work: Work, arrays: Arrays, options: Options) -> Iterator[Trial]:
    if not isinstance(work, Window) or work.dtype not in _TYPES:
        raise Skipped("pools only floats, and only over windows")
    if not torch.backends.cudnn.is_available():  # type: ignore[no-untyped-call]
        raise Skipped("this build of PyTorch has no cuDNN")
    return rotated(functools.partial(_trials_on, work), work, arrays)


def _trials_on(work: Window, held: dict[str, Any]) -> Iterator[Trial]:
    data = {name: as_2d(tensor, work) for name, tensor in held.items()}
    x, unit = data["x"], max(0, 2 - work.rank)
    formats = (torch.channels_last, torch.channels_last_3d)
    layout = formats[work.rank == 3] if work.layout == "last" else torch.contiguous_format
    shape = (*work.shape[:2], *(1,) * unit, *work.result_shape[2:])

    def new_result() -> torch.Tensor:
        return torch.empty(shape, dtype=x.dtype, device=DEVICE, memory_format=layout)

    x_type, y_type, pooling = map(_create, ("TensorDescriptor", "TensorDescriptor", "PoolingDescriptor"))
    for kind, tensor in ((x_type, x), (y_type, new_result())):
        sizes, strides = _integers(tensor.shape), _integers(tensor.stride())
        _call("SetTensorNdDescriptor", kind, _TYPES[work.dtype], tensor.ndim, sizes, strides)
    geometry = (1,) * unit + work.window, (0,) * unit + work.padding, (1,) * unit + work.stride
    _call(
        "SetPoolingNdDescriptor",
        pooling,
        _MODES[work.op],
        _PROPAGATE_NAN,
        x.ndim - 2,
        *map(_integers, geometry),
    )
    one, zero = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))

    def step() -> Any:
        y = new_result()
        _call("PoolingForward", _context(), pooling, one, x_type, _address(x), zero, y_type, _address(y))
        if not work.train:
            return y
        gradient = torch.empty_like(x)
        sources = y_type, _address(y), y_type, _address(data["grad"]), x_type, _address(x)
        _call("PoolingBackward", _context(), pooling, one, *sources, zero, x_type, _address(gradient))
        return y, gradient

    yield Trial("cudnnPoolingForward", step, reader(work))
