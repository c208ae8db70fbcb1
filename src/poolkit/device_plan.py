"""Runs a problem on CUDA or OpenCL arrays where they live, as `plan` does for NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from poolkit import plan
from poolkit.arrays.device import Place, byte_span, place_of
from poolkit.arrays.layout import dense_strides
from poolkit.backends.base import plan_cache, remember
from poolkit.backends.gpu.runner import Runner
from poolkit.spec.elements import element_of
from poolkit.spec.links import Links, Own
from poolkit.spec.problem import Order, Problem, Strides
from poolkit.spec.table import Fold
from poolkit.staging import stages_result

_plans: dict[tuple[Problem, object], DevicePlan] = plan_cache()
_recent: dict[tuple[int, object], tuple[DevicePlan, Problem]] = plan_cache()


class DevicePlan:
    """A problem bound to a device and to the strides of its arrays."""

    def __init__(
        self,
        problem: Problem,
        backend: str,
        device: object,
        input_strides: Sequence[Strides],
        out_strides: Strides | None = None,
        order: Order | None = None,
    ) -> None:
        strides, new_outputs = plan.lay_out(problem, input_strides, out_strides, order)
        self._new_outputs = [
            (shape, dense_strides(shape, dtype.itemsize, own_order), dtype)
            for shape, dtype, own_order in new_outputs
        ]
        specs = [*problem.inputs.values(), *problem.outputs.values()]
        self._spans = [
            byte_span(s.shape, steps, s.element.size)
            for s, steps in zip(specs, strides.values(), strict=True)
        ]
        if out_strides is not None:
            shape, element = specs[len(input_strides)]
            plan.check_writable(shape, out_strides, element.size, writable=True)
        self._runner = Runner(problem, strides, cast(Any, plan.backend_named(backend)).runtime_for(device))

    def __call__(self, place: Place, *given: Any) -> list[Any]:
        """Run on the inputs and any `out`, and return the outputs that had to be allocated."""
        made = [place.empty(*layout) for layout in self._new_outputs]
        self._runner(place, (*given, *made))
        return made

    def overlapping(self, place: Place, inputs: Sequence[Any], out: Any) -> list[int]:
        """The numbers of the inputs that may share memory with `out`."""
        first, end = (place.address(out) + reach for reach in self._spans[len(inputs)])
        return [
            number
            for number, (array, (low, high)) in enumerate(zip(inputs, self._spans, strict=False))
            if first - high < place.address(array) < end - low and place.memory(array) == place.memory(out)
        ]


def plan_for(
    problem: Problem, place: Place, inputs: Sequence[Any], out: Any = None, order: Order | None = None
) -> DevicePlan:
    """The arrays must all be `place`'s own."""
    out_strides = None if out is None else place.strides(out)
    setting = (place.backend, place.device, tuple(map(place.strides, inputs)), out_strides, order)
    # A repeated call brings the same object, and hashing a problem takes as long as a launch.
    if entry := _recent.get((id(problem), setting)):
        return entry[0]
    found = _plans.get((problem, setting))
    if found is None:
        found = DevicePlan(problem, *setting)
        remember(_plans, (problem, setting), found)
    remember(_recent, (id(problem), setting), (found, problem))  # the entry keeps the id in use
    return found


def execute(
    problem: Problem, inputs: Sequence[Any], out: Any = None, order: Order | None = None
) -> list[Any]:
    """Solve a problem on the device of its first device array. NumPy inputs are copied there."""
    for model in (*inputs, out):
        if place := place_of(model):
            break
    assert place is not None
    inputs = [array if place.owns(array) else _brought(place, array) for array in inputs]
    target = None if out is None else _target(place, out)
    if plan.chosen_backend.get() not in (None, place.backend):
        made = _through_host(problem, place, inputs, target, order)
    elif target is None:
        made = plan_for(problem, place, inputs, None, order)(place, *inputs)
    else:
        made = _solve_into(problem, place, inputs, target)
    return [place.release(array, model) for array in (made if out is None else [out, *made])]


def _solve_into(problem: Problem, place: Place, inputs: Sequence[Any], out: Any) -> list[Any]:
    found = plan_for(problem, place, inputs, out)
    shared = found.overlapping(place, inputs, out)
    if stages_result(problem, shared):
        made = _solve_into(problem, place, inputs, staged := copy(place, out))
        copy(place, staged, out)
        return made
    if shared:
        inputs = [copy(place, array) if number in shared else array for number, array in enumerate(inputs)]
        found = plan_for(problem, place, inputs, out)
    return found(place, *inputs, out)


def copy(place: Place, array: Any, out: Any = None) -> Any:
    element = element_of(array.dtype)
    problem = Fold(Links((), Own(), Own(), inner=tuple(array.shape)), "set", element, element)
    given = (array,) if out is None else (array, out)
    made = plan_for(problem, place, [array], out)(place, *given)
    return made[0] if out is None else out


def _brought(place: Place, array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return place.upload(array)
    home = place_of(array)
    raise ValueError(
        f"one call cannot mix a {type(array).__module__}.{type(array).__name__} on {home or 'the host'} with "
        f"another kind of array or device ({place}). Move them to one device and framework first."
    )


def _target(place: Place, out: Any) -> Any:
    if isinstance(out, np.ndarray):
        raise ValueError(
            f"the array to write is in host memory, but an input is on {place}. Move one of them."
        )
    target = out if place.owns(out) else _brought(place, out)
    if not place.writable(target):
        plan.check_writable((), (), 1, writable=False)
    return target


def _through_host(
    problem: Problem, place: Place, inputs: Sequence[Any], target: Any, order: Order | None
) -> list[Any]:
    """`use_backend` has named another back end than the arrays' own."""
    host_out = None if target is None else place.download(target)
    results = plan.execute(problem, [place.download(array) for array in inputs], host_out, order)
    made = [place.upload(result) for result in results]
    if target is not None:
        copy(place, made.pop(0), target)
    return made
