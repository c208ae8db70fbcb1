"""Seeded random calls, each compared with the reference. POOLKIT_TEST_ROUNDS multiplies their number."""

import os

import numpy as np
import pytest
from cases.targets import use_target
from cases.windows import FEATURES, assert_same_bits, channels_last, random_case

import poolkit as pk
from poolkit.backends.cpu.target import host_targets

ROUNDS = int(os.environ.get("POOLKIT_TEST_ROUNDS", "1"))
FOCUSES = {"plain": (), **{name: (name,) for name in FEATURES}, "mixed": None}


def seeded(*key):
    return np.random.default_rng(list(repr(key).encode()))


@pytest.mark.parametrize("seed", range(16 * ROUNDS))
@pytest.mark.parametrize("focus", FOCUSES)
def test_results_match_the_reference(kernel_backend, focus, seed):
    case = random_case(seeded(focus, seed), FOCUSES[focus])
    print(case)
    case.check_forward()


@pytest.mark.parametrize("seed", range(6 * ROUNDS))
@pytest.mark.parametrize("focus", [focus for focus in FOCUSES if focus != "post"])
def test_gradients_match_the_reference(kernel_backend, focus, seed):
    case = random_case(seeded("gradient", focus, seed), FOCUSES[focus], differentiable=True)
    print(case)
    case.check_backward()


@pytest.mark.parametrize("seed", range(30 * ROUNDS))
@pytest.mark.parametrize("target", [target.name for target in host_targets()[1:]])
def test_narrower_vectors_match_the_reference(target, seed):
    is_gradient = seed % 3 == 0
    case = random_case(seeded(target, seed), differentiable=is_gradient)
    print(case)
    with use_target(target):
        case.check_backward() if is_gradient else case.check_forward()


@pytest.mark.parametrize("op", [pk.max_pool, pk.avg_pool], ids=["max", "avg"])
@pytest.mark.parametrize(
    ("shape", "layout", "window", "options"),
    [
        ((3, 21, 61, 67), np.asarray, (3, 3), {"stride": 2, "padding": 1}),
        ((3, 21, 61, 67), channels_last, (3, 3), {"stride": 1, "padding": 1}),
        ((1, 1, 701, 603), np.asarray, (31, 31), {"stride": 1, "padding": 15}),
        ((900_001,), np.asarray, 1001, {"stride": 1}),
        ((1, 1, 1201, 1003), np.asarray, None, {"axes": (2, 3)}),
        ((1, 19, 301, 203), channels_last, None, {"axes": (2, 3)}),
    ],
)
def test_every_thread_count_gives_the_same_bits(op, shape, layout, window, options):
    x = layout(np.random.default_rng(0).standard_normal(shape, np.float32))

    def run(threads):
        pk.set_num_threads(threads)
        y, backward = pk.vjp(op, x, window, **options)
        return op(x, window, **options), y, backward(y)

    before = pk.get_num_threads()
    try:
        expected = run(1)
        for threads in (2, 3, 7):
            for pair in zip(run(threads), expected, strict=True):
                assert_same_bits(*pair)
    finally:
        pk.set_num_threads(before)
