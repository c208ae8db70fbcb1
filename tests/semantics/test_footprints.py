"""Footprints and constant edges, against SciPy, `np.pad` and the reference."""

import os

import dask.array as da
import numpy as np
import pytest
from cases.windows import FEATURES, SHAPED, on_reference, random_case
from safety.cases import Case, Tangent
from scipy import ndimage

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.dispatch import call

ROUNDS = int(os.environ.get("POOLKIT_TEST_ROUNDS", "1"))
SAME = {"stride": 1, "padding": "same"}
ELL = np.array([[1, 0, 0], [1, 0, 0], [1, 1, 0]], bool)


def disk(radius):
    return np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]) <= radius


@pytest.mark.parametrize("seed", range(36 * ROUNDS))
def test_random_calls_match_the_reference(kernel_backend, seed):
    rng, is_gradient = np.random.default_rng(seed), seed % 3 == 0
    features = [SHAPED[:1], SHAPED[1:], SHAPED][rng.integers(3)]
    features += tuple(name for name in FEATURES if name not in ("adaptive", "whole") and rng.random() < 0.35)
    case = random_case(rng, features, differentiable=is_gradient)
    print(case)
    case.check_backward() if is_gradient else case.check_forward()


@pytest.mark.parametrize("edge", ["constant", "reflect"])
def test_a_footprint_is_never_mirrored(backend, edge):
    x = np.random.default_rng(0).standard_normal((7, 9))
    options = {"footprint": ELL, "edge": edge, "cval": 0.5, **SAME}
    np.testing.assert_array_equal(
        pk.max_pool(x, **options), ndimage.maximum_filter(x, footprint=ELL, mode=edge, cval=0.5)
    )
    np.testing.assert_allclose(pk.sum_pool(x, **options), ndimage.correlate(x, 1 * ELL, mode=edge, cval=0.5))


def test_a_footprint_follows_the_order_of_axes(backend):
    x = np.arange(20).reshape(4, 5) ** 2
    found = pk.sum_pool(x, footprint=ELL[:, :2], axes=(1, 0), stride=1)
    np.testing.assert_array_equal(found, pk.sum_pool(x.T, footprint=ELL[:, :2], stride=1).T)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("radius", [2, 7, 18])
def test_disks_cross_strips_and_bands(radius, dtype):
    x = (np.random.default_rng(0).random((45, 4300)) * 255).astype(dtype)
    options = {"footprint": disk(radius), "edge": "nearest", **SAME}
    expected = ndimage.minimum_filter(x, footprint=disk(radius), mode="nearest")
    np.testing.assert_array_equal(pk.min_pool(x, **options), expected)
    sums = ndimage.correlate(x.astype(float), 1 * disk(radius), mode="nearest")
    np.testing.assert_allclose(pk.sum_pool(x, **options), sums, rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "options"),
    [("max", {}), ("avg", {"divisor": "padded"}), ("avg", {"skipna": True}), ("std", {"min_count": 3})],
)
def test_tangents_and_gradients_where_windows_overhang(op, options, kernel_backend):
    x = np.random.default_rng(0).standard_normal((2, 7, 21))
    x[0, 3, 4] = np.nan if "skipna" in options else 0
    arguments = {"x": x, "footprint": ELL, "edge": ("omit", "constant"), "cval": 0.5, **options}
    arguments |= {"stride": (1, 2), "padding": [(1, 1), (1, 0)], "ceil_mode": True}
    for case in (Tangent(f"{op}_pool", arguments), Case(f"{op}_pool", arguments, ("x",))):
        np.testing.assert_allclose(case.run()[-1], on_reference(case.run)[-1], atol=1e-12)


def test_constant_padding_needs_no_data(backend):
    options = {"padding": 2, "edge": "constant", "cval": 7}
    assert pk.sum_pool(np.zeros(0), 2, **options).tolist() == [14, 14]
    assert pk.min_pool(np.zeros(0, int), footprint=[False, True], **options).tolist() == [7, 7]


def test_dask_tells_footprints_apart():
    x = da.arange(4, chunks=2)
    first, second = da.compute(*(pk.sum_pool(x, footprint=each) for each in ([True, False], [False, True])))
    assert (first.tolist(), second.tolist()) == ([0, 2], [1, 3])


def test_one_kernel_serves_every_footprint():
    x = np.zeros((64, 300), np.uint8)
    assert len({pk.explain(pk.min_pool, x, footprint=disk(r), **SAME).source for r in range(8, 20)}) == 1


def test_a_footprint_is_a_setting(monkeypatch):
    x, footprint = np.float32([1, 2, 4, 8]), np.array([True, False, True])
    assert pk.sum_pool(x, footprint=footprint, stride=1).tolist() == [5, 10]
    with monkeypatch.context() as patch:
        patch.setattr(call, "make_route", None)  # which only a call that is checked afresh needs
        assert pk.sum_pool(x, footprint=footprint.copy(), stride=1).tolist() == [5, 10]
    footprint[1:] = True, False
    assert pk.sum_pool(x, footprint=footprint, stride=1).tolist() == [3, 6]


def test_a_full_footprint_is_a_window():
    x = np.zeros((5, 6))
    problems = [
        describe_call(pk.max_pool, x, **options).problem
        for options in ({"window": (2, 3)}, {"footprint": np.ones((2, 3), bool)})
    ]
    assert problems[0] == problems[1]


def test_divisors_count_the_footprint(backend):
    def means(divisor):
        options = {"stride": 2, "padding": (1, 0), "ceil_mode": True, "divisor": divisor}
        return pk.avg_pool(
            [6.0, 12, 18, 24, 30], footprint=[True, False, True, True, True], **options
        ).tolist()

    assert means("valid") == [18, 22]
    assert means("padded") == [13.5, 22]
    assert means("window") == [13.5, 16.5]


def test_constant_padding_counts_but_has_no_index_or_gradient(backend):
    x, options = np.float32([3, -1, -2, 3]), {"padding": 1, "edge": "constant", "cval": 3}
    (y, indices), backward = pk.vjp(pk.max_pool, x, 2, return_indices=True, **options)
    assert (y.tolist(), indices.tolist()) == ([3, -1, 3], [-1, 1, 3])  # the first of equals wins
    assert backward(np.float32([1, 2, 4])).tolist() == [0, 2, 0, 4]
    y, backward = pk.vjp(pk.avg_pool, x, 2, where=x < 0, **options)
    assert y.tolist() == [3, -1.5, 3]
    assert backward(np.float32([1, 2, 4])).tolist() == [0, 1, 1, 0]


def test_cval_may_change_from_call_to_call(backend):
    for cval in (0.3, 0.7, np.nan):
        found = pk.sum_pool(np.ones(2), 2, padding=1, edge="constant", cval=cval, skipna=True)
        assert found.tolist() == [1 + np.nan_to_num(cval)] * 2


@pytest.mark.parametrize(
    ("options", "error", "way_out"),
    [
        ({"footprint": np.zeros((2, 2), bool)}, ValueError, "Set at least one tap"),
        ({"footprint": np.zeros((0, 2), bool)}, ValueError, "Set at least one tap"),
        ({"footprint": np.ones((2, 2), np.uint8)}, TypeError, "Pass footprint != 0"),
        ({"footprint": np.ones((1, 2, 2), bool)}, ValueError, "one for each axis to pool"),
        ({"footprint": ELL, "axes": 0}, ValueError, "one for each of them"),
        ({"footprint": ELL, "window": (3, 3)}, ValueError, "one or the other"),
        ({"window": (2, 2), "padding": 1, "edge": "constant", "cval": -1}, ValueError, "or convert x"),
    ],
)
def test_bad_settings_name_the_way_out(options, error, way_out):
    with pytest.raises(error, match=way_out):
        pk.max_pool(np.zeros((4, 4), np.uint8), **options)


SHAPES = {"footprint": ELL, "edge": ("constant", "reflect"), "cval": 0.5, **SAME}


@pytest.mark.parametrize("op", [pk.max_pool, pk.avg_pool, pk.std_pool])
def test_every_framework_agrees(op):
    torch, jax = map(pytest.importorskip, ("torch", "jax"))
    x = np.random.default_rng(0).standard_normal((9, 11)).astype(np.float32)
    y, backward = pk.vjp(op, x, **SHAPES)
    tensor = torch.tensor(x, requires_grad=True)
    pooled = op(tensor, **SHAPES)
    traced, pull_back = jax.vjp(jax.jit(lambda x: op(x, **SHAPES)), x)
    lazy, back = pk.vjp(op, da.from_array(x, 3), **SHAPES)
    for found, gradient in [
        (pooled.detach(), torch.autograd.grad(pooled, tensor, pooled)[0]),
        (traced, pull_back(traced)[0]),
        (lazy, back(lazy)),
    ]:
        np.testing.assert_allclose(found, y, atol=1e-6)
        np.testing.assert_allclose(gradient, backward(y), atol=1e-5)


def test_pytorch_compiles_and_exports_a_footprint():
    torch = pytest.importorskip("torch")

    class Dilate(torch.nn.Module):
        def forward(self, x):
            return pk.max_pool(x, **SHAPES)

    x = torch.arange(30.0).reshape(5, 6).sin()
    assert torch.equal(torch.export.export(Dilate(), (x,)).module()(x), Dilate()(x))
    assert torch.equal(torch.compile(Dilate(), backend="aot_eager")(x), Dilate()(x))
