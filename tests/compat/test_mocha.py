import numpy as np
import pytest
from cases.windows import assert_close, assert_same_bits
from compat import classic_loops as loops

from poolkit.compat import mocha

CASES = [(*case, "f8" if number % 3 == 2 else "f4") for number, case in enumerate(loops.MOCHA_GEOMETRIES)]
each_case = pytest.mark.parametrize(("shape", "kernel", "stride", "pad", "dtype"), CASES)


@each_case
def test_max_matches_plain_loops(backend, shape, kernel, stride, pad, dtype):
    rng = np.random.default_rng(0)
    x = loops.awkward(rng, shape, dtype)
    out, mask = mocha.max_pooling(x, kernel, stride, pad)
    for pair in zip((out, mask), loops.mocha_max(x, kernel, stride, pad), strict=True):
        assert_same_bits(*pair)
    grad = rng.integers(1, 9, out.shape).astype(dtype)
    assert_same_bits(
        mocha.max_pooling_backward(grad, mask, shape), loops.mocha_max_backward(grad, mask, shape)
    )


@each_case
def test_mean_matches_plain_loops(backend, shape, kernel, stride, pad, dtype):
    x, geometry = np.random.default_rng(0).random(shape).astype(dtype), (kernel, stride, pad)
    out, slack = mocha.mean_pooling(x, *geometry), 4 * np.finfo(dtype).eps
    assert_close(out, loops.mocha_mean(x, *geometry), slack)
    expected = loops.mocha_mean_backward(out, shape, *geometry)
    assert_close(mocha.mean_pooling_backward(out, shape, *geometry), expected, slack)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mocha.max_pooling(x[0], (2, 2), (2, 2), (0, 0)), ValueError, "num, channels"),
        (lambda x: mocha.mean_pooling(x, (9, 2), (2, 2), (0, 0)), ValueError, "does not fit"),
        (lambda x: mocha.mean_pooling(x, (2, 2), (2, 2), (-1, 0)), ValueError, "pad"),
        (
            lambda x: mocha.mean_pooling_backward(x, x.shape, (2, 2), (2, 2), (0, 0)),
            ValueError,
            "grad has shape",
        ),
        (lambda x: mocha.max_pooling_backward(x, np.full(x.shape, 4), x.shape), IndexError, "holds 4"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((1, 1, 2, 2)))
