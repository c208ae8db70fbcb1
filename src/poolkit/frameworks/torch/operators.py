"""The operators `poolkit::run` and `poolkit::update`: how tracers and tensor subclasses see a call."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from poolkit.frameworks.torch import direct
from poolkit.frameworks.torch.autograd import differentiate, needs_derivative
from poolkit.frameworks.torch.schema import decode, encode
from poolkit.spec.problem import Order, Problem

# `torch.library.custom_op` would import the compiler, which takes seconds, and drops forward-mode tangents.
_library = torch.library.Library("poolkit", "DEF")  # type: ignore[no-untyped-call]
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define("run(str problem, SymInt[] sizes, int[] order, Tensor[] tensors) -> Tensor[]", tags=_TAGS)  # type: ignore[no-untyped-call]
_library.define("update(str problem, SymInt[] sizes, Tensor[] inputs, Tensor(a!) out) -> ()", tags=_TAGS)  # type: ignore[no-untyped-call]

_decode_numbers = functools.lru_cache(maxsize=1024)(decode)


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
        return direct.run(problem, tensors, None, order)
    *inputs, old = tensors
    new = (
        torch.empty_permuted(old.shape, order, dtype=old.dtype, device=old.device).copy_(old)
        if order
        else old.clone()
    )
    return direct.run(problem, inputs, new)


def _read(text: str, sizes: Sequence[int], tensors: Sequence[Tensor]) -> Problem:
    """The problem, checked against its tensors: a graph can be replayed on others than it was traced with."""
    symbolic = not all(isinstance(size, int) for size in sizes)
    problem = decode(text, sizes) if symbolic else _decode_numbers(text, tuple(sizes))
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
    problem = _read(text, sizes, _allocated(tensors))
    rank = len(next(iter(problem.outputs.values())).shape)
    return list(_solve(problem, tuple(order or range(rank)), tensors))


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
    direct.run(_read(text, sizes, _allocated([*inputs, out])), inputs, out)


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
