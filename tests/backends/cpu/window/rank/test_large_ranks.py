"""Each kernel for large rank windows against the reference, bit for bit and between guard pages."""

import math

import numpy as np
import pytest
from cases.targets import use_target
from cases.windows import numpy_dtype, pick, random_values, scrambled
from safety.cases import Case, outcome_of
from safety.guards import Guards

import poolkit as pk
from poolkit.backends import cpu
from poolkit.backends.cpu.target import host_targets
from poolkit.backends.cpu.window.rank import large
from poolkit.dispatch.cache import forget_plans
from poolkit.spec.dtypes import DTYPES

SERIES, BYTES, COLUMNS, CHORDS = "sorted windows", "histograms", "ranks by columns", "ranks by chords"


@pytest.fixture
def check(monkeypatch):
    """Runs a case on the named method, with any of its tilings; returns whether the method took it."""
    asked = {}

    def prepare(problem, strides, target):
        offered = [
            method for method in large.methods(problem, strides, target) if method.name == asked["name"]
        ]
        asked["taken"] = bool(offered)
        return large.kernel_for(
            pick(asked["rng"], offered or large.methods(problem, strides, target)), target
        )

    def run(name, case, seed=0):
        asked.update(name=name, rng=np.random.default_rng(seed), taken=False)
        with pk.use_backend("reference"), np.errstate(all="ignore"):
            expected = outcome_of(case)
        for side in ("front", "back"):
            guards.use(side)
            forget_plans()
            for found, wanted in zip(outcome_of(case), expected, strict=True):
                assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
                if case.wrt or "post" in case.arguments:
                    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, err_msg=str(case))
                else:
                    np.testing.assert_array_equal(_bits(found), _bits(wanted), str(case))
        return asked["taken"]

    monkeypatch.setattr(large, "prepare", prepare)
    monkeypatch.setattr(cpu, "FAMILIES", sorted(cpu.FAMILIES, key=lambda family: family[0] != "large ranks"))
    with Guards().installed() as guards:
        yield run
    forget_plans()


def _bits(array):
    return np.where(array != array, 0, array.view(f"u{array.itemsize}") ^ 1)


def noise(shape, dtype):
    """Any bits but those of NaN."""
    kind = numpy_dtype(dtype)
    x = np.random.default_rng(shape).integers(0, 256, (*shape, kind.itemsize), np.uint8).view(kind)[..., 0]
    with np.errstate(invalid="ignore"):
        return np.where(x != x, np.zeros((), kind), x)


def ties(shape, dtype="float32"):
    return random_values(np.random.default_rng(shape), shape, dtype)


def holed(x, share=0.1):
    return np.where(np.random.default_rng(0).random(x.shape) < share, np.nan, x).astype(x.dtype)


def median(x, window=None, wrt=(), **options):
    function = "quantile_pool" if "q" in options else "median_pool"
    return Case(function, {"x": x, "window": window, "stride": 1, "padding": "same", **options}, wrt)


def disk(radius, axes=2):
    return (np.square(np.indices((2 * radius + 1,) * axes) - radius).sum(0)) <= radius**2


PICKED = {"method": "lower", "return_indices": True}
CLOSE = 1 + np.random.default_rng(0).permutation(3000) * 2.0**-52  # only the last bits differ
GAPPED = np.r_[np.arange(1200) % 2, np.linspace(0.4, 0.6, 800)]  # the median leaps over many other ranks
CASES = {
    "series": (SERIES, median(noise((3, 700), "float32"), (31,))),
    "causal doubles": (SERIES, median(holed(noise((1500,), "float64")), 20, padding="causal", skipna=True)),
    "time and features": (SERIES, median(noise((90, 40), "uint8"), 17, axes=0, q=0.3, edge="reflect")),
    "series with NaN": (SERIES, median(holed(ties((2, 600), "float16"), 0.01), (12,), dilation=3)),
    "bytes": (BYTES, median(noise((70, 300), "uint8"), (15, 15), dtype="uint8")),
    "narrow and tall": (BYTES, median(noise((40, 50), "bool"), (20, 9), stride=2, method="higher")),
    "signed bytes": (BYTES, median(noise((50, 60, 3), "int8"), (17, 20), axes=(0, 1), q=0.9, stride=(2, 3))),
    "volume of float8": (BYTES, median(holed(ties((9, 20, 30), "float8_e5m2")), (3, 4, 5), skipna=True)),
    "image": (COLUMNS, median(noise((90, 100), "uint16"), (9, 9), dtype="uint16", edge="mirror")),
    "holes": (COLUMNS, median(holed(noise((60, 70), "float32")), (17, 18), skipna=True, min_count=200)),
    "volume": (COLUMNS, median(noise((12, 20, 24), "int32"), (5, 4, 5), q=0.25, stride=(2, 1, 3))),
    "winners": (COLUMNS, median(np.asfortranarray(ties((40, 50))), (7, 9), skipna=True, **PICKED)),
    "gradient": (COLUMNS, median(holed(ties((40, 50)), 0.002), (8, 9), ("x",), edge="constant", cval=1)),
    "gradient of one element": (CHORDS, median(holed(ties((400,)), 0.002), 41, ("x",), edge="mirror")),
    "masked": (COLUMNS, median(ties((30, 50), "int16"), (9, 9), where=np.arange(50) % 23 > 11, dilation=2)),
    "long series": (CHORDS, median(noise((5000,), "float64"), 301, q=0.1, padding="causal")),
    "close doubles": (CHORDS, median(CLOSE, 200, **PICKED)),
    "small int64": (CHORDS, median(ties((900,), "int64"), 100, edge="wrap")),
    "across a gap": (CHORDS, median(GAPPED, 701)),
    "disk": (CHORDS, median(holed(noise((40, 60), "float32")), footprint=disk(5), skipna=True)),
    "ball": (CHORDS, median(ties((10, 12, 14), "uint8").T, footprint=disk(2, 3)[1:], edge="constant")),
    "post-ops": (
        CHORDS,
        median(ties((20, 30)), (5, 9), skipna=True, post=[pk.post.add(np.arange(30, dtype="f"))]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_method_agrees_with_the_reference(check, name):
    assert check(*CASES[name])


@pytest.mark.parametrize("target", [target.name for target in host_targets()[1:]])
def test_narrower_targets(check, target):
    with use_target(target):
        for name in ("series", "signed bytes", "image", "long series"):
            assert check(*CASES[name])


def test_windows_of_more_taps_than_16_bits_count(check):
    x = noise((262, 258), "uint8")
    for name in (BYTES, COLUMNS):
        assert check(name, median(x, (257, 256), padding=0))


def random_case(rng, name):
    dtype = pick(rng, [each for each in DTYPES if name != BYTES or DTYPES[each].size == 1])
    axes = 1 if name == SERIES else pick(rng, [1, 2, 2, 3][name != CHORDS :])
    window = tuple(rng.integers(2, (80, 20, 7)[axes - 1], axes).tolist())
    shape = (*[2] * rng.integers(2), *rng.integers(1, (900, 70, 20)[axes - 1], axes).tolist())
    x = scrambled(rng, pick(rng, [noise, ties])(shape, dtype))
    edges = ["omit", "constant", "wrap", "reflect", "mirror", "nearest"]
    optional = {
        "q": pick(rng, [0, 1, rng.random()]),
        "method": pick(rng, ["lower", "higher", "nearest", "midpoint"]),
        "edge": tuple(pick(rng, edges) for _ in window),
        "dilation": tuple(rng.integers(1, 4, axes).tolist()),
        "where": rng.random(shape[-rng.integers(1, axes + 1) :]) < 0.8,
        "skipna": True,
    }
    if name != SERIES:
        optional["stride"] = tuple(rng.integers(1, 3, axes).tolist())
    options = {key: value for key, value in optional.items() if rng.random() < 0.4}
    if name.startswith("ranks") and options.get("method", "midpoint") != "midpoint":
        options["return_indices"] = pick(rng, [False, True, "window"])
    if name == CHORDS and rng.random() < 0.5:
        footprint = rng.random(window) < 0.8
        footprint.flat[rng.integers(math.prod(window))] = True
        return median(x, footprint=footprint, **options)
    return median(x, window, **options)


@pytest.mark.parametrize("count", [2, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [SERIES, BYTES, COLUMNS, CHORDS])
def test_random_calls(check, name, count):
    rng = np.random.default_rng(count)
    assert sum(check(name, random_case(rng, name), seed) for seed in range(count)) >= count // 2
