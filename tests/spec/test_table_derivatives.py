"""The derivatives and batches that table problems declare, checked on the reference by differences."""

import pickle

import numpy as np
import pytest
from cases.tables import OPERATIONS, random_case

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.frameworks.host import solve as execute
from poolkit.spec.dtypes import FLOAT64
from poolkit.spec.problem import SEED


def solve(problem, arrays):
    out = arrays["out"].copy() if problem.updates else None
    return execute(problem, [arrays[name] for name in problem.inputs], out)


def smooth_problem(seed, operation):
    """A random problem on float64 arrays that have no ties, and NaN only where it is skipped."""
    rng = np.random.default_rng(seed)
    case = random_case(seed, operation, count=12, inner=(3,))
    for name in {"table", "rows", "x", "weights", "out"} & set(case.arguments):
        array = rng.standard_normal(case.arguments[name].shape)
        if case.arguments.get("skipna") and name in ("table", "x"):
            array[rng.random(array.shape) < 0.2] = np.nan
        case.arguments[name] = array
    if case.arguments.get("divisor") == "weights":  # differences are poor where weights nearly cancel
        case.arguments["weights"] = 0.5 + abs(case.arguments["weights"])
    if "fill" in case.arguments:
        case.arguments["fill"] = 1
    call = describe_call(case.op, **case.arguments)
    arrays = dict(zip(call.problem.inputs, call.inputs, strict=True))
    return call.problem, arrays | ({"out": call.out} if call.problem.updates else {})


def with_rules(problem):
    """The operands to differentiate for. A weighted mean's derivatives are linear in just one."""
    if "means" in problem.inputs:
        return ["y" if "y" in problem.inputs else "weights"]
    return ["x"] if any(factor.is_total_weight for factor in problem.factors) else problem.differentiable


def check_derivatives(rng, problem, arrays, orders):
    recording = problem.recording(with_rules(problem))
    operands = arrays | dict(zip(recording.outputs, solve(recording, arrays), strict=True))

    def arrays_of(step, seed):
        given = (seed if source == SEED else operands[source] for source in step.sources)
        return dict(zip(step.problem.inputs, given, strict=True))

    for name in with_rules(problem):
        direction, grad = rng.standard_normal(arrays[name].shape), rng.standard_normal(operands["out"].shape)
        above, below = (
            solve(problem, arrays | {name: arrays[name] + h * direction})[0] for h in (1e-7, -1e-7)
        )
        forward, backward = recording.tangent(name, FLOAT64), recording.gradient(name, FLOAT64)
        tangent = solve(forward.problem, arrays_of(forward, direction))[0]
        gradient = solve(backward.problem, arrays_of(backward, grad))[0]
        np.testing.assert_allclose(tangent, (above - below) / 2e-7, atol=1e-5, equal_nan=False)
        assert np.vdot(gradient, direction) == pytest.approx(np.vdot(grad, tangent))
        if orders > 1:
            check_derivatives(rng, backward.problem, arrays_of(backward, grad), orders - 1)
            check_derivatives(rng, forward.problem, arrays_of(forward, direction), orders - 1)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("seed", range(16))
def test_both_modes_to_second_order(operation, seed):
    with pk.use_backend("reference"):
        check_derivatives(np.random.default_rng(seed), *smooth_problem(seed, operation), orders=2)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("seed", range(2))
def test_a_batch_is_each_of_its_items(kernel_backend, operation, seed):
    problem, first = smooth_problem(seed, operation)
    problem = problem.recording(problem.differentiable)
    second = {name: array if name == "offsets" else np.flip(array) for name, array in first.items()}
    batch = solve(problem.batched(2), {name: np.stack([first[name], second[name]]) for name in first})
    with pk.use_backend("reference"):
        for found, *items in zip(batch, solve(problem, first), solve(problem, second), strict=True):
            np.testing.assert_allclose(found, np.stack(items), atol=1e-12)


def test_problems_pickle_and_hash():
    problem, _ = smooth_problem(0, "segment_pool")
    assert {problem: 1}[pickle.loads(pickle.dumps(problem))] == 1
