"""The sizes from which a converted layer is quicker on poolkit, measured on two x86 cores.

PyTorch's operators are entered from C++, and poolkit's from Python: a microsecond or two more for a call,
and 20 with its backward pass. Smaller calls cannot win that back, but for bags, which PyTorch is slow to
start. Each rule takes `forward`'s arguments.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# In elements read.
_POOL_WITH_GRADIENT = 1 << 14
_LOOKUP_WITH_DENSE_GRADIENT = 1 << 15
_LOOKUP = 1 << 21  # a copy of rows, which gains only where a new result would cost page faults


def pool_gains(layer: Any, input: Any, *_: Any, **__: Any) -> bool:
    """Also for bags, whose ids have no gradient."""
    if type(input) is Tensor and input.requires_grad and torch.is_grad_enabled():
        return input.numel() >= _POOL_WITH_GRADIENT
    return True


def lookup_gains(layer: Any, input: Any) -> bool:
    reads = input.numel() * layer.embedding_dim if type(input) is Tensor else 0
    if reads < _LOOKUP_WITH_DENSE_GRADIENT or layer.sparse or not torch.is_grad_enabled():
        return reads >= _LOOKUP
    weight = layer._parameters.get("weight")  # `layer.weight` would compute a parametrised one
    return reads >= _LOOKUP or type(weight) is not torch.nn.Parameter or weight.requires_grad


def graph_gains(layer: Any, *_: Any, **__: Any) -> bool:
    """Always: the other way is through Python too, so only a few hundred edges lose, and by little."""
    return True
