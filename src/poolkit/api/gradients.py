"""Gradients without a framework."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from poolkit.api.coercion import as_array, as_zero_filled, spec_of
from poolkit.api.other_types import complex_vjp, kind_of
from poolkit.api.public import describe_call, freeze_footprint
from poolkit.api.softmax import bind_softmax_vjp, segment_softmax
from poolkit.dispatch.call import dispatch
from poolkit.dispatch.frameworks import Binding, bind_to, framework_of, solve_with
from poolkit.frameworks import OPERATIONS
from poolkit.frameworks.derivatives import Derivative
from poolkit.spec.problem import SEED, Order, Problem, Shape


def vjp(
    op: Callable[..., Any], *args: Any, wrt: str | Sequence[str] | None = None, **kwargs: Any
) -> tuple[Any, Callable[[Any], Any]]:
    """Run `op(*args, **kwargs)` and return its result with the function that takes gradients back.

    `backward(grad)` gives the gradient for the first argument, or a tuple for the names in `wrt`.
    No argument is changed. Max pooling keeps one byte an output (up to 255 taps), and not the input.
    Arguments that `backward` reads, such as ids, weights and masks, are not copied: leave them until then.

    >>> y, backward = pk.vjp(pk.max_pool, np.array([1.0, 5.0, 2.0]), 2, stride=1)
    >>> backward(np.array([10.0, 1.0])).tolist()
    [0.0, 11.0, 0.0]
    """
    if "footprint" in kwargs:
        freeze_footprint(kwargs)
    return dispatch(_describe, (op, wrt, *args), kwargs)  # type: ignore[no-any-return]


def _describe(op: Callable[..., Any], wrt: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kind_of(args[0] if args else kwargs.get("x", kwargs.get("table"))) and op in OPERATIONS.values():
        return complex_vjp(vjp, op, wrt, args, kwargs)
    call = describe_call(op, *args, **kwargs)
    if not call.operands:
        raise TypeError(f"vjp: {op.__name__} has no gradient. Pass the forward function.")
    is_single = isinstance(wrt, str) or not isinstance(wrt, Iterable)
    arguments: list[Any] = list(call.operands)[:1] if wrt is None else [wrt] if is_single else list(wrt)
    for argument in arguments:
        if argument not in list(call.operands):
            raise ValueError(
                f"vjp: wrt={argument!r} has no gradient here. Choose from {list(call.operands)}."
            )
    names = [call.operands[argument] for argument in arguments]
    if op is segment_softmax:  # several problems, with one gradient for them all
        return replace(
            call,
            bind=functools.partial(bind_softmax_vjp, gradients=None if is_single else len(names)),
            present=tuple,
        )
    bind = functools.partial(_bind, names, is_single, set(call.problem.outputs), call.present)
    return replace(call, problem=call.problem.recording(names), bind=bind, present=tuple)


def _unbroadcast(gradient: Any, shape: Shape) -> Any:
    """Summed along the axes on which its argument was repeated."""
    if tuple(as_array(gradient, "a gradient").shape) == shape:  # a foreign CUDA array may have no shape
        return gradient
    own = (1,) * (len(gradient.shape) - len(shape)) + shape
    axes = [number for number, size in enumerate(own) if size == 1]
    return OPERATIONS["sum_pool"](gradient, axes=axes, keepdims=False).reshape(shape)


def _bind(
    names: Sequence[str],
    is_single: bool,
    returned: set[str],
    present: Callable[[Sequence[Any]], Any],
    problem: Problem,
    inputs: Sequence[Any],
    out: Any,
    order: Order | None,
) -> Binding:
    """A binding whose two outputs are the result and `backward`."""
    framework, operand_names = framework_of((*inputs, out)), [*problem.inputs, *problem.outputs]
    old = dict(zip(operand_names, (*inputs, out), strict=False))  # the result is laid out as `out` is
    derivatives = [
        Derivative.of(problem, "gradient", name, framework.order_of(old[name]), framework) for name in names
    ]
    needed = {source for derivative in derivatives for source in derivative.sources} - {SEED}
    first, end = len(problem.arguments), len(problem.arguments) + len(inputs)

    def solve_in_copy(
        problem: Problem, inputs: Sequence[Any], out: Any, order: Order | None
    ) -> Sequence[Any]:
        return solve_with(framework.bind, problem, inputs, framework.copy(out))

    updates = problem.updates
    forward = (
        bind_to(solve_in_copy, problem, inputs, out, None)
        if updates
        else framework.bind(problem, inputs, None, None)
    )

    def run(*given: Any) -> tuple[Any, Callable[[Any], Any]]:
        arguments, outputs = given[:first], forward.run(*given[: end + updates])
        made = [as_array(output, "a result") for output in outputs]  # a foreign CUDA array is adopted again
        operands = dict(zip(operand_names, (*given[first:end], *made), strict=True))
        saved = {name: operands[name] for name in needed}
        for name in returned & needed:  # the caller may change a result in place
            saved[name] = as_array(framework.copy(saved[name]), "a result")
        result_shape, forms = tuple(made[0].shape), [(array.shape, array.dtype) for array in saved.values()]
        shapes = [tuple(operands[name].shape) for name in names]

        def backward(grad: Any) -> Any:
            grad = as_zero_filled(grad, "grad")
            if (shape := spec_of(grad, "grad").shape) != result_shape:
                raise ValueError(
                    f"backward: grad has shape {shape}; it must have the result's, {result_shape}."
                )
            if forms != [(array.shape, array.dtype) for array in saved.values()]:
                raise ValueError(
                    "backward: an array's shape or type changed in place after vjp. Change a view."
                )
            sources = saved | {SEED: grad}
            gradients = [
                each.take(arguments, tuple(sources[n] for n in each.sources)) for each in derivatives
            ]
            gradients = [_unbroadcast(*pair) for pair in zip(gradients, shapes, strict=True)]
            return gradients[0] if is_single else tuple(gradients)

        return present(outputs), backward

    return Binding(run, forward.fixed)
