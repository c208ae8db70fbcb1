"""PyTorch tensors. A call takes the cheapest of three routes that serves it.

direct.py     a kernel on the tensors' memory, when nothing is watching
autograd.py   one Function for every problem, under autograd and torch.func
operators.py  one custom operator for every problem, for tracers and for tensors without memory
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from poolkit.dispatch.plan import chosen_backend
from poolkit.frameworks import LAYOUT_KEYS
from poolkit.frameworks.host import through
from poolkit.frameworks.torch import direct, operators
from poolkit.frameworks.torch.autograd import differentiate, is_transformed, needs_derivative, with_gradients
from poolkit.frameworks.torch.direct import order_of
from poolkit.spec.problem import Order, Problem

__all__ = ["copy", "order_of", "run", "shortcut"]


def run(
    problem: Problem, inputs: Sequence[Any], out: Any = None, order: Order | None = None
) -> Sequence[Any]:
    arrays = inputs if out is None else (*inputs, out)
    tensors = [array for array in arrays if not isinstance(array, np.ndarray)]
    has_memory, derivative = direct.can_run(tensors), needs_derivative(tensors)
    if has_memory and not derivative:
        return direct.run(problem, inputs, out, order)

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


def shortcut(problem: Problem, inputs: Sequence[torch.Tensor], out: Any) -> Callable[..., Any]:
    if out is not None or chosen_backend.get():
        return through(run, problem)
    if needs_derivative(inputs):
        return with_gradients(problem, operators.compute)
    solve = direct.prepare(problem, inputs, None)
    if len(problem.outputs) > 1:
        return lambda *tensors: tuple(solve(tensors))
    return lambda *tensors: solve(tensors)[0]


def _layout_key(x: torch.Tensor) -> Hashable:
    """This asks what `can_run` and `needs_derivative` do, in fewer steps."""
    if _dispatch_modes() or _is_tracing() or is_transformed() or forward_ad._current_level >= 0:
        return None
    try:
        if x.data_ptr() and not x.is_neg():
            return x.shape, x.stride(), x.dtype, x.device, x.requires_grad and torch.is_grad_enabled()
    except RuntimeError:  # no storage, or no one shape
        pass
    return None


_dispatch_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
LAYOUT_KEYS[torch.Tensor] = LAYOUT_KEYS[torch.nn.Parameter] = _layout_key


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
