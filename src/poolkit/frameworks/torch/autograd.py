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

from poolkit.dispatch.frameworks import Bind, Binding, bind_to
from poolkit.frameworks.derivatives import Derivatives, Mode
from poolkit.frameworks.torch.direct import TORCH_TYPES, order_of
from poolkit.frameworks.weighted_mean import Operations, is_weighted_mean, weighted_mean
from poolkit.spec.problem import SEED, Order, Problem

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
    bind_compute = functools.partial(
        bind_to, lambda problem, tensors, _, order: compute(problem, order, tensors)
    )
    return bind(problem, order, tensors, compute, bind_compute).run(*problem.arguments.values(), *tensors)


def is_plain(problem: Problem) -> bool:
    """Whether a gradient is all that is asked for, and one node gives it."""
    return not (is_transformed() or _is_forward_mode() or is_weighted_mean(problem))


def bind(
    problem: Problem, order: Order | None, tensors: Sequence[Tensor], compute: Compute, bind_forward: Bind
) -> Binding:
    """As one node of the graph."""
    try:
        recorded = problem.recording(())
    except TypeError:
        if _needs_gradient(tensors):
            raise
        recorded = problem  # this may be only vmap; a derivative, if one is taken, raises in its turn
    forward = bind_forward(recorded, tensors, None, order)
    node = _Node(Derivatives.of(recorded), forward.run, order, [*map(order_of, tensors)], compute)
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


class _Node:
    """All that the calls of one binding have in common."""

    def __init__(
        self,
        derivatives: Derivatives,
        forward: Callable[..., Sequence[Tensor]],
        order: Order | None,
        input_orders: Sequence[Order | None],
        compute: Compute,
    ) -> None:
        problem = derivatives.problem
        self.derivatives, self.forward, self.order, self.compute = derivatives, forward, order, compute
        self.inputs, self.input_orders = len(problem.inputs), input_orders
        self.names = derivatives.operands[: self.inputs + problem.updates]  # of the tensors that are passed
        self.result_order: Order | None = None
        self._saved: dict[tuple[bool, ...], dict[str, int]] = {}

    def saved(self, wanted: tuple[bool, ...]) -> dict[str, int]:
        """The operands that these gradients read, each with its place among the inputs and outputs."""
        if wanted not in self._saved:
            needed: set[str] = set()
            for name in itertools.compress(self.names, wanted):
                with contextlib.suppress(TypeError):  # left for `backward` to raise, if it ever runs
                    needed.update(self.derivatives.sources("gradient", name))
            self._saved[wanted] = {
                name: at for at, name in enumerate(self.derivatives.operands) if name in needed
            }
        return self._saved[wanted]


def _remember(
    ctx: Any, node: _Node, arguments: Any, tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    ctx.node, ctx.arguments = node, arguments
    node.result_order = node.result_order or order_of(outputs[0])
    ctx.set_materialize_grads(False)
    if len(outputs) > 1:
        ctx.mark_non_differentiable(*outputs[1:])
    operands = (*tensors[: node.inputs], *outputs)
    # Only what the wanted gradients read: max pooling keeps a byte an output, and lets go of its input.
    ctx.save_for_backward(*map(operands.__getitem__, node.saved(ctx.needs_input_grad[2:]).values()))
    if _is_forward_mode():
        ctx.save_for_forward(*operands)


def _take(ctx: Any, mode: Mode, name: str, operands: dict[str, Tensor], order: Order | None) -> Tensor:
    if _is_batched_gradient(operands[SEED]):
        # `is_grads_batched` predates torch.func, and its batches do not reach a Function's `vmap` rule.
        seeds = torch._remove_batch_dim(operands[SEED], _OUTERMOST, 1, 0)
        results = torch.vmap(lambda seed: _take(ctx, mode, name, operands | {SEED: seed}, order))(seeds)
        return torch._add_batch_dim(results, 0, _OUTERMOST)
    return ctx.node.derivatives.take(mode, name, ctx.arguments, operands, order)  # type: ignore[no-any-return]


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
        node, wanted = ctx.node, ctx.needs_input_grad[2:]
        gradients: list[Tensor | None] = [None] * len(wanted)
        if grad is not None:
            operands = dict(zip(node.saved(wanted), ctx.saved_tensors, strict=True))
            operands[SEED] = _in_order(grad, node.result_order)
            for number, name in enumerate(node.names):
                if wanted[number] and node.derivatives.sources("gradient", name):
                    gradients[number] = _take(ctx, "gradient", name, operands, node.input_orders[number])
        return None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        node = ctx.node
        operands = dict(zip(node.derivatives.operands, ctx.saved_tensors, strict=True))
        result, *others = ctx.saved_tensors[node.inputs :]
        if not result.is_floating_point():
            return (None,) * (1 + len(others))
        terms = [
            _take(ctx, "tangent", name, operands | {SEED: tangent}, node.result_order)
            for name, tangent in zip(node.names, tangents[2:], strict=True)
            if tangent is not None and node.derivatives.sources("tangent", name)
        ]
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
        problem = node.derivatives.problem.given(arguments).batched(info.batch_size)
        order = node.order and (0, *(axis + 1 for axis in node.order))
        return tuple(differentiate(problem, order, batched, node.compute)), 0
