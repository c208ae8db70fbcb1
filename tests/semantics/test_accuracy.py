"""Results are rounded once, and derivatives are as accurate as results."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.frameworks.host import solve as execute
from poolkit.spec.dtypes import dtype_of


def gradient(op, x, *args, seed=1, **options):
    y, backward = pk.vjp(op, x, *args, **options)
    return backward(np.full(y.shape, seed, x.dtype))


def last_place(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


NORMS = [
    (np.float16, [40000] * 4, 2, None),  # the norm overflows
    (np.float32, [3e38] * 4, 3, None),
    (np.float64, [1e308] * 4, 2, None),
    (np.float32, [1e-44, 1e-44, 0, 3e-45], 2, None),  # it is subnormal
    (ml_dtypes.bfloat16, [1] * 4, 100, None),  # the power magnifies its rounding
    (np.float32, [1.1, -1.0999, 1.0995, 1.098], 1000, None),
    (np.float32, [1e30, 1, -1e-10, 1e-30], 1.01, None),  # the ratio underflows
    (np.float32, [0.1, 0.2, -0.3, 0.1], 2, np.int8),  # it is stored as 0
    (np.float32, [0.1, 0.2, -0.3, 0.1], np.inf, np.float16),
]


@pytest.mark.parametrize(("dtype", "values", "p", "result"), NORMS)
def test_the_derivatives_of_a_norm_do_not_depend_on_how_it_is_stored(
    kernel_backend, dtype, values, p, result
):
    x = np.array(values, dtype)
    ratios = x.astype(np.float64) / np.abs(x.astype(np.float64)).max()
    shares = np.sign(ratios) * np.abs(ratios) ** (p - 1) * (np.abs(ratios) ** p).sum() ** (1 / p - 1)
    tolerance = last_place(dtype) * (0.5 if x.itemsize < 4 else 3)
    for name in (kernel_backend, "reference"):
        with pk.use_backend(name):
            found = gradient(pk.lp_pool, x, 4, p=p, dtype=result)
            np.testing.assert_allclose(found.astype(np.float64), shares, rtol=tolerance)
            if result is None:
                pool = describe_call(pk.lp_pool, x, 4, p=p).problem.recording(["x"])
                operands = dict(zip(pool.outputs, execute(pool, [x]), strict=True))
                operands |= {"x": x, "seed": np.array([0, 0, 0, 1], dtype)}
                step = pool.tangent("x", dtype_of(dtype))
                (tangent,) = execute(step.problem, [operands[source] for source in step.sources])
                np.testing.assert_allclose(tangent.astype(np.float64), shares[3], rtol=tolerance)


def test_an_element_under_more_windows_than_float32_counts():
    assert gradient(pk.adaptive_avg_pool, np.float32([1]), 2**25).tolist() == [2**25]


@pytest.mark.parametrize(
    ("op", "window", "options", "readers"),
    [
        (pk.adaptive_avg_pool, 60_000, {}, 60_000),
        (pk.adaptive_max_pool, 60_000, {}, 60_000),
        (pk.sum_pool, 1, {"padding": (60_000, 0), "edge": "nearest"}, 60_001),
        (pk.sum_pool, 1, {"padding": 30_000, "edge": "wrap"}, 60_001),
        (pk.max_pool, 64, {"padding": (60_063, 0), "stride": 1, "edge": "nearest"}, 60_001),
        (pk.sum_pool, 64, {"padding": (1_063, 0), "stride": 1, "edge": "reflect"}, 64_064),
        (pk.lp_pool, 60_000, {"padding": 59_999, "stride": 1}, 60_000),
    ],
)
def test_a_long_sum_in_a_gradient_does_not_drift(backend, op, window, options, readers):
    found = gradient(op, np.float32([1]), window, seed=0.1, **options)
    np.testing.assert_allclose(found, readers * float(np.float32(0.1)), rtol=4e-7)


def nearest(number, dtype):
    """By exact distance, among the neighbours of an estimate."""
    bits = np.array(float(number)).astype(dtype).view(f"u{np.dtype(dtype).itemsize}")
    around = np.array([int(bits) + step for step in (-1, 0, 1)], bits.dtype)
    pairs = zip(around.view(dtype).astype(np.float64).tolist(), around.tolist(), strict=True)
    return min(pairs, key=lambda pair: (abs(Fraction(pair[0]) - number), pair[1] % 2))[0]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["sum", "mean"])
def test_wide_integers_are_rounded_once(backend, op, dtype):
    count, kept = 5, ml_dtypes.finfo(dtype).nmant + 1
    scale = count if op == "mean" else 1
    ties = [
        ((2**kept + odd) << (top - kept)) * scale
        for top in (55, 60, 62 if scale > 1 else 65)
        for odd in (1, 3)
    ]
    totals = [sign * (tie + nudge) for tie in ties for nudge in (-1, 0, 1) for sign in (1, -1)]
    totals += [2**60 + 2**36 + 1, 7]
    x = np.array([[(total + n) // count for n in range(count)] for total in totals], np.int64)
    expected = [nearest(Fraction(total, scale), dtype) for total in totals]
    pooled = (pk.sum_pool if op == "sum" else pk.avg_pool)(x, (count,), dtype=dtype)
    assert pooled.astype(np.float64).ravel().tolist() == expected
    bags = pk.segment_pool(x.ravel(), np.arange(x.size) // count, op, out=np.empty(len(x), dtype))
    assert bags.astype(np.float64).tolist() == expected


@pytest.mark.parametrize(("dtype", "value", "p"), [("float16", 40000, 2), ("bfloat16", 1, 100)])
def test_frameworks_keep_the_true_norm_for_derivatives(dtype, value, p):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    share = pytest.approx(4 ** (1 / p - 1), rel=last_place(dtype_of(dtype).numpy) / 2)

    def norm(x):
        return pk.lp_pool(x, 4, p=p)[0]

    for library, x in (
        (torch.func, torch.full((4,), value, dtype=getattr(torch, dtype))),
        (jax, jax.numpy.full(4, value, dtype)),
    ):
        assert float(library.grad(norm)(x)[0]) == share
        assert float(library.jacfwd(norm)(x)[0]) == share


@pytest.mark.parametrize("chunk", [1, 4])
def test_dask_is_as_accurate(chunk):
    da = pytest.importorskip("dask.array")
    x = da.from_array(np.full(4, 40000, np.float16), chunk)
    assert gradient(pk.lp_pool, x, axes=0).compute().tolist() == [0.5] * 4
    x = da.from_array(np.int64([2**60, 2**36, 1, 0]), chunk)
    assert pk.sum_pool(x, axes=0, dtype=np.float32).compute().item() == 2**60 + 2**37
    assert pk.avg_pool(x, axes=0, dtype=np.float32).compute().item() == 2**58 + 2**35
