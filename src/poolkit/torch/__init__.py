"""PyTorch's pooling and embedding layers, under their own names, on poolkit's kernels.

>>> import torch
>>> import poolkit.torch
>>> model = poolkit.torch.convert(torch.nn.Sequential(torch.nn.MaxPool1d(2)))
>>> model(torch.tensor([[1.0, 5.0, 2.0, 3.0]]))
tensor([[5., 3.]])
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("poolkit.torch needs PyTorch: pip install 'poolkit[torch]'") from error

from poolkit.frameworks.torch import operators as _operators  # noqa: F401  (exported programs name them)
from poolkit.torch import functional, nn, optim
from poolkit.torch._convert import convert, revert

__all__ = ["convert", "functional", "nn", "optim", "revert"]
