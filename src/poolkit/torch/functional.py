"""Stand-ins for the pooling and embedding functions of `torch.nn.functional`, with the same signatures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from poolkit.torch import _windows
from poolkit.torch._drop_in import drop_in
from poolkit.torch._embedding import embedding, embedding_bag
from poolkit.torch._windows import OutputSizes, Sizes

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "embedding",
    "embedding_bag",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
]


@drop_in
def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Maxima of windows over the last axis.

    >>> import torch
    >>> max_pool1d(torch.ones(3, 4), 2).shape
    torch.Size([3, 2])
    """
    return _windows.max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@drop_in
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Maxima of windows over the last two axes.

    >>> import torch
    >>> max_pool2d(torch.ones(3, 4, 4), 2).shape
    torch.Size([3, 2, 2])
    """
    return _windows.max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@drop_in
def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Maxima of windows over the last three axes.

    >>> import torch
    >>> max_pool3d(torch.ones(3, 4, 4, 4), 2).shape
    torch.Size([3, 2, 2, 2])
    """
    return _windows.max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@drop_in
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Means of windows over the last axis.

    >>> import torch
    >>> avg_pool1d(torch.ones(3, 4), 2).shape
    torch.Size([3, 2])
    """
    return _windows.avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


@drop_in
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Means of windows over the last two axes.

    >>> import torch
    >>> avg_pool2d(torch.ones(3, 4, 4), 2).shape
    torch.Size([3, 2, 2])
    """
    return _windows.avg_pool(
        2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@drop_in
def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Means of windows over the last three axes.

    >>> import torch
    >>> avg_pool3d(torch.ones(3, 4, 4, 4), 2).shape
    torch.Size([3, 2, 2, 2])
    """
    return _windows.avg_pool(
        3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@drop_in
def lp_pool1d(
    input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Any:
    """Power means of windows over the last axis, in PyTorch's sense: with no absolute value.

    >>> import torch
    >>> lp_pool1d(torch.ones(3, 4), 2.0, 2).shape
    torch.Size([3, 2])
    """
    return _windows.lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode)


@drop_in
def lp_pool2d(
    input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Any:
    """Power means of windows over the last two axes, in PyTorch's sense: with no absolute value.

    >>> import torch
    >>> lp_pool2d(torch.ones(3, 4, 4), 2.0, 2).shape
    torch.Size([3, 2, 2])
    """
    return _windows.lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode)


@drop_in
def lp_pool3d(
    input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Any:
    """Power means of windows over the last three axes, in PyTorch's sense: with no absolute value.

    >>> import torch
    >>> lp_pool3d(torch.ones(3, 4, 4, 4), 2.0, 2).shape
    torch.Size([3, 2, 2, 2])
    """
    return _windows.lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode)


@drop_in
def adaptive_max_pool1d(input: Tensor, output_size: OutputSizes, return_indices: bool = False) -> Any:
    """Maxima that shrink the last axis to `output_size`.

    >>> import torch
    >>> adaptive_max_pool1d(torch.ones(3, 5), 2).shape
    torch.Size([3, 2])
    """
    return _windows.adaptive_max_pool(1, input, output_size, return_indices)


@drop_in
def adaptive_max_pool2d(input: Tensor, output_size: OutputSizes, return_indices: bool = False) -> Any:
    """Maxima that shrink the last two axes to `output_size`.

    >>> import torch
    >>> adaptive_max_pool2d(torch.ones(3, 5, 5), 2).shape
    torch.Size([3, 2, 2])
    """
    return _windows.adaptive_max_pool(2, input, output_size, return_indices)


@drop_in
def adaptive_max_pool3d(input: Tensor, output_size: OutputSizes, return_indices: bool = False) -> Any:
    """Maxima that shrink the last three axes to `output_size`.

    >>> import torch
    >>> adaptive_max_pool3d(torch.ones(3, 5, 5, 5), 2).shape
    torch.Size([3, 2, 2, 2])
    """
    return _windows.adaptive_max_pool(3, input, output_size, return_indices)


@drop_in
def adaptive_avg_pool1d(input: Tensor, output_size: OutputSizes) -> Any:
    """Means that shrink the last axis to `output_size`.

    >>> import torch
    >>> adaptive_avg_pool1d(torch.ones(3, 5), 2).shape
    torch.Size([3, 2])
    """
    return _windows.adaptive_avg_pool(1, input, output_size)


@drop_in
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSizes) -> Any:
    """Means that shrink the last two axes to `output_size`.

    >>> import torch
    >>> adaptive_avg_pool2d(torch.ones(3, 5, 5), 2).shape
    torch.Size([3, 2, 2])
    """
    return _windows.adaptive_avg_pool(2, input, output_size)


@drop_in
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSizes) -> Any:
    """Means that shrink the last three axes to `output_size`.

    >>> import torch
    >>> adaptive_avg_pool3d(torch.ones(3, 5, 5, 5), 2).shape
    torch.Size([3, 2, 2, 2])
    """
    return _windows.adaptive_avg_pool(3, input, output_size)


@drop_in
def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put the maxima of `max_pool1d` back where they came from, among zeros.

    >>> import torch
    >>> max_unpool1d(*max_pool1d(torch.ones(3, 4), 2, return_indices=True), 2).shape
    torch.Size([3, 4])
    """
    return _windows.max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


@drop_in
def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put the maxima of `max_pool2d` back where they came from, among zeros.

    >>> import torch
    >>> max_unpool2d(*max_pool2d(torch.ones(3, 4, 4), 2, return_indices=True), 2).shape
    torch.Size([3, 4, 4])
    """
    return _windows.max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


@drop_in
def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put the maxima of `max_pool3d` back where they came from, among zeros.

    >>> import torch
    >>> max_unpool3d(*max_pool3d(torch.ones(3, 4, 4, 4), 2, return_indices=True), 2).shape
    torch.Size([3, 4, 4, 4])
    """
    return _windows.max_unpool(3, input, indices, kernel_size, stride, padding, output_size)
