"""PyTorch tensors. A call takes the cheapest of three routes that serves it.

direct.py     a kernel on the tensors' memory, when nothing is watching
autograd.py   one Function for every problem, under autograd and torch.func
operators.py  one custom operator for every problem, for tracers and for tensors without memory
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poolkit.dispatch.frameworks import Bind, Binding, bind_to
from poolkit.frameworks.elementwise import Elementwise
from poolkit.frameworks.torch import autograd, direct, operators
from poolkit.frameworks.torch.autograd import differentiate, needs_derivative
from poolkit.frameworks.torch.direct import current_mode, is_transformed, order_of
from poolkit.spec.problem import Order, Problem

__all__ = ["bind", "copy", "current_mode", "layout_reader", "order_of"]

elementwise = Elementwise(
    torch.exp, lambda tensor, dtype: tensor.to(direct.TORCH_TYPES[dtype]), Tensor.detach
)


def layout_reader(kind: type) -> Callable[[Tensor], tuple[Any, ...] | None] | None:
    return _layout if kind in direct.ORDINARY else None


def _layout(x: Tensor) -> tuple[Any, ...] | None:
    """With `current_mode`, this asks what `can_run` and `needs_derivative` do, in fewer steps."""
    try:
        if x.data_ptr() and not x.is_neg():
            return x.shape, x.stride(), x.dtype, x.is_cpu or x.device, x.requires_grad
    except RuntimeError:  # no storage, or no one shape
        pass
    return None


def bind(problem: Problem, inputs: Sequence[Any], out: Any, order: Order | None) -> Binding:
    tensors = [array for array in (*inputs, out) if array is not None and not isinstance(array, np.ndarray)]
    if direct.can_run(tensors):
        if not needs_derivative(tensors):
            return direct.bind(problem, inputs, out, order)
        if out is None and len(tensors) == len(inputs) and autograd.is_plain(problem):
            return autograd.bind(problem, order, tensors, operators.compute, direct.bind)
    return bind_to(_solve, problem, inputs, out, order)


def bind_unseen(tensors: Sequence[Tensor]) -> Bind:
    """For an optimiser's step, which autograd and modes have no part in."""
    _refuse_the_unsupported(tensors)
    if not all(map(direct.has_own_memory, tensors)):
        raise TypeError("an optimiser's step cannot be traced or transformed. Call it on ordinary tensors.")
    return direct.bind


def _solve(problem: Problem, inputs: Sequence[Any], out: Any, order: Order | None) -> Sequence[Any]:
    arrays = inputs if out is None else (*inputs, out)
    tensors = [array for array in arrays if not isinstance(array, np.ndarray)]
    has_memory, derivative = direct.can_run(tensors), needs_derivative(tensors)
    if not has_memory:
        _refuse_the_unsupported(tensors)
    if len(tensors) < len(arrays):
        if isinstance(out, np.ndarray):
            raise TypeError(
                "PyTorch cannot follow a write to a NumPy array. Pass a tensor, or detach the rest."
            )
        inputs = [_as_tensor(array, tensors[0].device) for array in inputs]
    old = [out] if problem.updates else []
    if has_memory or is_transformed():
        outputs = differentiate(problem, order, [*inputs, *old], operators.compute)
    elif old and not derivative and len(problem.outputs) == 1:
        operators.update(problem, inputs, out)
        return [out]
    else:
        outputs = operators.call(problem, order, [*inputs, *old])
    # PyTorch's own in-place copy knows what may be overwritten and how to rewrite its history.
    return outputs if out is None else [out.copy_(outputs[0]), *outputs[1:]]


def copy(array: Any) -> Any:
    return array.clone() if isinstance(array, torch.Tensor) else array.copy("K")


def _refuse_the_unsupported(tensors: Sequence[torch.Tensor]) -> None:
    if torch._C._is_tracing():
        raise RuntimeError("torch.jit.trace cannot record poolkit's functions. Use torch.export.")
    for tensor in tensors:
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"tensors are on {tensors[0].device} and {tensor.device}. Move them to one device."
            )
        if tensor.layout != torch.strided:
            raise TypeError(f"a tensor has the layout {tensor.layout}. Pass a dense one.")
        if tensor.device.type not in ("cpu", "cuda", "meta"):
            raise TypeError(f"a tensor is on {tensor.device}, which has no kernels. Move it to cpu or cuda.")


def _as_tensor(array: Any, device: torch.device) -> torch.Tensor:
    """Lists and numbers arrive as NumPy arrays, which may have strides that a tensor cannot."""
    if isinstance(array, torch.Tensor):
        return array
    once = array[tuple(slice(None) if step else slice(1) for step in array.strides) or ...]
    own = np.array(once, once.dtype.newbyteorder("="), order="C")
    return direct.tensor_of(own).to(device).expand(array.shape)
