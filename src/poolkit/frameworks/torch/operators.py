"""The operators `poolkit::run` and `poolkit::update`: how tracers and tensor subclasses see a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from poolkit.dispatch.cache import cached
from poolkit.dispatch.call import Call, dispatch
from poolkit.dispatch.frameworks import Binding, solve_with
from poolkit.frameworks.torch import direct
from poolkit.frameworks.torch.autograd import differentiate, needs_derivative
from poolkit.frameworks.torch.schema import decode, encode
from poolkit.spec.problem import Order, Problem

# `torch.library.custom_op` would import the compiler, which takes seconds, and drops forward-mode tangents.
_library = torch.library.Library("poolkit", "DEF")  # type: ignore[no-untyped-call]
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define("run(str problem, SymInt[] sizes, int[] order, Tensor[] tensors) -> Tensor[]", tags=_TAGS)  # type: ignore[no-untyped-call]
_library.define("update(str problem, SymInt[] sizes, Tensor[] inputs, Tensor(a!) out) -> ()", tags=_TAGS)  # type: ignore[no-untyped-call]


def call(problem: Problem, order: Order | None, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`tensors` are the inputs, then any old contents, which are updated in a copy."""
    # The order is settled here, so that real and fake results agree whatever strides a compiler passes.
    if order is None and problem.updates:
        order = direct.order_of(tensors[-1])
    elif order is None and (first := direct.order_of(tensors[0])) is not None:
        order = problem.result_order(first)
    outputs: Sequence[Tensor] = torch.ops.poolkit.run.default(*encode(problem), order or (), list(tensors))
    return outputs


def update(problem: Problem, inputs: Sequence[Tensor], out: Tensor) -> None:
    """In place, so that the time of a compiled scatter follows its ids and not the table's size."""
    torch.ops.poolkit.update.default(*encode(problem), list(inputs), out)


def compute(problem: Problem, order: Order | None, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`call` for use below autograd, skipping the operator where nothing needs to see it."""
    if direct.can_run(tensors):
        return _solve(problem, order, tensors)
    with torch._C._AutoDispatchBelowAutograd():
        return call(problem, order, tensors)


def _solve(problem: Problem, order: Order | None, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not problem.updates:
        return solve_with(direct.bind, problem, tensors, None, order)
    *inputs, old = tensors
    return solve_with(direct.bind, problem, inputs, _copy(old, order))


def _copy(old: Tensor, order: Order | None) -> Tensor:
    if not order:
        return old.clone()
    return torch.empty_permuted(old.shape, order, dtype=old.dtype, device=old.device).copy_(old)


def _read(text: str, sizes: Sequence[int], tensors: Sequence[Tensor]) -> Problem:
    """The problem, checked against its tensors: a graph can be replayed on others than it was traced with."""
    problem = cached((decode, text, *sizes), lambda: decode(text, sizes))
    specs = [*problem.inputs.items(), *list(problem.outputs.items())[: problem.updates]]
    for (name, (shape, dtype)), tensor in zip(specs, tensors, strict=True):
        if tensor.dtype != direct.TORCH_TYPES[dtype] or tuple(tensor.shape) != shape:
            raise ValueError(
                f"{name} is {tensor.dtype} {tuple(tensor.shape)}, but this poolkit call was traced for "
                f"{dtype} {shape}. Trace it again, or with dynamic shapes."
            )
    return problem


def _allocated(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if any(tensor.numel() and not tensor.data_ptr() for tensor in tensors):
        raise ValueError("a tensor's storage has been freed, as sharded training does. Gather it first.")
    return tensors


def _run(text: str, sizes: Sequence[int], order: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
    return dispatch(_describe_run, (text, sizes, order, *_allocated(tensors)), {})  # type: ignore[no-any-return]


def _bind_as_traced(problem: Problem, inputs: Sequence[Any], out: Any, order: Order | None) -> Binding:
    """The text holds the lengths, so tensors of others must come back to `_read`."""
    return direct.bind(problem, inputs, out, order)._replace(fixed=frozenset(problem.arguments))


def _describe_run(text: str, sizes: Sequence[int], order: Sequence[int], *tensors: Tensor) -> Any:
    problem = _read(text, sizes, tensors)
    own_order = tuple(order or range(len(next(iter(problem.outputs.values())).shape)))
    if problem.updates:
        return list(_solve(problem, own_order, tensors))
    return Call(problem, tensors, present=list, order=own_order, bind=_bind_as_traced)


def _run_fake(
    text: str, sizes: Sequence[int], order: Sequence[int], tensors: Sequence[Tensor]
) -> list[Tensor]:
    return [
        torch.empty_permuted(
            shape,
            [*(order or range(len(shape)))],
            dtype=direct.TORCH_TYPES[dtype],
            device=tensors[0].device,
        )
        for shape, dtype in _read(text, sizes, tensors).outputs.values()
    ]


def _run_with_derivatives(
    text: str, sizes: Sequence[int], order: Sequence[int], tensors: Sequence[Tensor]
) -> list[Tensor]:
    if needs_derivative(tensors):
        return list(differentiate(_read(text, sizes, tensors), tuple(order) or None, tensors, compute))
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.poolkit.run.default(text, sizes, order, tensors)  # type: ignore[no-any-return]


def _update(text: str, sizes: Sequence[int], inputs: Sequence[Tensor], out: Tensor) -> None:
    dispatch(_describe_update, (text, sizes, *_allocated([*inputs, out])), {})


def _describe_update(text: str, sizes: Sequence[int], *tensors: Tensor) -> Call:
    return Call(_read(text, sizes, tensors), tensors[:-1], tensors[-1], bind=_bind_as_traced)


def _update_with_derivatives(text: str, sizes: Sequence[int], inputs: Sequence[Tensor], out: Tensor) -> None:
    tensors = [*inputs, out]
    if needs_derivative(tensors):
        out.copy_(differentiate(_read(text, sizes, tensors), None, tensors, compute)[0])
        return
    with torch._C._AutoDispatchBelowAutograd():
        torch.ops.poolkit.update.default(text, sizes, inputs, out)


for _name, _real, _fake, _with_derivatives in (
    ("run", _run, _run_fake, _run_with_derivatives),
    ("update", _update, lambda *arguments: None, _update_with_derivatives),
):
    _library.impl(_name, _real, "CPU")  # type: ignore[no-untyped-call]
    _library.impl(_name, _real, "CUDA")  # type: ignore[no-untyped-call]
    _library.impl(_name, _with_derivatives, "Autograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"poolkit::{_name}", _fake, lib=_library)
