"""What a window gives when it has too few elements, and an axis when it has none."""

import numpy as np
import pytest

import poolkit as pk


@pytest.mark.parametrize("divisor", ["valid", "window"])
def test_an_average_of_nothing_is_nan_and_has_no_gradient(backend, divisor):
    x, options = np.float32([1, 2, 3, 5]), {"where": np.array([0, 0, 1, 1]), "divisor": divisor}
    y, backward = pk.vjp(pk.avg_pool, x, 2, **options)
    np.testing.assert_array_equal(y, [np.nan, 4])
    assert backward(np.float32([np.nan, 1])).tolist() == [0, 0, 0.5, 0.5]
    assert pk.avg_pool(x, 2, fill=0, **options).tolist() == [0, 4]


@pytest.mark.parametrize("op", [pk.max_pool, pk.min_pool])
def test_an_integer_extremum_has_no_value_of_its_own_for_a_short_window(op):
    x, options = np.int16([3, 3, 5]), {"window": 2, "ceil_mode": True, "min_count": 2}
    with pytest.raises(ValueError, match=r"fill=.*float dtype"):
        op(x, **options)
    assert op(x, fill=-1, **options).tolist() == [3, -1]
    np.testing.assert_array_equal(op(x, dtype=np.float32, **options), [3, np.nan])
    assert op(np.ma.masked_array(x), **options).tolist() == [3, None]


@pytest.mark.parametrize("padding", ["same", "same_lower", "causal"])
@pytest.mark.parametrize("edge", ["omit", "reflect"])
@pytest.mark.parametrize("op", [pk.max_pool, pk.avg_pool, pk.lp_pool])
def test_named_padding_keeps_an_empty_axis_empty(backend, op, padding, edge):
    x = np.zeros((2, 0, 5), np.float32)
    y, backward = pk.vjp(op, x, (3, 3), stride=2, padding=padding, edge=edge)
    assert (y.shape, backward(y).shape) == ((2, 0, 3), x.shape)
