"""PyTorch's conventions for window pooling, in any number of dimensions, as calls to poolkit.

Each function describes a call for `dispatch`: it gives a `Call` where one is enough, and else the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.dispatch.call import dispatch
from poolkit.frameworks.torch.autograd import needs_derivative
from poolkit.torch._drop_in import RefusedError, trapping

Sizes: TypeAlias = int | Sequence[int]
OutputSizes: TypeAlias = int | Sequence[int | None] | None

_LAST_AXES = {1: (-1,), 2: (-2, -1), 3: (-3, -2, -1)}
_NARROW = (torch.bfloat16, torch.float16)


def max_pool(
    dims: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Maxima of windows over the last `dims` axes."""
    window, options = _geometry(dims, kernel_size, stride, padding, ceil_mode)
    options.update(dilation=_per_axis(dims, "dilation", dilation), return_indices=bool(return_indices))
    return _pool(pk.max_pool, dims, input, window, **options)


def avg_pool(
    dims: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Means of windows over the last `dims` axes."""
    window, options = _geometry(dims, kernel_size, stride, padding, ceil_mode)
    divisor = "padded" if count_include_pad else "valid"
    options["divisor"] = divisor if divisor_override is None else divisor_override
    if input.is_floating_point():
        return _pool(pk.avg_pool, dims, input, window, **options)
    return _pooled(pk.avg_pool, dims, input, window, **options).to(input.dtype)  # PyTorch truncates


def lp_pool(
    dims: int,
    input: Tensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Any:
    """Power means of windows over the last `dims` axes, in PyTorch's sense: with no absolute value."""
    if (p := norm_type) == 0:
        raise RefusedError("norm_type is 0, which makes no norm.")
    window, options = _geometry(dims, kernel_size, stride, 0, ceil_mode)
    if p in (math.inf, -math.inf):
        return _pooled(pk.max_pool if p > 0 else pk.min_pool, dims, input.abs(), window, **options)
    if p > 0 and p % 2 == 0 and not ceil_mode and input.is_floating_point() and not needs_derivative([input]):
        # With no sign to lose and no partial window, PyTorch's definition is the true norm: one fused pass.
        # That pass has no second derivative, which is why training goes the long way.
        return _pool(pk.lp_pool, dims, input, window, p=p, **options)
    mean = dispatch(avg_pool, (dims, input.pow(p), kernel_size, stride, 0, ceil_mode, True, None), {})
    total = mean * math.prod(window)
    # The root is infinitely steep at zero, where the gradient is defined to be zero.
    return torch.where(total == 0, total.detach(), total).pow(1 / p)


def adaptive_max_pool(
    dims: int, input: Tensor, output_size: OutputSizes, return_indices: bool = False
) -> Any:
    """Maxima that shrink the last `dims` axes to `output_size`."""
    return _adaptive(pk.adaptive_max_pool, dims, input, output_size, return_indices=bool(return_indices))


def adaptive_avg_pool(dims: int, input: Tensor, output_size: OutputSizes) -> Any:
    """Means that shrink the last `dims` axes to `output_size`."""
    return _adaptive(pk.adaptive_avg_pool, dims, input, output_size)


def _adaptive(
    pool: Callable[..., Any], dims: int, input: Tensor, output_size: OutputSizes, **options: Any
) -> Any:
    size = tuple(output_size) if isinstance(output_size, (tuple, list)) else (output_size,) * dims
    if len(size) != dims or 0 in size:
        raise RefusedError(f"output_size is {output_size}. Give one positive length, or {dims}.")
    if None in size:
        _check_input(dims, input)
        size = tuple(old if new is None else new for old, new in zip(input.shape[-dims:], size, strict=True))
    return _pool(pool, dims, input, size, **options)


def max_unpool(
    dims: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put the maxima over the last `dims` axes back where they came from, among zeros."""
    _check_input(dims, input)
    if indices.shape != input.shape or indices.dtype != torch.int64:
        raise RefusedError(f"indices must be int64, with the input's shape, {input.shape}.")
    window = _per_axis(dims, "kernel_size", kernel_size)
    steps = _per_axis(dims, "stride", stride) if stride else window
    pads = _per_axis(dims, "padding", padding)
    size = tuple(
        (length - 1) * step + taps - 2 * pad
        for length, step, taps, pad in zip(input.shape[-dims:], steps, window, pads, strict=True)
    )
    if output_size is not None:
        asked = tuple(output_size)[-dims:]
        if len(output_size) not in (dims, dims + 2) or any(
            abs(want - got) >= step for want, got, step in zip(asked, size, steps, strict=True)
        ):
            raise RefusedError(f"output_size is {output_size}. It must be within a stride of {size}.")
        size = asked
    return _in_pytorch_layout(dispatch(_describe_unpool, (dims, _autocast(input), indices, size), {}), dims)


def _describe_unpool(dims: int, input: Tensor, indices: Tensor, size: tuple[int, ...]) -> Any:
    return trapping(describe_call(pk.unpool, input, indices, size, axes=_LAST_AXES[dims]))


def _pool(pool: Callable[..., Any], dims: int, input: Tensor, size: tuple[Any, ...], **options: Any) -> Any:
    """One of poolkit's functions on the last `dims` axes, with PyTorch's autocast and layouts."""
    if dims == 3 and input.dtype in _NARROW:  # autocast is in no key, so it is asked at every call
        return _pooled(pool, dims, input, size, **options)
    return _describe(pool, dims, input, size, **options)


def _pooled(pool: Callable[..., Any], dims: int, input: Tensor, size: tuple[Any, ...], **options: Any) -> Any:
    return dispatch(_describe, (pool, dims, _autocast(input) if dims == 3 else input, size), options)


def _describe(pool: Callable[..., Any], dims: int, input: Tensor, size: Any, **options: Any) -> Any:
    _check_input(dims, input)
    try:
        call = describe_call(pool, input, size, **options)
    except (TypeError, ValueError) as error:
        raise RefusedError(str(error)) from None
    if options.get("return_indices"):
        call.present = lambda outputs: tuple(_in_pytorch_layout(output, dims) for output in outputs[:2])
    elif input.is_contiguous() and 1 not in input.shape[1:]:  # no other order has such strides
        call.order = tuple(range(input.dim()))
    else:
        call.present = lambda outputs: _in_pytorch_layout(outputs[0], dims)
    return call


def _check_input(dims: int, input: Tensor) -> None:
    if not dims < input.dim() <= dims + 2:
        raise RefusedError(f"input has {input.dim()} axes. Give an optional batch, channels and {dims} more.")


def _autocast(input: Tensor) -> Tensor:
    """PyTorch's CPU autocast runs 3-D pooling and all unpooling in float32; later layers see that type."""
    if input.dtype in _NARROW and input.is_cpu and torch.is_autocast_enabled("cpu"):
        return input.float()
    return input


def _in_pytorch_layout(result: Tensor, dims: int) -> Tensor:
    """poolkit keeps any memory order, but a model's `view` calls count on one of PyTorch's two."""
    if result.is_contiguous():
        return result
    if dims > 1 and result.dim() == dims + 2:
        layout = torch.channels_last if dims == 2 else torch.channels_last_3d
        if result.is_contiguous(memory_format=layout):
            return result
    return result.contiguous()


def _geometry(
    dims: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The window, and the options that place it."""
    window = _per_axis(dims, "kernel_size", kernel_size)
    is_default = stride is None or stride is kernel_size or (isinstance(stride, (tuple, list)) and not stride)
    steps = window if is_default else _per_axis(dims, "stride", stride)
    options = {"stride": steps, "ceil_mode": bool(ceil_mode)}
    if isinstance(padding, int) and padding == 0:
        return window, options
    pads = _per_axis(dims, "padding", padding)
    for pad, taps in zip(pads, window, strict=True):
        if not 0 <= 2 * pad <= taps:
            raise RefusedError(f"padding is {padding}. It must lie between 0 and half the window, {window}.")
    return window, options | {"padding": pads}


def _per_axis(dims: int, name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return (value,) * dims
    if len(value) not in (1, dims):
        raise RefusedError(f"{name} is {value}. Give one integer, or {dims}.")
    return tuple(value) * (dims // len(value))
