"""Derivatives and batching for any problem, from the further problems that it declares."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from poolkit.frameworks.derivatives import derivative, per_problem, recording
from poolkit.frameworks.torch.direct import TORCH_TYPES, order_of
from poolkit.frameworks.weighted_mean import Operations, is_weighted_mean, weighted_mean
from poolkit.spec.problem import SEED, Order, Problem, Step

# Solves a problem with no thought of derivatives. The tensors are its inputs, then any old contents.
Compute = Callable[[Problem, Order | None, Sequence[Tensor]], Sequence[Tensor]]

is_transformed = torch._C._are_functorch_transforms_active
_is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
_OUTERMOST = 1  # the level at which `is_grads_batched` batches


def needs_derivative(tensors: Sequence[Tensor]) -> bool:
    if is_transformed() or _needs_gradient(tensors):
        return True
    return _is_forward_mode() and any(map(has_tangent, tensors))


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor, level=0).tangent is not None  # type: ignore[no-untyped-call]


def differentiate(
    problem: Problem, order: Order | None, tensors: Sequence[Tensor], compute: Compute
) -> Sequence[Tensor]:
    """`compute(problem, order, tensors)`, with derivatives."""
    if not needs_derivative(tensors):
        return compute(problem, order, tensors)
    if is_weighted_mean(problem) and needs_derivative(tensors[1:]):
        operations = Operations(
            solve=lambda part, inputs: differentiate(part, order, inputs, compute)[0],
            where=torch.where,
            cast=lambda tensor, dtype: tensor.to(TORCH_TYPES[dtype]),
            detach=Tensor.detach,
            trues=torch.ones((), dtype=torch.bool, device=tensors[0].device).expand,
        )
        return [weighted_mean(operations, problem, tensors)]
    try:
        recorded = recording(problem)
    except TypeError:
        if _needs_gradient(tensors):
            raise
        recorded = problem  # this may be only vmap; a derivative, if one is taken, raises in its turn
    function = PoolkitInTransform if is_transformed() else Poolkit
    outputs: Sequence[Tensor] = function.apply(recorded, order, compute, *tensors)  # type: ignore[no-untyped-call]
    return outputs[: _output_count(problem)]


def with_gradients(problem: Problem, compute: Compute) -> Callable[..., Any]:
    """`differentiate` as a shortcut, for tensors that ask for a gradient outside any transform."""
    if is_weighted_mean(problem):
        return lambda *tensors: differentiate(problem, None, tensors, compute)[0]
    apply, count = functools.partial(Poolkit.apply, recording(problem), None, compute), _output_count(problem)
    wanted = 0 if count == 1 else slice(count)
    return lambda *tensors: apply(*tensors)[wanted]


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def _is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@per_problem
def _output_count(problem: Problem) -> int:
    return len(problem.outputs)


@per_problem
def _names(problem: Problem, wanted: tuple[bool, ...]) -> tuple[list[str], list[str], list[int]]:
    """The names of the arguments; those of the inputs and outputs; and which of these `backward` reads."""
    arguments = [*problem.inputs, *list(problem.outputs)[: problem.updates]]
    needed: set[str] = set()
    for name in itertools.compress(arguments, wanted):
        with contextlib.suppress(TypeError):  # left for `backward` to raise, if it ever runs
            step = derivative(problem, "gradient", name, torch.float32)
            needed.update(step.sources if step else ())
    operands = [*problem.inputs, *problem.outputs]
    return arguments, operands, [place for place, name in enumerate(operands) if name in needed]


def _remember(ctx: Any, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    problem, _, ctx.compute, *tensors = arguments
    ctx.problem = problem
    ctx.arguments, ctx.operands, ctx.saved = _names(problem, ctx.needs_input_grad[3:])
    ctx.orders, ctx.result_order = [order_of(tensor) for tensor in tensors], order_of(outputs[0])
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*outputs[1:])
    operands = [*tensors[: len(ctx.operands) - len(outputs)], *outputs]
    # Only what the wanted gradients read: max pooling keeps a byte an output, and lets go of its input.
    ctx.save_for_backward(*[operands[place] for place in ctx.saved])
    if _is_forward_mode():
        ctx.save_for_forward(*operands)


def _take(ctx: Any, step: Step, operands: dict[str, Tensor], order: Order | None) -> Tensor:
    if _is_batched_gradient(operands[SEED]):
        # `is_grads_batched` predates torch.func, and its batches do not reach a Function's `vmap` rule.
        seeds = torch._remove_batch_dim(operands[SEED], _OUTERMOST, 1, 0)
        results = torch.vmap(lambda seed: _take(ctx, step, operands | {SEED: seed}, order))(seeds)
        return torch._add_batch_dim(results, 0, _OUTERMOST)
    return differentiate(step.problem, order, [operands[name] for name in step.sources], ctx.compute)[0]


def _in_order(tensor: Tensor, order: Order | None) -> Tensor:
    """Kernels are fastest when a gradient is laid out like the result, as `sum`'s broadcast one is not."""
    if order is None or (order_of(tensor) == order and 0 not in tensor.stride()):
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


class Poolkit(torch.autograd.Function):
    """The node that profiles and `grad_fn` show.

    A `forward` that takes `ctx` spares each call the binding of its signature, which torch.func needs.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        outputs = PoolkitInTransform.forward(*arguments)
        _remember(ctx, arguments, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.arguments)
        if grad is not None:
            operands = {
                ctx.operands[place]: each for place, each in zip(ctx.saved, ctx.saved_tensors, strict=True)
            }
            operands[SEED] = _in_order(grad, ctx.result_order)
            for number, name in enumerate(ctx.arguments):
                if ctx.needs_input_grad[3 + number] and (
                    step := derivative(ctx.problem, "gradient", name, grad.dtype)
                ):
                    gradients[number] = _take(ctx, step, operands, ctx.orders[number])
        return None, None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        operands = dict(zip(ctx.operands, ctx.saved_tensors, strict=True))
        result, *others = (operands[name] for name in ctx.problem.outputs)
        if not result.is_floating_point():
            return (None,) * (1 + len(others))
        terms = [
            _take(ctx, step, operands | {SEED: tangent}, ctx.result_order)
            for name, tangent in zip(ctx.arguments, tangents[3:], strict=True)
            if tangent is not None and (step := derivative(ctx.problem, "tangent", name, tangent.dtype))
        ]
        return sum(terms[1:], terms[0]) if terms else torch.zeros_like(result), *[None] * len(others)


class PoolkitInTransform(Poolkit):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        problem, order, compute, *tensors = arguments
        return tuple(compute(problem, order, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs, output)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        problem, order, compute, *tensors = arguments
        batched = [
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, in_dims[3:], strict=True)
        ]
        order = order and (0, *(axis + 1 for axis in order))
        return tuple(differentiate(problem.batched(info.batch_size), order, batched, compute)), 0
