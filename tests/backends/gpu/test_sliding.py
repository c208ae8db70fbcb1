"""The families that need long rows, which small random calls never reach, against the reference."""

import numpy as np
import pytest
from backends.gpu.families import assert_same, numbers

import poolkit as pk

SEEDS = [seed if seed < 2 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(40)]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_call(rng, window, strides):
    """The shape of an array, and a pool's keywords."""
    keywords = {
        "footprint": rng.random(window) < pick(rng, 0.7, 0.97),
        "stride": [*(pick(rng, 1, 1, 2) for _ in window[1:]), pick(rng, *strides)],
        "padding": [side // 2 for side in window],
        "edge": pick(rng, "omit", "reflect", "constant", "wrap", "nearest"),
        "skipna": pick(rng, False, True),
    }
    shape = (2, *(side + rng.integers(-1, 9) * (side > 3) for side in window[:-1]), pick(rng, 75, 270))
    return shape, keywords | ({"where": rng.random(shape) < 0.7} if rng.random() < 0.3 else {})


def results(family, gpu, pool, x, keywords):
    assert pk.explain(pool, x, backend=gpu, **keywords).kernel == family
    with pk.use_backend(gpu):
        found = pool(x, **keywords)
    with pk.use_backend("reference"):
        return found, pool(x, **keywords)


@pytest.mark.parametrize("seed", SEEDS)
def test_chords(gpu, seed):
    rng = np.random.default_rng(seed)
    shape, keywords = random_call(rng, pick(rng, (130,), (11, 16), (3, 6, 9)), [1])
    pool = pick(rng, pk.max_pool, pk.min_pool, pk.avg_pool, pk.sum_pool, pk.var_pool)
    selects, dtype = pool in (pk.max_pool, pk.min_pool), np.dtype(pick(rng, "f2", "f4", "f8", "u1"))
    x = numbers(*shape, dtype=dtype, special=selects and dtype.kind == "f")
    x[x > 4] = -0.0
    keywords |= {"return_indices": True} if selects and rng.random() < 0.5 else {}
    found, expected = results("chords", gpu, pool, np.asarray(x, order=pick(rng, "C", "F")), keywords)
    if selects:
        assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()
    elif dtype == "f2":
        np.testing.assert_allclose(found, expected, 2e-3)
    else:
        assert_same(found, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_bit_planes(gpu, seed):
    rng = np.random.default_rng(seed)
    window = pick(rng, (128,), (11, 12), (5, 33), (2, 4, 17))
    shape, keywords = random_call(rng, window, [1, 1, 2])
    dtype = np.dtype(pick(rng, "f2", "f4", "f8", "u1", "i2", "u4", "i8"))
    x = rng.integers(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8).view(dtype)
    if dtype.kind == "f":
        x = rng.standard_normal(shape).astype(dtype)
        x[abs(x) < 0.2] *= 0
        x[rng.random(shape) < 0.003] = np.nan
    method = pick(rng, "linear", "lower", "nearest", "midpoint")
    keywords |= {"q": pick(rng, 0, 0.3, 0.5, 0.5, 1), "method": method, "return_indices": method == "lower"}
    keywords["dilation"] = [*[1] * len(window[1:]), pick(rng, 1, 2) if window[-1] < 64 else 1]
    assert_same(
        *results("bit planes", gpu, pk.quantile_pool, np.asarray(x, order=pick(rng, "C", "F")), keywords)
    )
