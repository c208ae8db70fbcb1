"""SciPy's and Bottleneck's own tests, run on poolkit."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import poolkit as pk

DIFFERENT = {
    "test_uniform_filter1d_roundoff_errors": "an integer mean is rounded, where SciPy truncates it",
    "test_multiple_modes_sequentially": "a mean is not rounded after each axis, which shows in the last bit",
}


def test_scipys_tests_pass(tmp_path):
    pytest.importorskip("scipy.ndimage.tests.test_filters")
    modules = [f"scipy.ndimage.tests.test_{name}" for name in ("filters", "morphology")]
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    output = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "scipy_plugin",
            "-p",
            "no:cacheprovider",
            "--pyargs",
            *modules,
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    ).stdout
    assert set(re.findall(r"^(?:FAILED|ERROR) \S*::(\w+)", output, re.MULTILINE)) <= set(DIFFERENT), output[
        -4000:
    ]
    assert int(re.search(r"(\d+) passed", output)[1]) > 1000


POOLS = {
    "move_sum": pk.sum_pool,
    "move_mean": pk.avg_pool,
    "move_var": pk.var_pool,
    "move_std": pk.std_pool,
    "move_min": pk.min_pool,
    "move_max": pk.max_pool,
    "move_median": pk.median_pool,
}


def moving(name):
    def move(a, window, min_count=None, axis=-1, ddof=None):
        a = np.asarray(a)
        dtype = a.dtype if a.dtype.kind == "f" else np.float64
        least = window if min_count is None else min_count
        options = {"axes": axis, "stride": 1, "padding": "causal", "skipna": True, "fill": np.nan}
        options |= {} if ddof is None else {"ddof": ddof}
        return POOLS[name](a, window, min_count=least, dtype=dtype, **options).astype(dtype)

    move.__name__ = name
    return move


@pytest.fixture
def suite(monkeypatch):
    module = pytest.importorskip("bottleneck.tests.move_test")
    for name in POOLS:
        monkeypatch.setattr(module.bn, name, moving(name))
    return module


@pytest.mark.parametrize("name", POOLS)
def test_bottlenecks_tests_pass(suite, name):
    suite.test_move(moving(name))
    suite.test_arg_parsing(moving(name))


@pytest.mark.parametrize("test", ["median_with_nans", "median_without_nans", "std_sqrt", "mean_window_1"])
def test_bottlenecks_special_cases_pass(suite, test):
    getattr(suite, f"test_move_{test}")()
