import math
import pickle

import numpy as np
import pytest
from cases.windows import on_reference
from formulas.elementwise import extended, ulps

import poolkit as pk
from poolkit.spec.post import BINARY, PLAIN, SIGNATURES, formula_name

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def logistic(x):
    return 1 / (1 + np.exp(-x))


def normal_cdf(x):
    mpmath = pytest.importorskip("mpmath")
    with mpmath.workdps(25):
        return np.array([np.longdouble(str(mpmath.ncdf(float(value)))) for value in x])


def gelu_argument(x):
    return 2 * np.sqrt(2 / np.arccos(np.longdouble(-1))) * (x + np.longdouble("0.044715") * x**3)


# The constants, the definition, and the error that docs/semantics.md states, in units in the last place.
# These constants multiply exactly, so that the errors are those of the functions.
DEFINITIONS = {
    "abs": ((), np.abs, 0),
    "square": ((), np.square, 0.51),
    "sqrt": ((), np.sqrt, 0.51),
    "exp": ((), np.exp, 2),
    "log": ((), np.log, 2),
    "tanh": ((), np.tanh, 4),
    "logistic": ((), logistic, 4),
    "round": ((), np.rint, 0),
    "mish": ((), lambda x: x * np.tanh(np.log1p(np.exp(x))), 6),
    "gelu_erf": ((), lambda x: x * normal_cdf(x), 8),
    "gelu_tanh": ((), lambda x: x * logistic(gelu_argument(x)), lambda x: 4 + 3 * np.abs(gelu_argument(x))),
    "relu": ((0.25,), lambda x: np.where(x < 0, x / 4, x), 0),
    "elu": ((2,), lambda x: np.where(x < 0, 2 * np.expm1(x), x), 4),
    "linear": ((2, 3), lambda x: 2 * x + 3, 0.5),
    "clip": ((-1, 2), lambda x: np.clip(x, -1, 2), 0),
    "pow": ((2, 1.5), lambda x: 2 * x**1.5, 4 + 1.5),
    "swish": ((2,), lambda x: x * logistic(2 * x), 5),
    "soft_relu": ((-0.5,), lambda x: np.log1p(np.exp(-x / 2)) * -2, 5),
    "hardsigmoid": ((0.25, 0.5), lambda x: np.clip(x / 4 + 0.5, 0, 1), 0.5),
    "hardswish": ((0.25, 0.5), lambda x: x * np.clip(x / 4 + 0.5, 0, 1), 2),
}
RELATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
}


def apply(x, *steps, **options):
    return pk.max_pool(x, 1, axes=-1, post=steps, **options)


def test_every_post_op_is_public_and_tested():
    assert (
        {name for name in pk.post.__all__ if callable(getattr(pk.post, name))} - {"PostOp"}
        == set(map(formula_name, SIGNATURES))
        == {*DEFINITIONS, *RELATIONS, "select", "accumulate"}
    )
    assert set(PLAIN) < set(DEFINITIONS) and set(BINARY) == set(RELATIONS)


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_keep_their_stated_error(kernel_backend, name, dtype):
    constants, definition, bound = DEFINITIONS[name]
    rng, step = np.random.default_rng(0), getattr(pk.post, name)(*constants)
    x = np.concatenate([rng.uniform(-9, 9, 2000), rng.normal(0, 1, 1000), rng.normal(0, 1e-4, 99), [0, 2.5]])
    x = x.astype(dtype)
    precise = extended(x)
    errors = ulps(apply(x, step), definition(precise))
    assert (errors <= (bound(precise) if callable(bound) else bound)).all(), errors.max()


@pytest.mark.parametrize("name", DEFINITIONS)
def test_functions_keep_nan_and_take_their_limits(backend, name):
    constants, definition, _ = DEFINITIONS[name]
    x = np.float32([-3, -0.75, 0, 0.5, 2, -200, 200, -np.inf, np.inf, np.nan])
    near = np.clip(x, -5000, 5000).astype(np.longdouble)  # far enough out for a limit of 0 or 1 to show
    expected = definition(x.astype(np.longdouble))
    expected = np.where(np.isnan(expected), definition(near), expected).astype(np.float32)
    np.testing.assert_allclose(apply(x, getattr(pk.post, name)(*constants)), expected, rtol=1e-6, atol=1e-44)


@pytest.mark.parametrize("name", RELATIONS)
def test_binary_ops_follow_numpy(backend, name):
    y = np.float32([-2, 0, 0.5, 3, np.inf, np.nan])
    x = np.repeat(y[:, None], len(y), 1)
    np.testing.assert_array_equal(apply(x, getattr(pk.post, name)(y)), RELATIONS[name](x, y))


def test_relu_of_an_empty_maximum_is_zero(backend):
    assert pk.max_pool(np.float32([3]), 1, padding=(1, 0), post=[pk.post.relu()]).tolist() == [0, 3]


def test_steps_run_in_order_on_the_unrounded_value(backend):
    out = np.uint8([10, 20, 30])
    steps = [pk.post.mul(2), pk.post.select(-50, [1, 1, 0]), pk.post.accumulate(0.5)]
    pk.avg_pool(np.uint8([1, 2, 200, 201, 0, 0]), 2, post=steps, out=out)
    assert out.tolist() == [8, 255, 0]


def test_new_constants_and_operands_reuse_the_kernel():
    def source(slope, bias):
        steps = [pk.post.add(np.full((4, 1), bias)), pk.post.relu(slope), pk.post.mul(bias)]
        return pk.explain(pk.max_pool, np.ones((4, 64), np.float32), (2,), post=steps).source

    assert source(0, 1.0) == source(0.3, -7.5)


def test_a_repeated_call_sees_new_constants(backend):
    results = [apply(np.float32([-1]), pk.post.relu(a), pk.post.add(a)).item() for a in (0, 2, 4)]
    assert results == [0, 0, 0]
    assert [apply(np.float32([1]), pk.post.mul(y)).item() for y in (2, 3)] == [2, 3]


def test_post_ops_pickle():
    step = pickle.loads(pickle.dumps(pk.post.clip(0, math.inf)))
    assert on_reference(apply, np.float32([-1, 5]), step).tolist() == [0, 5]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.post.relu(np.ones(3)), TypeError, "a must be a real number"),
        (lambda: pk.post.linear(1, math.nan), ValueError, "b is NaN"),
        (lambda: pk.post.clip(2, 1), ValueError, "a=2.*b=1"),
        (lambda: pk.post.soft_relu(0), ValueError, "a is 0"),
        (lambda: apply(np.ones(2), pk.post.accumulate()), ValueError, "out="),
        (lambda: pk.vjp(pk.max_pool, np.ones(2), 2, post=[pk.post.relu()]), TypeError, "not differentiable"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("y", [3, 2.5, True, -0.0, 1e300, -np.inf, np.nan, 2**60 + 1])
def test_a_number_for_an_operand_acts_as_an_array_of_it_would(backend, y):
    x = np.float32([-1, 0, 3, np.inf])

    def pooled(y):
        return pk.max_pool(x, 1, post=[pk.post.div(y), pk.post.select(y, x != 3), pk.post.max(y)])

    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(pooled(y), pooled(np.array(y)))


def test_a_number_for_an_operand_needs_no_array():
    assert pk.post.add(3.0).operands == ()
    assert repr(pk.post.add(3.0)) == "post.add(3.0)"
