"""Gradients without a framework."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from poolkit.api.coercion import as_array, as_zero_filled, spec_of
from poolkit.dispatch.call import describe_call
from poolkit.frameworks import HOST, framework_of
from poolkit.frameworks.derivatives import per_problem, recording
from poolkit.spec.dtypes import FLOAT32
from poolkit.spec.problem import SEED, Problem, Shape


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
    problem, framework = recording(call.problem, *names), call.framework
    outputs = framework.run(problem, call.inputs, framework.copy(call.out) if problem.updates else None)

    operand_names, needed, result_shape = _outline(problem, *names)
    made = [as_array(output, "a result") for output in outputs]  # a foreign CUDA array is adopted again
    operands = dict(zip(operand_names, (*call.inputs, *made), strict=True))
    orders = {name: framework.order_of(operands[name]) for name in names}
    saved = {name: operands[name] for name in needed}
    for name in _returned(call.problem) & needed:  # the caller may change a result in place
        saved[name] = as_array(framework.copy(saved[name]), "a result")
    forms = [(array.shape, array.dtype) for array in saved.values()]

    def backward(grad: Any) -> Any:
        grad = as_zero_filled(grad, "grad")
        shape, dtype = spec_of(grad, "grad")
        if shape != result_shape:
            raise ValueError(f"backward: grad has shape {shape}; it must have the result's, {result_shape}.")
        if forms != [(array.shape, array.dtype) for array in saved.values()]:
            raise ValueError("backward: an array's shape or type changed in place after vjp. Change a view.")
        gradients = []
        for name in names:
            step = _gradient(problem, name, dtype)
            inputs = [grad if source == SEED else saved[source] for source in step.sources]
            runner = framework if framework_of(inputs) is HOST else framework_of(inputs)
            gradients.append(runner.run(step.problem, inputs, None, orders[name])[0])
        return gradients[0] if is_single else tuple(gradients)

    return call.present(outputs), backward


_gradient = per_problem(lambda problem, name, seed: problem.gradient(name, seed))
_returned = per_problem(lambda problem: set(problem.outputs))


@per_problem
def _outline(problem: Problem, *names: str) -> tuple[list[str], set[str], Shape]:
    """The names of all operands, those that the gradients for `names` read, and the result's shape."""
    needed = {source for name in names for source in problem.gradient(name, FLOAT32).sources} - {SEED}
    return [*problem.inputs, *problem.outputs], needed, next(iter(problem.outputs.values())).shape
