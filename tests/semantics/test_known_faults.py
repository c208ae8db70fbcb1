"""Inputs that other libraries got wrong.

Such faults often live on a second code path, so each case also runs as rows of an image, across channels in
both layouts, and, where its windows allow, repeated along a long row.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from cases.windows import as_floats, numpy_dtype

import poolkit as pk

nan, inf = math.nan, math.inf


@dataclass
class Fault:
    op: object
    x: list
    window: int
    expected: list
    options: dict = field(default_factory=dict)
    indices: list | None = None
    gradient: list | None = None  # from a gradient of ones
    dtype: str = "float32"

    @property
    def tiles(self):
        """Whether repeating the input repeats the result."""
        return self.op is not pk.adaptive_avg_pool and not set(self.options) - {"dtype", "p"}


CEIL = {"stride": 2, "padding": 1, "ceil_mode": True}
DILATED = {"stride": 1, "padding": 1, "dilation": 2}
FAULTS = {
    "nan_lost": Fault(
        pk.max_pool, [nan, 1, 2, 1, nan, 2, 1, 2, nan, nan, nan, nan], 3, [nan] * 4, indices=[0, 4, 8, 11]
    ),
    "nothing_beats_the_start": Fault(
        pk.max_pool, [-inf] * 4, 2, [-inf] * 2, indices=[0, 2], gradient=[1, 0, 1, 0]
    ),
    "ties_multiply_the_gradient": Fault(
        pk.max_pool, [1, 2, 2, 2], 4, [2], indices=[1], gradient=[0, 1, 0, 0]
    ),
    "padding_wins": Fault(pk.max_pool, [-3, -1, -2, -5], 2, [-3, -1, -5], {"padding": 1}),
    "window_past_the_data": Fault(pk.max_pool, [1, 2, 3, 4, 5], 2, [1, 3, 5], CEIL),
    "padded_divisor": Fault(pk.avg_pool, [3, 6, 9, 12], 3, [3, 9, 6], CEIL | {"divisor": "padded"}),
    "valid_divisor": Fault(pk.avg_pool, [3, 6, 9, 12], 3, [4.5, 9, 12], CEIL),
    "window_divisor": Fault(pk.avg_pool, [3, 6, 9, 12], 3, [3, 9, 4], CEIL | {"divisor": "window"}),
    "taps_leave_the_grid": Fault(pk.max_pool, [9, 1, 5, 2], 2, [1, 9, 2, 5], DILATED, indices=[1, 0, 3, 2]),
    "no_real_tap": Fault(pk.max_pool, [7], 2, [-inf], DILATED, indices=[-1], gradient=[0]),
    "same": Fault(pk.avg_pool, [1, 2, 4, 8], 3, [7 / 3, 6], {"stride": 2, "padding": "same"}),
    "same_lower": Fault(pk.avg_pool, [1, 2, 4, 8], 3, [1.5, 14 / 3], {"stride": 2, "padding": "same_lower"}),
    "adaptive_ends": Fault(pk.adaptive_avg_pool, [1, 2, 3, 4, 5], 3, [1.5, 3, 4.5]),
    "adaptive_grows": Fault(pk.adaptive_avg_pool, [1, 3], 3, [1, 2, 3]),
    "edges_darken": Fault(pk.avg_pool, [4] * 5, 2, [4, 4, 4], {"ceil_mode": True}),
    "float16_stalls": Fault(pk.avg_pool, [100] * 8192, 8192, [100], dtype="float16"),
    "bfloat16_stalls": Fault(pk.avg_pool, [100] * 8192, 8192, [100], dtype="bfloat16"),
    "huge_value_drifts": Fault(
        pk.avg_pool, [1e17] + [1] * 6, 3, [1e17 / 3, 1, 1, 1, 1], {"stride": 1}, dtype="float64"
    ),
    "nan_drifts": Fault(
        pk.avg_pool, [1, nan] + [1] * 5, 3, [nan, nan, 1, 1, 1], {"stride": 1}, dtype="float64"
    ),
    "huge_value_drifts_far": Fault(
        pk.avg_pool, [1e17] + [1] * 300, 101, [1e17 / 101] + [1] * 200, {"stride": 1}, dtype="float64"
    ),
    "nan_drifts_far": Fault(
        pk.avg_pool, [1, nan] + [1] * 299, 101, [nan, nan] + [1] * 199, {"stride": 1}, dtype="float64"
    ),
    "integer_rounding": Fault(
        pk.avg_pool,
        [-3, -2, -2, -1, 1, 2, 2, 3, 127, 127],
        2,
        [-2, -2, 2, 2, 127],
        {"dtype": "int8"},
        dtype="int8",
    ),
    "float_to_integer": Fault(
        pk.avg_pool, [-3, -2, -2, -1, 1, 2, 2, 3, 127, 127], 2, [-2, -2, 2, 2, 127], {"dtype": "int8"}
    ),
    "norm_of_negatives": Fault(pk.lp_pool, [-3, 4], 2, [7], {"p": 1}),
    "norm_overflows": Fault(pk.lp_pool, [3e20, 4e20], 2, [5e20]),
    "norm_at_zero": Fault(pk.lp_pool, [0, 0, 3, 4], 2, [0, 5], gradient=[0, 0, 0.6, 0.8]),
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


def check(fault, *, channels=None, last=False, repeats=1):
    """Along axis 0 of a vector, or of (length, channels) in either memory order."""

    def spread(row):
        row = np.tile(row, repeats)
        return row if channels is None else np.repeat(row[:, None], channels, 1)

    x = np.array(spread(fault.x), numpy_dtype(fault.dtype), order="C" if last else "F")
    tolerance = 1e-15 if fault.dtype == "float64" else 2e-7
    y = fault.op(x, fault.window, axes=0, **fault.options)
    np.testing.assert_allclose(as_floats(y), spread(fault.expected), rtol=tolerance)
    if fault.indices:
        y, indices = fault.op(x, fault.window, axes=0, return_indices=True, **fault.options)
        starts = np.arange(repeats).repeat(len(fault.indices)) * len(fault.x)
        np.testing.assert_array_equal(y, spread(fault.expected))
        np.testing.assert_array_equal(indices.T, spread(fault.indices).T + starts)
    if fault.gradient:
        y, backward = pk.vjp(fault.op, x, fault.window, axes=0, **fault.options)
        np.testing.assert_allclose(backward(np.ones_like(y)), spread(fault.gradient), rtol=tolerance)


@each_fault
def test_alone(backend, fault):
    check(fault)


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.tiles])
def test_along_a_long_row(backend, name):
    check(FAULTS[name], repeats=67)


@each_fault
@pytest.mark.parametrize("last", [False, True], ids=["channels_first", "channels_last"])
def test_across_channels(kernel_backend, fault, last):
    for channels in range(1, 34):
        check(fault, channels=channels, last=last)


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if "padding" in fault.options])
def test_at_the_ends_of_a_long_row(kernel_backend, name):
    """A padded case cannot be tiled, so its two ends are moved apart and compared with the reference."""
    fault = FAULTS[name]
    x = np.float32([*fault.x, *[-9] * (140 - len(fault.x) % 2), *fault.x])
    with pk.use_backend("reference"):
        expected = fault.op(x, fault.window, **fault.options)
    np.testing.assert_allclose(fault.op(x, fault.window, **fault.options), expected, rtol=2e-7)


def test_long_sums_do_not_stall(kernel_backend):
    assert pk.avg_pool(np.ones(2**25, np.float32), axes=0).tolist() == [1]


@pytest.mark.parametrize("axes", [0, 1, (0, 1)])
def test_long_sums_stay_accurate_in_either_direction(backend, axes):
    x = np.full((2**18, 3), 0.1, np.float32)
    x = x.T.copy() if axes == 1 else x
    np.testing.assert_allclose(pk.avg_pool(x, axes=axes), 0.1, rtol=3e-6)


@pytest.mark.slow
def test_offsets_past_two_to_the_31():
    x = np.zeros((33, 1, 8192, 8192), np.uint8)
    x[-1, -1, -1, -1] = 7
    y, indices = pk.max_pool(x, (2, 2), return_indices=True)
    assert (np.count_nonzero(y), y[-1, -1, -1, -1], indices[-1, -1, -1, -1]) == (1, 7, 2**26 - 1)


def test_strides_are_not_ignored(backend):
    assert pk.max_pool(np.arange(6)[::-1], 2).tolist() == [5, 3, 1]


def test_degenerate_sizes(backend):
    assert pk.max_pool(np.zeros((0, 3, 4, 4), np.float32), (2, 2)).shape == (0, 3, 2, 2)
    with pytest.raises(ValueError, match="window"):
        pk.max_pool(np.zeros(4), 0)
    with pytest.raises(ValueError, match="stride"):
        pk.max_pool(np.zeros(4), 2, stride=0)


@pytest.mark.parametrize("edge", ["wrap", "mirror"])
def test_padding_that_no_window_reaches_adds_no_gradient(backend, edge):
    _, backward = pk.vjp(pk.sum_pool, np.ones((2, 9)), 2, axes=0, padding=[(0, 1)], edge=edge)
    assert (backward(np.ones((1, 9))) == 1).all()
