"""A window's cost follows the data that it covers, however far it reaches past them."""

import numpy as np
import pytest
from cases.windows import Case

import poolkit as pk

SERIES = np.random.default_rng(0).normal(size=200_000).astype(np.float32)


@pytest.mark.parametrize("op", [pk.max_pool, pk.avg_pool, pk.lp_pool])
def test_a_vast_causal_window_is_planned_as_one_of_the_datas_length(op):
    vast, fitting = (pk.explain(op, SERIES, n, stride=1, padding="causal") for n in (2**31, SERIES.size))
    assert str(vast) == str(fitting)


def test_a_vast_causal_maximum_is_a_running_one(backend):
    x = SERIES if backend == "cpu" else SERIES[:300]
    (y, indices), backward = pk.vjp(pk.max_pool, x, 2**31, stride=1, padding="causal", return_indices=True)
    np.testing.assert_array_equal(y, np.maximum.accumulate(x))
    np.testing.assert_array_equal(x[indices], y)
    np.testing.assert_array_equal(backward(np.ones_like(y)), np.bincount(indices, minlength=x.size))


def listed(x, window, stride, dilation, padding, ceil_mode):
    """Each window's taps, with NaN for padding and infinity for the overhang."""
    padded = np.pad(np.pad(x, padding, constant_values=np.nan), (0, stride), constant_values=np.inf)
    outputs = len(
        pk.max_pool(x, window, stride=stride, dilation=dilation, padding=padding, ceil_mode=ceil_mode)
    )
    return padded[np.arange(outputs)[:, None] * stride + np.arange(window) * dilation]


@pytest.mark.parametrize(
    ("stride", "dilation", "padding", "ceil_mode"),
    [(1, 1, (250, 260), False), (3, 2, (998, 1), True), (2, 3, (4, 1500), False), (1, 1, (0, 470), False)],
)
def test_idle_taps_still_count_in_divisors_and_tap_numbers(
    kernel_backend, stride, dilation, padding, ceil_mode
):
    x = SERIES[:40].astype(np.float64)
    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "ceil_mode": ceil_mode}
    taps = listed(x, 500, **geometry)
    present = np.isfinite(taps)
    counts = {"valid": present.sum(1), "padded": (taps != np.inf).sum(1), "window": 500}
    for divisor, count in counts.items():
        found = pk.avg_pool(x, 500, divisor=divisor, **geometry)
        np.testing.assert_allclose(found, taps.sum(1, where=present) / np.maximum(count, 1), atol=1e-14)
    _, numbers = pk.max_pool(x, 500, return_indices="window", **geometry)
    winners = np.where(present, taps, -np.inf).argmax(1)
    np.testing.assert_array_equal(numbers, np.where(present.any(1), winners, 2**16 - 1))


@pytest.mark.parametrize("edge", ["wrap", "reflect", "mirror", "nearest"])
def test_the_gradient_of_wide_repeating_padding(kernel_backend, edge):
    mode = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}.get(edge, edge)
    for size, padding in [(1, (5, 4)), (2, (7, 0)), (37, (150, 111)), (100_000, (100_000, 99_999))]:
        sources = np.pad(np.arange(size), padding, mode)
        seed = np.random.default_rng(size).integers(-8, 8, sources.size).astype(np.float32)
        _, backward = pk.vjp(pk.sum_pool, SERIES[:size], 1, padding=padding, edge=edge)
        np.testing.assert_array_equal(backward(seed), np.bincount(sources, seed))


def test_padding_that_repeats_the_data_vastly_along_several_axes_is_refused():
    x = np.arange(16.0).reshape(4, 4)
    options = {"stride": 1, "padding": "same", "edge": "wrap"}
    with pytest.raises(ValueError, match="one axis at a time"):
        pk.avg_pool(x, (2**17, 2**17), **options)
    assert (pk.avg_pool(pk.avg_pool(x, 2**17, axes=0, **options), 2**17, axes=1, **options) == 7.5).all()


def test_tap_numbers_of_a_vast_window(kernel_backend):
    x = SERIES if kernel_backend == "cpu" else SERIES[:3000]
    y, numbers = pk.max_pool(x, 2**31, stride=1, padding="causal", return_indices="window")
    np.testing.assert_array_equal(y, np.maximum.accumulate(x))
    np.testing.assert_array_equal(x[np.arange(x.size) + numbers - (2**31 - 1)], y)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize("window", [(100, 200), (2**20, 2**20)])
def test_tap_numbers_of_windows_that_are_vast_along_two_axes(kernel_backend, window, dtype):
    x = (SERIES[:1200] * 20).astype(dtype).reshape(30, 40)
    Case(
        "min_pool", x, window, {"stride": 1, "padding": "causal", "return_indices": "window"}
    ).check_forward()
