"""Counts, batch sizes and constants change from launch to launch, and no code is generated for them."""

from unittest import mock

import numpy as np
import pytest
from backends.gpu.families import assert_same, numbers, skewed_ids, with_gradient

import poolkit as pk
from poolkit.backends.gpu.runtime import runner
from poolkit.dispatch.cache import forget_plans


def offsets(bags, count):
    """Half of the links are in the last bag."""
    return np.append(np.linspace(0, count // 2, bags).astype(int), count)


# Each takes a number from 33 to 64.
CALLS = {
    "tiles": lambda n: with_gradient(pk.max_pool, numbers(n, 2, 8), (2, 2), return_indices=True),
    "constants": lambda n: pk.avg_pool(
        numbers(n, 8), 2, axes=1, divisor=n + 0.5, post=[pk.post.relu(1 / n), pk.post.add(-n - 0.25)]
    ),
    "staged": lambda n: with_gradient(pk.max_pool, numbers(n, 7, 7, special=True), (3, 3), stride=2),
    "separable": lambda n: with_gradient(pk.avg_pool, numbers(n, 64), 60, stride=1, padding="causal", axes=1),
    "teams in parts": lambda n: pk.sum_pool(numbers(n, 40000), axes=1),
    "loops": lambda n: with_gradient(pk.adaptive_avg_pool, numbers(n, 7, 4), 3, axes=1),
    "unpool": lambda n: with_gradient(
        pk.unpool, numbers(n, 5), skewed_ids(5 * n, 10).reshape(n, 5) - 1, (9,)
    ),
    "gather": lambda n: with_gradient(pk.gather, numbers(n + 40, 4), skewed_ids(3 * n + 64, n + 40)),
    "bags": lambda n: with_gradient(
        pk.gather_pool,
        *(numbers(9, 4), skewed_ids(32 * n - 1, 9), offsets(n - 1, 32 * n - 1)),
        weights=numbers(32 * n - 1),
        wrt=["table", "weights"],
    ),
    "scatter": lambda n: pk.scatter(
        numbers(9000, 4), skewed_ids(128 * n - 3, 9000), numbers(128 * n - 3, 4), scale=-n - 0.25
    ),
}


def assert_matches_reference(call, gpu):
    with pk.use_backend("reference"):
        expected = call()
    with pk.use_backend(gpu):
        assert_same(call(), expected)


@pytest.mark.parametrize("name", CALLS)
def test_one_program_serves_an_octave_of_lengths_and_a_class_of_constants(gpu, name):
    forget_plans()
    with mock.patch.object(runner, "generate", wraps=runner.generate) as generate:
        assert_matches_reference(lambda: CALLS[name](39), gpu)
        assert generate.called
        generate.reset_mock()
        for n in (37, 40, 33, 64):
            assert_matches_reference(lambda n=n: CALLS[name](n), gpu)
        assert not generate.called


@pytest.mark.parametrize(
    "x_of", [lambda n: numbers(4, n).T, lambda n: numbers(n, 1)], ids=["batch innermost", "nothing but batch"]
)
def test_a_batch_that_is_cut_into_vectors_may_have_any_size(gpu, x_of):
    for n in (40, 39):
        assert_matches_reference(lambda n=n: pk.sum_pool(x_of(n), axes=1), gpu)
