"""Small windows, whose means of bytes and maxima of NaN have loops of their own."""

import numpy as np
import pytest
from cases.windows import assert_same_bits, on_reference

import poolkit as pk


@pytest.mark.parametrize("shape", [(150, 203), (40, 2100), (30, 90, 3)])
@pytest.mark.parametrize("window", [(3, 3), (2, 2), (2, 3), (4, 4)])
def test_means_of_bytes_round_half_to_even(shape, window):
    rng = np.random.default_rng(0)
    x = (rng.integers(0, 256, shape) * np.linspace(0, 4, np.prod(shape)).reshape(shape)).clip(0, 255)
    x, options = x.astype(np.uint8), {"axes": (0, 1), "stride": 1, "padding": "same"}
    expected = np.rint(on_reference(pk.avg_pool, x, window, dtype="float64", **options))
    np.testing.assert_array_equal(pk.avg_pool(x, window, dtype="uint8", **options), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (1, 1), (2, 1), (3, 0)])
def test_the_last_nan_wins_in_data_that_begin_clean(dtype, stride, padding):
    rng = np.random.default_rng(0)
    x = rng.choice([0.0, -0.0, -1.0], (300, 301)).astype(dtype)
    x[100:] = np.where(rng.random((200, 301)) < 0.1, rng.choice([np.nan, -np.nan], (200, 301)), x[100:])
    options = {"stride": stride, "padding": padding}
    assert_same_bits(pk.max_pool(x, (3, 3), **options), on_reference(pk.max_pool, x, (3, 3), **options))
