"""The sizes from which a converted layer is quicker on poolkit, measured on two x86 cores.

PyTorch's operators are entered from C++, and poolkit's from Python: some 10 microseconds more for a call, and
60 more with its backward pass. Smaller calls cannot win that back. Each rule takes `forward`'s arguments.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# In elements read.
_POOL_WITH_GRADIENT = 1 << 14
_LOOKUP_WITH_DENSE_GRADIENT = 1 << 17
_LOOKUP = 1 << 21  # a copy of rows, which gains only where a new result would cost page faults
_BAGS_WITH_SPARSE_GRADIENT = 1 << 20


def pool_gains(layer: Any, input: Any, *_: Any, **__: Any) -> bool:
    if type(input) is Tensor and input.requires_grad and torch.is_grad_enabled():
        return input.numel() >= _POOL_WITH_GRADIENT
    return True


def lookup_gains(layer: Any, input: Any) -> bool:
    least = _LOOKUP_WITH_DENSE_GRADIENT if not layer.sparse and _is_learning(layer) else _LOOKUP
    return _reads(layer, input) >= least


def bags_gain(layer: Any, input: Any, *_: Any, **__: Any) -> bool:
    return not (layer.sparse and _is_learning(layer)) or _reads(layer, input) >= _BAGS_WITH_SPARSE_GRADIENT


def _reads(layer: Any, ids: Any) -> int:
    return ids.numel() * layer.embedding_dim if type(ids) is Tensor else 0


def _is_learning(layer: Any) -> bool:
    weight = layer._parameters.get("weight")  # `layer.weight` would compute a parametrised one
    return torch.is_grad_enabled() and (type(weight) is not torch.nn.Parameter or weight.requires_grad)
