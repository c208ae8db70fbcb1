"""Weights with further axes: one for each head of a row."""

import numpy as np
import pytest

import poolkit as pk

RNG = np.random.default_rng(0)
NODES, EDGES, COUNT = 9, 40, 7
SOURCES, TARGETS = RNG.integers(NODES, size=EDGES), RNG.integers(COUNT - 1, size=EDGES)
INTO, FROM = np.eye(COUNT)[TARGETS], np.eye(NODES)[SOURCES]  # a row for each edge


def drawn(*shape):
    return np.random.default_rng(shape).uniform(0.5, 2, shape).astype(np.float32)


def passing(reduce="sum", **options):
    return lambda x, w: pk.segment_pool(x, TARGETS, reduce, ids=SOURCES, count=COUNT, weights=w, **options)


def dense(x, w, reduce="sum", einsum=np.einsum):
    total = einsum("et,es,eh,shc->thc", INTO, FROM, w, x)
    return total if reduce == "sum" else total / (einsum("et,eh->th", INTO, w)[..., None] + 1e-30)


@pytest.mark.parametrize(("heads", "width"), [(4, 8), (3, 5), (6, 1), (5, 48)])
def test_each_head_has_its_own_weights_and_their_gradient(kernel_backend, heads, width):
    x, w, seed = drawn(NODES, heads, width), drawn(EDGES, heads), drawn(COUNT, heads, width)
    result, backward = pk.vjp(
        pk.segment_pool, x, TARGETS, ids=SOURCES, count=COUNT, weights=w, wrt=("x", "weights")
    )
    x_grad, w_grad = backward(seed)
    np.testing.assert_allclose(result, dense(x, w), 1e-5)
    np.testing.assert_allclose(x_grad, np.einsum("et,es,eh,thc->shc", INTO, FROM, w, seed), 1e-5)
    np.testing.assert_allclose(w_grad, (x[SOURCES] * seed[TARGETS]).sum(-1), 1e-5)


def test_a_mean_divides_each_head_by_its_own_weights(backend):
    x, w = drawn(NODES, 2, 4), drawn(EDGES, 2)
    np.testing.assert_allclose(passing("mean")(x, w), dense(x, w, "mean"), 1e-5)
    by_count = dense(x, w) / INTO.sum(0).clip(1)[:, None, None]
    np.testing.assert_allclose(passing("mean", divisor="count")(x, w), by_count, 1e-5)


def test_heads_follow_the_axis_and_the_axes_of_the_ids(backend):
    x, ids, w = drawn(2, NODES, 2, 3, 4), SOURCES.reshape(8, 5), drawn(8, 5, 2, 3)
    result, backward = pk.vjp(pk.gather_pool, x, ids, axis=1, weights=w, wrt="weights")
    np.testing.assert_allclose(result, (x[:, ids] * w[..., None]).sum(2), 1e-5)
    np.testing.assert_allclose(backward(np.ones_like(result)), x[:, ids].sum((0, -1)), 1e-5)


def test_a_scatter_takes_a_weight_for_every_element(backend):
    rows, w = drawn(EDGES, 11), drawn(EDGES, 11) ** 2
    result = pk.scatter(np.ones((COUNT, 11), np.float32), TARGETS, rows, weights=w, scale=2)
    np.testing.assert_allclose(result, 1 + 2 * INTO.T @ (w * rows), 1e-5)


@pytest.mark.parametrize("shape", [(EDGES, 3), (EDGES, 1), (EDGES, 2, 4, 1), (2, EDGES)])
def test_weights_must_match_the_leading_axes(shape):
    with pytest.raises(ValueError, match=r"leading axes of a row, \(2, 4\)"):
        passing()(drawn(NODES, 2, 4), drawn(*shape))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_pytorch_differentiates_them_twice(reduce):
    torch = pytest.importorskip("torch")
    inputs = [
        torch.tensor(each, dtype=float).requires_grad_() for each in (drawn(NODES, 2, 4), drawn(EDGES, 2))
    ]
    assert torch.autograd.gradcheck(passing(reduce), inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(passing(reduce), inputs, fast_mode=True)


def test_jax_maps_and_differentiates_them():
    jax = pytest.importorskip("jax")
    x, w, ids = drawn(NODES, 2, 4), drawn(4, 5, 2, 2), SOURCES.reshape(4, 5, 2)

    def gradients(bags):
        def loss(x, w):
            return (jax.vmap(bags, (None, 0, 0))(x, ids, w) ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(x, w)

    ours = gradients(lambda x, ids, w: pk.gather_pool(x, ids, weights=w))
    for found, expected in zip(
        ours, gradients(lambda x, ids, w: (x[ids] * w[..., None]).sum(1)), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-5)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_dask_may_cut_between_heads(reduce):
    da = pytest.importorskip("dask.array")
    x, w, seed = drawn(NODES, 3, 4), drawn(EDGES, 3), drawn(COUNT, 3, 4)

    def results(x, w):
        result, backward = pk.vjp(
            pk.segment_pool, x, TARGETS, reduce, ids=SOURCES, count=COUNT, weights=w, wrt=("x", "weights")
        )
        return result, *backward(seed)

    chunked = results(da.from_array(x, (5, 2, 3)), da.from_array(w, (25, 1)))
    for found, expected in zip(chunked, results(x, w), strict=True):
        np.testing.assert_allclose(found.compute(scheduler="sync"), expected, 1e-4, 1e-5)
