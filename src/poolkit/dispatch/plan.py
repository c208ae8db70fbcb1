"""Picks a kernel for a problem, keeps it, and runs it on NumPy arrays."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from poolkit.arrays import recycling
from poolkit.arrays.layout import dense_strides, may_overlap_itself, memory_order
from poolkit.backends.base import Backend, Kernel, plan_cache, remember
from poolkit.dispatch.staging import solve_staged
from poolkit.spec.problem import Order, Problem, Shape, Strides
from poolkit.system.critical import import_module

BACKENDS = {
    "cpu": "cpu",
    "cuda": "gpu.runtime.cuda",
    "opencl": "gpu.runtime.opencl",
    "reference": "reference",
}

chosen_backend: contextvars.ContextVar[str | None] = contextvars.ContextVar("backend", default=None)
_plans = plan_cache()


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"there is no back end {name!r}. Choose from: {', '.join(BACKENDS)}.")
    return cast(Backend, import_module(f"poolkit.backends.{BACKENDS[name]}"))


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on "cpu", "cuda", "opencl" or "reference" until the block ends.

    Host arrays are copied to a device and back. A back end that is missing raises.

    >>> with pk.use_backend("reference"):
    ...     pk.max_pool([1, 3, 2, 0], 2).tolist()
    [3, 2]
    """
    backend = backend_named(name)
    if hasattr(backend, "default_device"):
        backend.default_device()  # raises if there is no driver or device
    token = chosen_backend.set(name)
    try:
        yield
    finally:
        chosen_backend.reset(token)


def lay_out(
    problem: Problem, input_strides: Sequence[Strides], out_strides: Strides | None, order: Order | None
) -> tuple[dict[str, Strides], list[tuple[Shape, np.dtype[Any], Order]]]:
    """Every operand's strides, and the shape, type and memory order of each output to allocate.

    `order` is the memory order of new outputs; by default they follow `out` or the first input.
    """
    first_input, result = next(iter(problem.inputs.values())), next(iter(problem.outputs.values()))
    if out_strides is not None:
        order = memory_order(result.shape, out_strides)
    elif order is None:
        order = problem.result_order(memory_order(first_input.shape, input_strides[0]))
    strides = dict(zip(problem.inputs, input_strides, strict=True))
    new_outputs = []
    for number, (name, (shape, dtype)) in enumerate(problem.outputs.items()):
        if number == 0 and out_strides is not None:
            strides[name] = out_strides
            continue
        if math.prod(filter(None, shape)) * dtype.size >= 2**63:
            raise ValueError(f"no memory can hold a result of shape {shape}. Check the sizes and padding.")
        own_order = order if order is not None and len(order) == len(shape) else tuple(range(len(shape)))
        strides[name] = dense_strides(shape, dtype.size, own_order)
        new_outputs.append((shape, dtype.numpy, own_order))
    return strides, new_outputs


class Plan:
    """A problem bound to a back end and to the strides of its arrays."""

    def __init__(
        self,
        problem: Problem,
        backend: str,
        input_strides: Sequence[Strides],
        out_strides: Strides | None = None,
        order: Order | None = None,
    ) -> None:
        strides, self.new_outputs = lay_out(problem, input_strides, out_strides, order)
        self.kernel: Kernel = backend_named(backend).prepare(problem, strides)
        self._launch: Callable[..., object] | None = None

    @property
    def launch(self) -> Callable[..., object]:
        if self._launch is None:
            self._launch = self.kernel.load()
        return self._launch

    def __call__(self, *given: NDArray[Any]) -> list[NDArray[Any]]:
        """Run on the inputs and any `out`, and return the outputs that had to be allocated."""
        made = [recycling.empty(*layout) for layout in self.new_outputs]
        self.launch(*given, *made)
        return made


def plan_for(
    problem: Problem,
    inputs: Sequence[NDArray[Any]],
    out: NDArray[Any] | None = None,
    order: Order | None = None,
) -> Plan:
    input_strides = tuple(array.strides for array in inputs)
    key = (problem, chosen_backend.get() or "cpu", input_strides, None if out is None else out.strides, order)
    plan: Plan | None = _plans.get(key)
    if plan is None:
        plan = Plan(*key)
        remember(_plans, key, plan)
    return plan


def execute(
    problem: Problem,
    inputs: Sequence[NDArray[Any]],
    out: NDArray[Any] | None = None,
    order: Order | None = None,
) -> list[NDArray[Any]]:
    """Solve a problem on host arrays. The first output is `out` if that is given."""
    if out is None:
        return solve_staged(_solve, problem, inputs, None, order)
    check_writable(out.shape, out.strides, out.itemsize, out.flags.writeable)
    return [out, *solve_staged(_solve, problem, inputs, out, None)]


def _solve(
    problem: Problem, inputs: Sequence[NDArray[Any]], out: NDArray[Any] | None, order: Order | None
) -> list[NDArray[Any]]:
    plan = plan_for(problem, inputs, out, order)
    return plan(*inputs) if out is None else plan(*inputs, out)


def check_writable(shape: Shape, strides: Strides, itemsize: int, writable: bool) -> None:
    if may_overlap_itself(shape, strides, itemsize):
        raise ValueError(
            f"the array to write overlaps itself (shape {shape}, strides {strides}). Pass a copy."
        )
    if not writable:
        raise ValueError("the array to write is read-only. Pass a writable array, such as a copy.")
