"""Stand-ins for the pooling and embedding functions of `torch.nn.functional`, with the same signatures.

>>> import torch
>>> maxima, indices = max_pool1d(torch.tensor([[1.0, 5.0, 2.0, 3.0]]), 2, return_indices=True)
>>> max_unpool1d(maxima, indices, 2)
tensor([[0., 5., 0., 3.]])
>>> adaptive_avg_pool2d(torch.ones(3, 5, 5), 2).shape
torch.Size([3, 2, 2])
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from poolkit.torch import _windows
from poolkit.torch._drop_in import drop_in
from poolkit.torch._embedding import embedding, embedding_bag
from poolkit.torch._windows import Sizes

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

P = ParamSpec("P")
R = TypeVar("R")
_AXES = {1: "the last axis", 2: "the last two axes", 3: "the last three axes"}


def _over(dims: int, function: Callable[Concatenate[int, P], R]) -> Callable[P, R]:
    """The stand-in for so many axes, with its name and its docstring."""
    bound, name = functools.partial(function, dims), f"{function.__name__}{dims}d"
    summary = (function.__doc__ or "").replace("the last `dims` axes", _AXES[dims])
    vars(bound).update(__name__=name, __qualname__=name, __module__=__name__, __doc__=summary)
    return drop_in(bound)


@drop_in
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Means of windows over the last axis."""
    return _windows.avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


max_pool1d = _over(1, _windows.max_pool)
max_pool2d = _over(2, _windows.max_pool)
max_pool3d = _over(3, _windows.max_pool)
avg_pool2d = _over(2, _windows.avg_pool)
avg_pool3d = _over(3, _windows.avg_pool)
lp_pool1d = _over(1, _windows.lp_pool)
lp_pool2d = _over(2, _windows.lp_pool)
lp_pool3d = _over(3, _windows.lp_pool)
adaptive_max_pool1d = _over(1, _windows.adaptive_max_pool)
adaptive_max_pool2d = _over(2, _windows.adaptive_max_pool)
adaptive_max_pool3d = _over(3, _windows.adaptive_max_pool)
adaptive_avg_pool1d = _over(1, _windows.adaptive_avg_pool)
adaptive_avg_pool2d = _over(2, _windows.adaptive_avg_pool)
adaptive_avg_pool3d = _over(3, _windows.adaptive_avg_pool)
max_unpool1d = _over(1, _windows.max_unpool)
max_unpool2d = _over(2, _windows.max_unpool)
max_unpool3d = _over(3, _windows.max_unpool)
