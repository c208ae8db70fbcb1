"""Derivatives and batching for any problem, from the further problems that it declares."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from poolkit.dispatch.frameworks import Bind, Binding, bind_to
from poolkit.frameworks.derivatives import Derivative
from poolkit.frameworks.torch.direct import TORCH_TYPES, is_transformed, order_of
from poolkit.frameworks.weighted_mean import Operations, is_weighted_mean, weighted_mean
from poolkit.spec.problem import SEED, Order, Problem

# Solves a problem with no thought of derivatives. The tensors are its inputs, then any old contents.
Compute = Callable[[Problem, Order | None, Sequence[Tensor]], Sequence[Tensor]]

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
    bind_compute = functools.partial(
        bind_to, lambda problem, tensors, _, order: compute(problem, order, tensors)
    )
    return bind(problem, order, tensors, compute, bind_compute).run(*problem.arguments.values(), *tensors)


def is_plain(problem: Problem) -> bool:
    """Whether a gradient is all that is asked for, and one node gives it."""
    return not (is_transformed() or _is_forward_mode() or is_weighted_mean(problem))


def bind(
    problem: Problem,
    order: Order | None,
    tensors: Sequence[Tensor],
    compute: Compute,
    bind_forward: Bind,
    derive: Callable[..., Derivative] = Derivative.of,
) -> Binding:
    """As one node of the graph."""
    try:
        recorded = problem.recording(())
    except TypeError:
        if _needs_gradient(tensors):
            raise
        recorded = problem  # this may be only vmap; a derivative, if one is taken, raises in its turn
    forward = bind_forward(recorded, tensors, None, order)
    node = _Node(recorded, forward.run, order, [*map(order_of, tensors)], compute, derive)
    # `Function.apply` itself only looks for transforms, which takes as long as a small kernel.
    apply: Any = (
        PoolkitInTransform.apply if is_transformed() else super(torch.autograd.Function, Poolkit).apply
    )
    first, count = len(problem.arguments), len(problem.outputs)
    return Binding(lambda *operands: apply(node, operands[:first], *operands[first:])[:count], forward.fixed)


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def _is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@dataclass(eq=False)
class _Node:
    """All that the calls of one binding have in common."""

    problem: Problem
    forward: Callable[..., Sequence[Tensor]]
    order: Order | None
    input_orders: Sequence[Order | None]  # of the tensors that are passed
    compute: Compute
    derive: Callable[..., Derivative]
    result_order: Order | None = None
    backwards: dict[tuple[bool, ...], _Backward] = field(default_factory=dict)  # by `needs_input_grad`

    def __post_init__(self) -> None:
        self.inputs, self.names = len(self.problem.inputs), [*self.problem.inputs, *self.problem.outputs]


class _Backward:
    """The wanted gradients and what they read: max pooling keeps a byte an output, and not its input."""

    def __init__(self, node: _Node, wanted: Sequence[bool]) -> None:
        self.count, self.refusal = len(wanted), ""
        try:
            derivatives = {
                at: node.derive(node.problem, "gradient", name, order)
                for at, (name, order) in enumerate(zip(node.names, node.input_orders, strict=False), 2)
                if wanted[at]
            }
        except TypeError as error:  # left for `backward` to raise, if it ever runs
            derivatives, self.refusal = {}, str(error)
        read = [SEED, *(n for n in node.names if any(n in each.sources for each in derivatives.values()))]
        self.saved = [node.names.index(name) for name in read[1:]]  # among the inputs and outputs
        self.steps = [
            (at, each, [*map(read.index, each.sources)]) for at, each in derivatives.items() if each.sources
        ]
        self.is_row_major = node.result_order == tuple(sorted(node.result_order or ()))


def _remember(
    ctx: Any, node: _Node, arguments: Any, tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    if not (backward := node.backwards.get(wanted := ctx.needs_input_grad)):
        node.result_order = order_of(outputs[0])
        backward = node.backwards[wanted] = _Backward(node, wanted)
    ctx.call = node, backward, arguments
    ctx.set_materialize_grads(False)
    if len(outputs) > 1:
        ctx.mark_non_differentiable(*outputs[1:])
    operands = (*tensors[: node.inputs], *outputs)
    ctx.save_for_backward(*map(operands.__getitem__, backward.saved))
    if _is_forward_mode():
        ctx.save_for_forward(*operands)


def _take(derivative: Derivative, arguments: Any, places: Sequence[int], seed: Tensor, *saved: Tensor) -> Any:
    """`places` says where each of the derivative's sources is among the seed and the saved tensors."""
    if _is_batched_gradient(seed):
        # `is_grads_batched` predates torch.func, and its batches do not reach a Function's `vmap` rule.
        take = torch.vmap(functools.partial(_take, derivative, arguments, places), (0, *[None] * len(saved)))
        return torch._add_batch_dim(
            take(torch._remove_batch_dim(seed, _OUTERMOST, 1, 0), *saved), 0, _OUTERMOST
        )
    return derivative.take(arguments, [*map((seed, *saved).__getitem__, places)])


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
    def forward(ctx: Any, node: _Node, arguments: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(node.forward(*arguments, *tensors))
        _remember(ctx, node, arguments, tensors, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        node, backward, arguments = ctx.call
        gradients: list[Tensor | None] = [None] * backward.count
        if grad is not None:
            if backward.refusal:
                raise TypeError(backward.refusal)
            seed = grad.contiguous() if backward.is_row_major else _in_order(grad, node.result_order)
            saved = ctx.saved_tensors
            for at, derivative, places in backward.steps:
                gradients[at] = _take(derivative, arguments, places, seed, *saved)
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (node, _, arguments), saved = ctx.call, ctx.saved_tensors
        result, *others = saved[node.inputs :]
        if not result.is_floating_point():
            return (None,) * (1 + len(others))
        terms = []
        for name, tangent in zip(node.names, tangents[2:], strict=False):
            if tangent is not None:
                derivative = Derivative.of(node.problem, "tangent", name, node.result_order)
                if places := [*map([SEED, *node.names].index, derivative.sources)]:
                    terms.append(_take(derivative, arguments, places, tangent, *saved))
        return sum(terms[1:], terms[0]) if terms else torch.zeros_like(result), *[None] * len(others)


class PoolkitInTransform(Poolkit):
    @staticmethod
    def forward(node: _Node, arguments: Any, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(node.forward(*arguments, *tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1], inputs[2:], output)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], node: _Node, arguments: Any, *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        batched = [
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, in_dims[2:], strict=True)
        ]
        problem = node.problem.given(arguments).batched(info.batch_size)
        order = node.order and (0, *(axis + 1 for axis in node.order))
        return tuple(differentiate(problem, order, batched, node.compute)), 0
