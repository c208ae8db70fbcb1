"""Norms of small whole exponents are plain sums of powers, and the rest are scaled. Both must stay finite."""

import numpy as np
import pytest

import poolkit as pk


@pytest.mark.parametrize("p", [2, 3, 6, 7])
def test_a_norm_and_its_gradient_at_the_ends_of_the_range(backend, p):
    x = np.array([[0, 0], [-3, 0], [2e38, -2e38], [1e-37, 1e-37], [3, -4]], np.float32)
    y, backward = pk.vjp(pk.lp_pool, x, (2,), p=p)
    root, last = 2 ** (1 / p), (3**p + 4**p) ** (1 / p)
    np.testing.assert_allclose(y[:, 0], [0, 3, 2e38 * root, 1e-37 * root, last], rtol=1e-6)
    shares = [0, -1, root ** (1 - p), root ** (1 - p), (3 / last) ** (p - 1)]
    np.testing.assert_allclose(backward(np.ones_like(y))[:, 0], shares, rtol=1e-5)
    np.testing.assert_array_equal(
        pk.lp_pool(np.float32([np.inf, 1, np.nan, np.inf]), 2, p=p), [np.inf, np.nan]
    )


def test_the_reference_gives_a_norm_whose_root_alone_would_overflow():
    with pk.use_backend("reference"):
        norm = pk.lp_pool(np.full(4, 2.0**-1000), 4, p=2.0**-9)
        steeper = pk.lp_pool(np.full(8, 2.0**-1000), 8, p=2.0**-9)
    assert (norm.item(), steeper.item()) == (2.0**24, 2.0**536)


def test_exponents_that_change_from_call_to_call_each_keep_their_accuracy():
    x = np.float32([1.1, -1.0999, 0.7, 1e-30])
    sizes = np.abs(x.astype(np.float64))
    for p in (2.5, 1.01, 1.5, 300.5, 7.9, 0.3):
        norm = (sizes**p).sum() ** (1 / p)
        y, backward = pk.vjp(pk.lp_pool, x, 4, p=p)
        shares = np.sign(x) * (sizes / norm) ** (p - 1)
        np.testing.assert_allclose(backward(np.ones_like(y)), shares, rtol=1e-6, atol=1e-37)
