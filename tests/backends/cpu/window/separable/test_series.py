"""Long windows along a series against the reference, with operands and scratch between guard pages."""

import numpy as np
import pytest
from cases.targets import use_target
from cases.windows import Case, assert_same_bits, random_values
from safety.guards import Guards

import poolkit as pk
from poolkit.backends.cpu.target import host_targets
from poolkit.backends.cpu.window.separable import series_schedule
from poolkit.dispatch.cache import forget_plans


@pytest.fixture
def small_blocks(monkeypatch):
    """Gives short series many blocks and tiles."""
    monkeypatch.setattr(series_schedule, "BLOCK", 64)
    monkeypatch.setattr(series_schedule, "TILE", 300)
    monkeypatch.setattr(series_schedule, "TILE_WINDOWS", 1)
    monkeypatch.setattr(series_schedule, "LEAST_WINDOW", 65)
    forget_plans()
    yield
    forget_plans()


def check(op, x, window, **options):
    options = {"stride": 1, "padding": "causal", **options}
    assert pk.explain(getattr(pk, f"{op}_pool"), x, (window,), **options).kernel.endswith("(series)")
    with Guards().installed() as guards:
        for side in ("front", "back"):
            guards.use(side)
            forget_plans()
            Case(f"{op}_pool", x, (window,), options, window).check_forward()


def series(dtype, shape=(2, 1103)):
    rng = np.random.default_rng(0)
    x = random_values(rng, shape, dtype, plain=True)
    if "float" in dtype:
        x[0].flat[[5, 400, 420, 900]] = [-np.inf, np.nan, -np.nan, np.inf]
    return x


@pytest.mark.parametrize("target", [target.name for target in host_targets()])
@pytest.mark.parametrize(("op", "dtype"), [("avg", "float64"), ("max", "float32"), ("min", "uint8")])
def test_windows_on_either_side_of_a_block(op, dtype, target, small_blocks):
    with use_target(target):
        for window in (65, 66, 128, 129, 130, 333, 1103, 5000):
            check(op, series(dtype), window)


@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [
        ("sum", "float32", {"padding": 0}),
        ("sum", "int64", {"padding": [(450, 700)]}),
        ("avg", "uint8", {"padding": "same", "dtype": "uint8", "divisor": "padded"}),
        ("avg", "bfloat16", {"skipna": True, "min_count": 100}),
        ("avg", "float64", {"padding": "same", "edge": "reflect"}),
        ("max", "int16", {"padding": "same", "edge": "wrap"}),
        ("sum", "int16", {"padding": "same", "edge": "constant", "cval": 3}),
        ("min", "float16", {"where": np.arange(1103) % 400 > 310}),
        ("max", "float64", {"where": np.arange(1103) % 400 > 10, "padding": "same", "edge": "nearest"}),
        ("min", "float32", {"padding": "same", "edge": "constant", "cval": np.nan}),
        ("max", "float32", {"skipna": True}),
        ("max", "bool", {"padding": [(0, 9)]}),
        ("std", "float64", {"skipna": True, "ddof": 1}),
        ("avg", "float32", {"weights": 1.0 + np.arange(1103, dtype=np.float32) % 3}),
        ("avg", "float32", {"post": [pk.post.relu()]}),
    ],
)
def test_types_edges_and_masks(op, dtype, options, small_blocks):
    check(op, series(dtype), 301, **options)


def test_series_that_lie_apart(small_blocks):
    check("sum", series("float64", (4, 5, 700))[1:, ::2, 50:], 200)


@pytest.mark.parametrize("op", ["max", "min"])
def test_the_first_of_two_zeros_wins(op, small_blocks):
    x = np.random.default_rng(0).choice([0.0, -0.0], 1500)
    assert_same_bits(getattr(pk, f"{op}_pool")(x, 400, stride=1), x[:1101])


@pytest.mark.parametrize("poison", [1e300, np.inf, np.nan])
def test_an_outlier_changes_only_its_own_windows(poison):
    x = np.ones(40_000)
    x[12_345] = poison
    expected = np.full(35_001, 5000.0)
    expected[12_345 - 4999 : 12_346] = poison
    np.testing.assert_array_equal(pk.sum_pool(x, 5000, stride=1), expected)


@pytest.mark.parametrize("skew", [0, 1])
def test_sums_have_the_same_bits_under_any_tiling_and_when_streamed(skew, monkeypatch):
    x, memory = np.random.default_rng(0).normal(size=100_001), np.zeros(100_020)
    expected = pk.avg_pool(x, 7001, stride=1, padding="causal")
    monkeypatch.setattr(series_schedule, "planned_threads", lambda: 64)
    monkeypatch.setattr(series_schedule, "STREAMED_BYTES", 0)
    forget_plans()
    out = memory[-memory.ctypes.data % 64 // 8 + skew :][: x.size]
    assert_same_bits(pk.avg_pool(x, 7001, stride=1, padding="causal", out=out), expected)
    forget_plans()


def test_scratch_does_not_follow_the_window():
    kernel = pk.explain(pk.avg_pool, np.empty(40_000_000), 5_000_000, stride=1, padding="causal")._kernel
    assert kernel.schedule["scratch"] <= 128 << 10
