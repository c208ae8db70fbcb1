"""Weighted averages of windows."""

import numpy as np
import pytest
from cases.windows import FEATURES, SHAPED, random_case

import poolkit as pk

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((3, 8, 9)), RNG.random((8, 1))
X[0, 1, 2] = X[1, :2, :2] = np.nan
OPTIONS = {"stride": 1, "padding": 1, "skipna": True, "where": RNG.random(9) < 0.8, "min_count": 2}


@pytest.mark.parametrize("seed", range(18))
def test_random_calls_match_the_reference(kernel_backend, seed):
    rng, is_gradient = np.random.default_rng(seed), seed % 3 == 0
    features = [name for name in (*FEATURES[:6], "large", *SHAPED) if rng.random() < 0.3]
    case = random_case(rng, ["weights", *features], differentiable=is_gradient)
    print(case)
    case.check_backward() if is_gradient else case.check_forward()


def test_it_is_numpys_average(backend):
    blocks, weights = (each.reshape(4, 2, 3, 3) for each in np.broadcast_arrays(X[2], W))
    np.testing.assert_allclose(pk.avg_pool(X[2], (2, 3), weights=W), np.average(blocks, (1, 3), weights))


def test_weights_that_sum_to_zero_leave_a_window_empty(backend):
    x, weights = np.array([1.0, 2, 3, 4, 5, 7]), np.array([1.0, -1, 0, 0, 1, 3])
    y, backward = pk.vjp(pk.avg_pool, x, 2, weights=weights, wrt=("x", "weights"))
    np.testing.assert_array_equal(y, [np.nan, np.nan, 6.5])
    dx, dw = backward(np.array([np.nan, 1, 4]))
    assert (dx.tolist(), dw.tolist()) == ([0, 0, 0, 0, 1, 3], [0, 0, 0, 0, -1.5, 0.5])
    assert pk.avg_pool(x, 2, weights=weights, fill=0).tolist() == [0, 0, 6.5]
    assert pk.avg_pool(np.ma.masked_equal(x, 7), 2, weights=weights).tolist() == [None, None, 5]


def test_another_divisor_is_refused():
    with pytest.raises(ValueError, match="Leave divisor out"):
        pk.avg_pool(X, (2, 2), weights=W, divisor="window")


@pytest.mark.parametrize(
    "shape", [{"window": (2, 2)}, {"footprint": np.eye(3, dtype=bool), "edge": "constant"}]
)
def test_every_framework_gives_the_same_gradients(shape):
    torch, jax, da = map(pytest.importorskip, ("torch", "jax", "dask.array"))

    def mean(x, weights):
        return pk.avg_pool(x, weights=weights, fill=0, **shape, **OPTIONS)

    options = {"weights": W, "fill": 0, **shape, **OPTIONS}
    y, backward = pk.vjp(pk.avg_pool, X, wrt=("x", "weights"), **options)
    expected = backward(y)

    tensors = [torch.tensor(each, requires_grad=True) for each in (X, W)]
    found = [torch.autograd.grad(mean(*tensors), tensors, torch.tensor(y))]
    with jax.enable_x64():
        found.append(jax.vjp(mean, X, W)[1](y))
    lazy, backward = pk.vjp(pk.avg_pool, da.from_array(X, 4), wrt=("x", "weights"), **options)
    found.append(backward(lazy))
    for gradients in found:
        for pair in zip(gradients, expected, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-12)


@pytest.mark.parametrize("learns_weights", [False, True])
def test_pytorch_has_tangents_and_second_derivatives(learns_weights):
    torch = pytest.importorskip("torch")
    inputs = torch.tensor(X[2, :4, :4], requires_grad=True), torch.tensor(W[:4], requires_grad=learns_weights)

    def mean(x, weights):
        return pk.avg_pool(x, footprint=np.eye(2, dtype=bool), stride=1, weights=weights) ** 2

    assert torch.autograd.gradcheck(mean, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(mean, inputs)


def test_dask_joins_windows_that_span_chunks(monkeypatch):
    da, parts = map(pytest.importorskip, ("dask.array", "poolkit.frameworks.dask.parts"))
    monkeypatch.setattr(parts, "ASSEMBLED_BYTES", 0)
    options = {"axes": (1, 2), "weights": W * (np.arange(9) > 3), "skipna": True}
    (y, backward), (lazy, back) = (pk.vjp(pk.avg_pool, x, **options) for x in (X, da.from_array(X, 4)))
    np.testing.assert_allclose(lazy, y)
    np.testing.assert_allclose(back(lazy), backward(y))
