import functools

import numpy as np
import pytest

import poolkit as pk

jnp = pytest.importorskip("jax.numpy")

import jax  # noqa: E402
from jax import lax  # noqa: E402

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 9, 10), np.float32)
TABLE = RNG.standard_normal((7, 4), np.float32)
IDS = np.array([3, 0, 3, 6, 1, 3], np.int32)
OFFSETS = np.array([0, 2, 2, 6], np.int32)
BAGS = np.array([0, 0, 2, 2, 2, 2], np.int32)
ROWS = RNG.standard_normal((6, 4), np.float32)
WEIGHTS = RNG.standard_normal(6, np.float32)
MASK = RNG.random((9, 1)) < 0.7
PLACES = np.array([[4, 0, 7, 2]] * 7, np.int32)


def reduce_window(x, start, op):
    return lax.reduce_window(x, start, op, (1, 3, 3), (1, 2, 2), ((0, 0), (1, 1), (1, 1)))


WINDOW = {"window": (3, 3), "stride": 2, "padding": 1}
# Ours, the same in JAX's own operations, and the arguments to differentiate.
CASES = {
    "max": (lambda x: pk.max_pool(x, **WINDOW), lambda x: reduce_window(x, -np.inf, lax.max), (X,)),
    "avg": (
        lambda x: pk.avg_pool(x, **WINDOW),
        lambda x: reduce_window(x, 0.0, lax.add) / reduce_window(jnp.ones_like(x), 0.0, lax.add),
        (X,),
    ),
    "masked_mean": (
        lambda x: pk.avg_pool(x, axes=1, keepdims=False, where=MASK),
        lambda x: x.mean(1, where=MASK),
        (X,),
    ),
    "unpool": (
        lambda values: pk.unpool(values, PLACES, (8,)),
        lambda values: jnp.zeros((7, 8)).at[:, PLACES[0]].set(values),
        (TABLE,),
    ),
    "gather": (lambda table: pk.gather(table, IDS), lambda table: jnp.asarray(table)[IDS], (TABLE,)),
    "scatter": (
        lambda table, rows: pk.scatter(table, IDS, rows, scale=-2),
        lambda table, rows: jnp.asarray(table).at[IDS].add(-2 * rows),
        (TABLE, ROWS),
    ),
    "weighted_bags": (
        lambda table, weights: pk.gather_pool(table, IDS, OFFSETS, "mean", weights=weights),
        lambda table, weights: (
            jax.ops.segment_sum(table[IDS] * weights[:, None], BAGS, 3)
            / (jax.ops.segment_sum(weights, BAGS, 3) + np.array([0, 1, 0]))[:, None]  # one bag is empty
        ),
        (TABLE, WEIGHTS),
    ),
    "segment_max": (
        lambda x: pk.segment_pool(x, BAGS // 2, "max", count=2),
        lambda x: jnp.stack([x[:2].max(0), x[2:].max(0)]),
        (ROWS,),
    ),
}


def loss(f):
    return lambda *arguments: jnp.sin(f(*arguments)).sum()


def gradient(f):
    return lambda *arguments: jax.grad(loss(f), range(len(arguments)))(*arguments)


def forward(f):
    return lambda *arguments: jax.jvp(f, arguments, tuple(map(jnp.cos, arguments)))


def mapped(f):
    return lambda first, *rest: jax.vmap(lambda x: f(x, *rest), -1)(jnp.stack([first, -2 * first], -1))


def scanned(f):
    def run(first, *rest):
        return lax.scan(lambda x, scale: (x * scale, f(x, *rest)), first, jnp.array([-1.0, 2.0, 3.0]))[1]

    return run


def assert_close(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert isinstance(ours, jax.Array)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_transforms_agree_with_jax_own_operations(name):
    ours, theirs, arguments = CASES[name]

    @functools.partial(jax.jit, static_argnums=0)
    def transformed(f, *arguments):
        return [
            transform(f)(*arguments)
            for transform in (
                forward,
                lambda f: gradient(mapped(f)),
                lambda f: mapped(gradient(f)),
                lambda f: gradient(scanned(jax.checkpoint(f))),
                lambda f: forward(gradient(f)),
            )
        ]

    assert_close(transformed(ours, *arguments), transformed(theirs, *arguments))


@pytest.mark.parametrize("name", ["max", "scatter"])
def test_gradients_need_no_jit(name):
    ours, theirs, arguments = CASES[name]
    assert_close(gradient(ours)(*arguments), jax.jit(gradient(theirs))(*arguments))


def test_hessians_in_both_modes():
    x = jnp.array([1.0, 5.0, 2.0, 3.0])

    def cubes(x):
        return (pk.max_pool(x, 2, stride=1) ** 3).sum()

    expected = np.diag(np.array([0, 60, 0, 18], np.float32))
    assert_close(jax.jit(jax.hessian(cubes))(x), expected)
    assert_close(jax.jit(jax.jacrev(jax.jacrev(cubes)))(x), expected)


def test_norms_have_a_gradient_and_say_that_they_have_no_second():
    norms = jax.grad(lambda x: pk.lp_pool(x, 2).sum())
    assert_close(norms(jnp.array([0.0, 0, 3, 4])), np.array([0, 0, 0.6, 0.8], np.float32))
    with pytest.raises(TypeError, match="second derivative"):
        jax.jacfwd(norms)(jnp.ones(4))


def test_post_ops_run_under_jit_and_vmap_but_refuse_gradients():
    def fused(x, bias):
        return pk.max_pool(x, (3, 2), post=[pk.post.add(bias), pk.post.mul(0.5), pk.post.relu()])

    biases = RNG.standard_normal((3, 5), np.float32)
    expected = np.maximum((X.reshape(2, 3, 3, 5, 2).max((2, 4)) + biases[:, None, None]) / 2, 0)
    assert_close(jax.jit(jax.vmap(fused, (None, 0)))(X, biases), expected)
    with pytest.raises(TypeError, match="not differentiable"):
        jax.grad(loss(fused))(X, biases[0])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda table, ids: pk.gather(table.T, ids, axis=1), lambda table, ids: table.T[:, ids]),
        (
            lambda table, ids: pk.gather_pool(table, ids.reshape(2, 3), reduce="mean"),
            lambda table, ids: table[ids].reshape(2, 3, 4).mean(1),
        ),
        (
            lambda table, ids: pk.gather_pool(table, ids, OFFSETS),
            lambda table, ids: jax.ops.segment_sum(table[ids], BAGS, 3),
        ),
    ],
)
def test_a_table_shared_by_vmap_has_one_gradient_not_one_an_example(ours, theirs):
    ids = np.random.default_rng(1).integers(0, 7, (5, 3, 6), np.int32)

    def over_examples(f):
        return jax.value_and_grad(loss(lambda table: jax.vmap(jax.vmap(f, (None, 0)), (None, 1))(table, ids)))

    assert_close(jax.jit(over_examples(ours))(TABLE), jax.jit(over_examples(theirs))(TABLE))
    shapes = [
        value.aval.shape for eqn in jax.make_jaxpr(over_examples(ours))(TABLE).eqns for value in eqn.outvars
    ]
    assert not [shape for shape in shapes if 7 in shape and np.prod(shape) > TABLE.size]


def test_vmap_over_the_ids_of_a_scatter_updates_a_table_each():
    ids = np.stack([IDS, IDS[::-1]])
    expected = jax.vmap(lambda ids: jnp.asarray(TABLE).at[ids].add(ROWS))(ids)
    assert_close(jax.vmap(lambda ids: pk.scatter(jnp.asarray(TABLE), ids, ROWS))(ids), expected)


@pytest.mark.parametrize("op", [pk.max_pool, pk.avg_pool])
def test_large_windows_run_natively_too(op):
    x = np.random.default_rng(2).standard_normal((2, 40, 50), np.float32)

    def both_ways(x):
        pooled, backward = pk.vjp(op, x, (21, 21), stride=1, padding=10)
        return pooled, backward(pooled)

    with pk.use_backend("reference"):
        expected = both_ways(x)
    assert_close(jax.jit(both_ways)(x), expected)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_python_integers_serve_as_0d_arrays(transform):
    table = jnp.asarray(TABLE)
    np.testing.assert_array_equal(transform(lambda t: pk.gather(t, 1))(table), TABLE[1])
    shifted = transform(lambda t: pk.max_pool(t, (1,), where=1, post=[pk.post.add(2)]))(table)
    np.testing.assert_array_equal(shifted, TABLE + 2)


@pytest.mark.parametrize(("op", "name"), [(pk.lp_pool, "p"), (pk.avg_pool, "divisor"), (pk.max_pool, "fill")])
def test_a_constant_gives_no_silent_zero_gradient(op, name):
    with pytest.raises(TypeError, match=f"{name} is a constant"):
        jax.grad(lambda value: op(jnp.ones(4), 2, **{name: value}).sum())(3.0)


def test_a_quantile_has_the_derivatives_of_jaxs_own():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(3, 8)), jnp.float32)

    def ours(row):
        return pk.quantile_pool(row, axes=0, q=0.3, keepdims=False)

    for transform in (jax.jacrev, jax.jacfwd):
        found, expected = (
            jax.jit(jax.vmap(transform(f)))(x) for f in (ours, lambda row: jnp.quantile(row, 0.3))
        )
        np.testing.assert_allclose(found, expected, atol=1e-6)
