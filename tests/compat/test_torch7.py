import numpy as np
import pytest
from cases.windows import assert_same_bits
from compat.classic_loops import awkward, torch7_max

from poolkit.compat.torch7 import temporal_max_pooling, temporal_max_pooling_backward


@pytest.mark.parametrize(
    ("dtype", "features", "window", "stride"),
    [("f2", 33, 2, None), ("f4", 17, 3, 1), ("f4", 1, 2, 3), ("f8", 5, 4, 2), ("f4", 8, 40, 1)],
)
def test_both_passes_match_plain_loops(backend, dtype, features, window, stride):
    rng, step = np.random.default_rng(0), stride or window
    x = awkward(rng, (2, 45, features), dtype)
    out, indices = temporal_max_pooling(x, window, stride)
    for pair in zip((out, indices), torch7_max(x, window, step), strict=True):
        assert_same_bits(*pair)

    grad, expected = rng.integers(1, 9, out.shape).astype(dtype), np.zeros_like(x)
    for b, t, f in np.ndindex(grad.shape):
        expected[b, t * step + indices[b, t, f], f] += grad[b, t, f]
    assert_same_bits(temporal_max_pooling_backward(grad, indices, 45, window, stride), expected)


def test_a_window_without_a_winner_does_not_inherit_an_index(backend):
    out, indices = temporal_max_pooling(np.float32([[1, np.nan, -np.inf], [2, np.nan, -np.inf]]), 2)
    assert out.tolist() == [[2, np.finfo("f4").min, np.finfo("f4").min]]
    assert indices.tolist() == [[1, 0, 0]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: temporal_max_pooling(np.ones((2, 3)), 3), ValueError, "kW=3.*2 frames"),
        (lambda: temporal_max_pooling(np.ones(4), 2), ValueError, r"\(time, feature\)"),
        (lambda: temporal_max_pooling(np.ones((4, 1)), 2, 0), ValueError, "dW"),
        (lambda: temporal_max_pooling(np.ones((4, 1), int), 2), TypeError, "floats"),
        (lambda: temporal_max_pooling_backward(np.ones((1, 1)), [[0]], 4, 2), ValueError, r"\(2, 1\)"),
        (lambda: temporal_max_pooling_backward(np.ones((1, 1)), [[2]], 2, 2), IndexError, "indices holds 2"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
