"""Random table calls against the reference, and the reference against NumPy."""

import numpy as np
import pytest
from cases.tables import OPERATIONS, assert_matches_reference, random_case

import poolkit as pk
from poolkit.spec.dtypes import DTYPES


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("seed", range(8))
def test_results_and_gradients(kernel_backend, operation, seed):
    assert_matches_reference(random_case(seed, operation), gradients=seed % 2 == 0)


@pytest.mark.parametrize(("number", "dtype"), list(enumerate(DTYPES)))
def test_every_element_type(kernel_backend, number, dtype):
    for operation in (OPERATIONS[number % 2 * 2], OPERATIONS[number % 2 * 2 + 1]):
        assert_matches_reference(random_case(100 + number, operation, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("seed", range(200, 290))
def test_many_more(operation, seed):
    case = random_case(seed, operation, list(DTYPES)[seed % len(DTYPES)])
    assert_matches_reference(case)
    assert_matches_reference(case, gradients=True)


@pytest.mark.parametrize(("reduce", "ufunc"), [("sum", np.add), ("max", np.maximum), ("min", np.minimum)])
def test_against_numpy(backend, reduce, ufunc):
    rng = np.random.default_rng(0)
    table, rows = rng.standard_normal((50, 5)), rng.standard_normal((6000, 5))
    ids = rng.zipf(1.5, 6000) % 50
    expected = table.copy()
    ufunc.at(expected, ids, rows)
    np.testing.assert_allclose(pk.scatter(table.copy(), ids, rows, reduce), expected, atol=1e-10)

    offsets = np.array([0, 1, 8, 700, 1024, 1536, 6000])
    expected = ufunc.reduceat(table[ids], offsets[:-1])
    np.testing.assert_allclose(pk.gather_pool(table, ids, offsets, reduce), expected, atol=1e-9)
