"""Run by test_handler.py, in a process of its own: the number of devices is fixed when JAX starts."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import poolkit as pk

jax.config.update("jax_num_cpu_devices", 4)
MESH = jax.make_mesh((2, 2), ("a", "b"))
RNG = np.random.default_rng(0)
X, TABLE, ROWS = (RNG.standard_normal(shape, np.float32) for shape in [(4, 2, 6), (6, 4), (4, 2, 4)])
WEIGHTS, MASK = RNG.random((4, 2), np.float32), RNG.random((4, 1, 6)) < 0.9
IDS, OFFSETS = RNG.integers(6, size=(4, 2), dtype=np.int32), np.int32([[0, 1, 2], [0, 2, 2]] * 2)
A, AB, B_LAST, WHOLE = P("a"), P("a", "b"), P(None, "b"), P()

# name: (function, the result's sharding, then each argument with its own)
CASES = {
    "batch": (lambda x: pk.max_pool(x, (2,)), AB, (X, AB)),
    "two mesh axes on one": (lambda x: pk.sum_pool(x, (2,), where=MASK), P(("a", "b")), (X, P(("a", "b")))),
    "pooled axis": (lambda x: pk.avg_pool(x, axes=0, keepdims=False, where=MASK), P("b"), (X, AB)),
    "only the mask": (lambda x, mask: pk.sum_pool(x, (2,), where=mask), A, (X, None), (MASK, A)),
    "unpool": (lambda x, ids: pk.unpool(x, ids, (6,)), A, (WEIGHTS, AB), (IDS, None)),
    "gather": (pk.gather, P("a", None, "b"), (TABLE, B_LAST), (IDS, A)),
    "table by rows": (pk.gather, WHOLE, (TABLE, A), (IDS, None)),
    "one mesh axis twice": (pk.gather, A, (TABLE, P(None, "a")), (IDS, A)),
    "bags": (lambda t, ids, w: pk.gather_pool(t, ids, weights=w), A, (TABLE, WHOLE), (IDS, A), (WEIGHTS, AB)),
    "max bags": (lambda t, ids: pk.gather_pool(t, ids, reduce="max"), AB, (TABLE, B_LAST), (IDS, A)),
    "weighted mean": (
        lambda t, ids, w: pk.gather_pool(t, ids, reduce="mean", weights=w),
        AB,
        *((TABLE, B_LAST), (IDS, A), (WEIGHTS, A)),
    ),
    "heads": (
        lambda x, w: pk.segment_pool(x, IDS[:, 0], count=6, weights=w),
        B_LAST,
        *((ROWS, B_LAST), (WEIGHTS, WHOLE)),
    ),
    "lp": (lambda x: pk.lp_pool(x, (2,), p=3), AB, (X, AB)),
    "segments": (lambda x: pk.segment_pool(x, IDS[:, 0], "mean", count=6), B_LAST, (ROWS, AB)),
    "scatter": (pk.scatter, AB, (TABLE, AB), (IDS, A), (ROWS, A)),
    "vmap": (jax.vmap(lambda x: pk.max_pool(x, (2,))), A, (X, A)),
    "vmap of shards": (jax.vmap(lambda x: pk.max_pool(x, (2,))), AB, (X, AB)),
    "vmap of ids": (jax.vmap(pk.gather, (None, 0)), A, (TABLE, WHOLE), (IDS, A)),
    "vmap of bags": (jax.vmap(pk.gather_pool, (None, 0, 0)), A, (TABLE, None), (IDS, A), (OFFSETS, A)),
    "vmap of updates": (jax.vmap(pk.scatter, (None, 0, 0)), A, (TABLE, WHOLE), (IDS, A), (ROWS, A)),
}


def placed(array, spec, mesh=MESH):
    return jnp.asarray(array) if spec is None else jax.device_put(array, NamedSharding(mesh, spec))


def derivatives(function, *arguments):
    """The result, a tangent, and the gradient for each float argument."""
    floats = {n: each for n, each in enumerate(arguments) if each.dtype == np.float32}

    def of_floats(floats):
        return function(*(floats.get(n, each) for n, each in enumerate(arguments)))

    gradients = jax.grad(lambda floats: jnp.sin(of_floats(floats)).sum())(floats)
    return *jax.jvp(of_floats, (floats,), (floats,)), gradients


def assert_sharded(array, spec):
    assert array.sharding.is_equivalent_to(NamedSharding(MESH, spec), array.ndim), (array.sharding, spec)


def assert_close(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)


compiled = jax.jit(derivatives, static_argnums=0)
for name, (function, result_spec, *arguments) in CASES.items():
    print(name, flush=True)
    expected = compiled(function, *(array for array, _ in arguments))
    with jax.set_mesh(MESH):
        result, tangent, gradients = found = compiled(function, *(placed(*each) for each in arguments))
    assert_close(found, expected)
    assert_sharded(result, result_spec)
    assert_sharded(tangent, result_spec)
    for n, gradient in gradients.items():
        assert_sharded(gradient, arguments[n][1] or WHOLE)

pool = CASES["batch"][0]
expected = compiled(pool, X)
for context in (contextlib.nullcontext, jax.set_mesh):
    with context(MESH):
        pooled, backward = pk.vjp(pk.max_pool, placed(X, A), (2,))
        (gradient,) = jax.vjp(pool, placed(X, A))[1](jnp.cos(pooled))
        for each in (gradient, backward(jnp.cos(pooled)), compiled(pool, placed(X, A))[2][0]):
            assert_close(each, expected[2][0])
            assert_sharded(each, A)

# A sharded batch is pooled where it lies.
text = jax.jit(lambda x: jax.vjp(pool, x)[1](pool(x))).lower(placed(X, AB)).compile().as_text()
assert "poolkit" in text and "all-gather" not in text and "all-reduce" not in text

mixed = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto))
with jax.set_mesh(mixed):
    assert_close(compiled(pool, placed(X, AB, mixed)), expected)
