"""Sums over many small planes, which have a kernel for each size of plane."""

import numpy as np
import pytest
from cases.targets import use_target
from cases.windows import Case, numpy_dtype, pick, random_values
from safety.processes import run_python

import poolkit as pk
from poolkit.backends.cpu.target import host_targets

TARGETS = [target.name for target in host_targets()]
# Below, on and above the widths of a strip and of a vector.
SIDES = [2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 19]


def check(op, x, window, **options):
    assert pk.explain(getattr(pk, op), x, window, **options).kernel == "short rows (pooling)"
    case = Case(op, x, window, options, 25)
    case.check_forward()
    case.check_backward()


@pytest.mark.parametrize("seed", range(12))
def test_sliding_windows_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(256, 290)), pick(rng, SIDES[2:]), pick(rng, SIDES))
    dtype = numpy_dtype(pick(rng, ["float32", "float32", "float64", "float16", "bfloat16"]))
    window = pick(rng, [2, 3]), int(rng.integers(2, min(shape[2], 5) + 1))
    options = {
        "stride": (pick(rng, [2, 3]), pick(rng, [1, 3] if window[1] == 2 else [1, 2, 3])),
        "padding": [(pick(rng, [0, 1, 3]), pick(rng, [0, 1])) for _ in window],
        "dilation": (pick(rng, [1, 2]) if shape[1] > 4 else 1, 1),
        "ceil_mode": rng.random() < 0.3,
    }
    op = pick(rng, ["avg_pool", "avg_pool", "sum_pool"])
    if op == "avg_pool":
        options["divisor"] = pick(rng, ["valid", "padded", "window", 3, 0.5])
    if rng.random() < 0.3:
        options["min_count"] = 4
    with use_target(pick(rng, TARGETS)):
        check(op, random_values(rng, shape, dtype), window, **options)


@pytest.mark.parametrize(("side", "dtype"), [(4, "float16"), (7, "float32"), (17, "float32"), (5, "float64")])
def test_whole_planes_match_the_reference(side, dtype):
    x = random_values(np.random.default_rng(side), (3, 87, side, side), dtype)
    for target in TARGETS:
        with use_target(target):
            check("avg_pool", x, (side, side))


def test_adaptive_windows_match_the_reference():
    check("adaptive_avg_pool", np.random.default_rng(0).normal(size=(259, 13, 10)), (6, 4))


def test_series_of_different_lengths_share_a_kernel():
    sources = {pk.explain(pk.avg_pool, np.zeros((300, n), np.float32), axes=-1).source for n in (50, 51)}
    assert len(sources) == 1


def test_a_nan_stays_in_its_own_windows_and_plane():
    x = np.ones((300, 7, 7), np.float32)
    x[100, 0, 0] = np.nan
    for window, stride, covered in [((3, 3), 2, 9), ((7, 7), 1, 49)]:
        y, backward = pk.vjp(pk.avg_pool, x, window, stride=stride)
        assert np.argwhere(y != 1).tolist() == [[100, 0, 0]]
        assert np.isnan(backward(y)).sum() == np.isnan(backward(y)[100]).sum() == covered


def test_vectors_that_run_off_a_row_stay_inside_the_array():
    script = """
        from safety.cases import check
        from safety.families import data, pool
        from safety.guards import Guards

        with Guards().installed() as guards:
            for plane, window in [((2, 3), (2, 2)), ((5, 5), (3, 3)), ((7, 7), (7, 7)), ((9, 13), (3, 3))]:
                case = pool("avg", data(261, *plane), window=window, stride=2, backward=True)
                check(case, guards, ("front", "back"))
        print("done")
    """
    assert run_python(script).endswith("done")
