"""Derivatives and batching for any problem, from the further problems that it declares."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from poolkit.dispatch.call import dispatch
from poolkit.dispatch.frameworks import Bind, Binding, bind_to
from poolkit.frameworks.derivatives import Derivative, Mode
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
    derive: Callable[..., Derivative] | None = None,
) -> Binding:
    """As one node of the graph."""
    try:
        recorded = problem.recording(())
    except TypeError:
        if _needs_gradient(tensors):
            raise
        recorded = problem  # this may be only vmap; a derivative, if one is taken, raises in its turn
    forward = bind_forward(recorded, tensors, None, order)
    derive, first, count = derive or TensorDerivative.of, len(problem.arguments), len(problem.outputs)
    # Autograd spends a microsecond on each input and output, but a transform must see them all.
    sees_all = is_transformed() or _is_forward_mode()
    passed = {at: order_of(each) for at, each in enumerate(tensors) if sees_all or each.requires_grad}
    returned = len(recorded.outputs) if sees_all else count
    node = _Node(recorded, forward.run, passed, returned, order, compute, derive)
    if sees_all:
        apply: Any = PoolkitInTransform.apply
        return Binding(lambda *given: apply((node, given[:first]), *given[first:])[:count], forward.fixed)
    # `Function.apply` itself only looks for transforms, which takes as long as a small kernel.
    apply, pick = super(torch.autograd.Function, Poolkit).apply, _picker([first + at for at in passed])
    return Binding(lambda *operands: apply((node, operands), *pick(operands)), forward.fixed)


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@dataclass(eq=False)
class _Node:
    """All that the calls of one binding have in common, which includes the tensors that need gradients."""

    problem: Problem
    forward: Callable[..., Sequence[Tensor]]
    passed: dict[int, Order | None]  # which of the tensors are the node's inputs, and their orders
    returned: int  # how many of the outputs; the rest are only saved
    order: Order | None
    compute: Compute
    derive: Callable[..., Derivative]
    backward: _Backward | None = None

    def __post_init__(self) -> None:
        self.first = len(self.problem.arguments)  # of the tensors, among the operands
        self.names = [*self.problem.inputs, *self.problem.outputs]


class _Backward:
    """The wanted gradients and what they read: max pooling keeps a byte an output, and not its input."""

    def __init__(self, node: _Node, wanted: Sequence[bool], result_order: Order | None) -> None:
        problem, self.result_order, self.refusal = node.problem, result_order, ""
        try:
            derivatives = [
                node.derive(problem, "gradient", node.names[at], order, result_order) if is_wanted else None
                for (at, order), is_wanted in zip(node.passed.items(), wanted[1:], strict=True)
            ]
        except TypeError as error:  # left for `backward` to raise, if it ever runs
            derivatives, self.refusal = [None] * len(node.passed), str(error)
        sources = [each.sources if each else () for each in derivatives]
        read = [SEED, *(name for name in node.names if any(name in each for each in sources))]
        operands = [*[""] * node.first, *problem.inputs, *[""] * problem.updates, *problem.outputs]
        self.pick_saved = _picker([*map(operands.index, read[1:])])
        self.steps = [
            (each.take if each and names else None, _picker([*map(read.index, names)]))
            for each, names in zip(derivatives, sources, strict=True)
        ]


def _picker(places: Sequence[int]) -> Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]]:
    """`itemgetter`, but it gives a tuple for any number of places."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class TensorDerivative(Derivative):
    """An unusual seed gets no route, so that a usual one needs no test."""

    def __init__(
        self, problem: Problem, mode: Mode, name: str, order: Order | None, seed_order: Order | None = None
    ) -> None:
        super().__init__(problem, mode, name, order)
        self._seed_order = seed_order

    def describe(self, *arrays: Tensor, **arguments: Any) -> Any:
        at, plain = self.sources.index(SEED), super().describe

        def take(seed: Tensor) -> Any:
            return dispatch(plain, (*arrays[:at], seed, *arrays[at + 1 :]), arguments)

        if _is_batched_gradient(seed := arrays[at]):
            # `is_grads_batched` predates torch.func, and its batches do not reach a Function's `vmap` rule.
            results = torch.vmap(take)(torch._remove_batch_dim(seed, _OUTERMOST, 1, 0))
            return torch._add_batch_dim(results, 0, _OUTERMOST)
        ordered = _in_order(seed, self._seed_order)
        return plain(*arrays, **arguments) if ordered is seed else take(ordered)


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
    def forward(ctx: Any, call: tuple[_Node, Any], *_: Tensor) -> tuple[Tensor, ...]:
        node, operands = call
        outputs = tuple(node.forward(*operands))
        if not (backward := node.backward):
            backward = node.backward = _Backward(node, ctx.needs_input_grad, order_of(outputs[0]))
        ctx.call, ctx.materialize_grads = (node, backward, operands[: node.first]), False
        ctx.to_save = backward.pick_saved(operands + outputs)  # as `save_for_backward` does
        if node.returned > 1:
            ctx.mark_non_differentiable(*outputs[1 : node.returned])
        return outputs[: node.returned]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *others: Any) -> tuple[Tensor | None, ...]:
        _, backward, arguments = ctx.call
        if grad is None:
            return (None,) * (1 + len(backward.steps))
        if backward.refusal:
            raise TypeError(backward.refusal)
        gradients: tuple[Tensor | None, ...] = (None,)
        tensors = (grad,) + ctx.saved_tensors  # noqa: RUF005 (a star would make a list first)
        for take, pick in backward.steps:
            gradients += (take and take(arguments, pick(tensors)),)
        return gradients


class PoolkitBackward(Poolkit._backward_cls):  # type: ignore[name-defined,misc]
    """The class of `ctx`, less some microseconds: for a dictionary, and to choose `backward` over `vjp`."""

    __slots__ = ("call",)
    apply = Poolkit.backward


Poolkit._backward_cls = PoolkitBackward


class PoolkitInTransform(Poolkit):
    """Under torch.func, and in forward mode."""

    @staticmethod
    def forward(call: tuple[_Node, Any], *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        node, arguments = call
        return tuple(node.forward(*arguments, *tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        (node, arguments), *tensors = inputs
        done = replace(node, forward=lambda *_: output)  # a node of its own: each level wants other gradients
        Poolkit.forward(ctx, (done, (*arguments, *tensors)))
        done.forward = node.forward  # or `ctx` would hold its own outputs
        if _is_forward_mode():
            ctx.save_for_forward(*tensors[: len(node.problem.inputs)], *output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (node, backward, arguments), saved = ctx.call, ctx.saved_tensors
        result, others = saved[len(node.problem.inputs)], [None] * (node.returned - 1)
        if not result.is_floating_point():
            return None, *others
        terms = []
        for name, tangent in zip(node.names, tangents[1:], strict=False):
            if tangent is not None:
                derivative = TensorDerivative.of(node.problem, "tangent", name, backward.result_order)
                operands = dict(zip([SEED, *node.names], (tangent, *saved), strict=True))
                if derivative.sources:
                    terms.append(derivative.take(arguments, tuple(operands[n] for n in derivative.sources)))
        return sum(terms[1:], terms[0]) if terms else torch.zeros_like(result), *others

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], call: tuple[_Node, Any], *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        node, arguments = call
        batched = [
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        problem = node.problem.given(arguments).batched(info.batch_size)
        order = node.order and (0, *(axis + 1 for axis in node.order))
        return tuple(differentiate(problem, order, batched, node.compute)), 0
