import os
import stat
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import poolkit as pk

GRID = np.random.default_rng(0).standard_normal((2, 12, 18)).astype(np.float32)
GRID_MAX = GRID.reshape(2, 4, 3, 6, 3).max((2, 4))


@pytest.fixture(autouse=True)
def grid_file(tmp_path):
    np.save(tmp_path / "in.npy", GRID)


@pytest.mark.parametrize("window", ["3x3", "3X3", "3,3", "3×3", "'3 x 3'", "'(3, 3)'", "3 --axes -2,-1"])
def test_every_spelling_of_a_window_is_the_same(command, window):
    command(f"pool in.npy out.npy --window {window}")
    assert_array_equal(np.load("out.npy"), GRID_MAX, strict=True)


@pytest.mark.parametrize(
    "stored", [np.asfortranarray(GRID), GRID.astype(">f4")], ids=["fortran", "big-endian"]
)
def test_memory_order_and_byte_order_do_not_change_the_output_file(command, stored):
    np.save("other.npy", stored)
    command("pool in.npy a.npy --window 3x3")
    command("pool other.npy b.npy --window 3x3")
    assert Path("a.npy").read_bytes() == Path("b.npy").read_bytes()


def test_names_may_have_spaces_accents_and_capitals(command):
    Path("in.npy").rename("mes données.NPY")
    command("pool 'mes données.NPY' 'résultat final.NPY' --window 3x3")
    assert sorted(os.listdir()) == ["mes données.NPY", "résultat final.NPY"]
    assert_array_equal(np.load("résultat final.NPY"), GRID_MAX)


@pytest.mark.parametrize(
    ("options", "function", "keywords"),
    [
        ("--op min --window 3x2 --stride 2x1", pk.min_pool, {"window": (3, 2), "stride": (2, 1)}),
        ("--op sum --window 2x2 --dilation 2", pk.sum_pool, {"window": (2, 2), "dilation": 2}),
        ("--op std --ddof 1 --window 3x3", pk.std_pool, {"window": (3, 3), "ddof": 1}),
        ("--op median --window 3x3", pk.median_pool, {"window": (3, 3)}),
        (
            "--op quantile --q 0.2 --method lower --axes 1",
            pk.quantile_pool,
            {"axes": 1, "q": 0.2, "method": "lower"},
        ),
        ("--op mean --axes 1", pk.avg_pool, {"axes": 1}),
        ("--op lp --p 3 --window 5x5 --ceil-mode", pk.lp_pool, {"window": (5, 5), "p": 3, "ceil_mode": True}),
        ("--op avg --size 5x4 --dtype float64", pk.adaptive_avg_pool, {"size": (5, 4), "dtype": "float64"}),
        ("--window 3x3 --padding 1x2", pk.max_pool, {"window": (3, 3), "padding": ((1, 1), (2, 2))}),
        ("--window 3 --axes 2 --padding 2:0", pk.max_pool, {"window": 3, "axes": 2, "padding": (2, 0)}),
        (
            "--op avg --window 3x3 --stride 1 --padding same --edge omit,wrap --divisor window",
            pk.avg_pool,
            {"window": (3, 3), "stride": 1, "padding": "same", "edge": ("omit", "wrap"), "divisor": "window"},
        ),
        (
            "--window 3x3 --padding 1 --skipna --min-count 9 --fill -inf",
            pk.max_pool,
            {"window": (3, 3), "padding": 1, "min_count": 9, "fill": -np.inf},
        ),
    ],
)
def test_options_mean_what_the_arguments_do(command, options, function, keywords):
    command(f"pool in.npy out.npy {options}")
    with pk.use_backend("reference"):
        assert_allclose(np.load("out.npy"), function(GRID, **keywords), 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("backend", ["reference", "opencl"])
def test_other_back_ends_give_the_same_file(command, backend, require_backend):
    require_backend(backend)
    command(f"pool in.npy out.npy --window 3x3 --backend {backend}")
    assert_array_equal(np.load("out.npy"), GRID_MAX)


def test_the_output_may_be_the_input_and_keeps_its_permissions(command):
    os.chmod("in.npy", 0o640)
    mode = stat.S_IMODE(os.stat("in.npy").st_mode)  # Windows keeps only whether it may be written
    command("pool in.npy in.npy --window 3x3")
    assert_array_equal(np.load("in.npy"), GRID_MAX)
    assert stat.S_IMODE(os.stat("in.npy").st_mode) == mode


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent.npy out.npy --window 2x2", "cannot read absent.npy: No such file"),
        ("in.npy out.csv --window 2x2", "End its name in .npy"),
        ("in.npy absent/out.npy --window 2x2", "there is no folder"),
        ("in.npy out.npy --window 2", "write 2x2 for two axes, or add --axes -1"),
        ("in.npy out.npy", "give --window"),
        ("in.npy out.npy --window 2x2x2x2", "4 lengths are too many"),
        ("in.npy out.npy --window 50x50", "does not fit"),
        ("in.npy out.npy --window 2x2 --divisor 3", "--divisor goes with --op avg"),
        ("in.npy out.npy --size 2x2 --stride 2", "--size chooses the windows"),
        ("in.npy out.npy --window 2 --axes lat", "there is no axis lat"),
        ("in.npy out.npy --window 2x2 --op quantile", "needs --q"),
        ("in.npy out.npy --levels 3", "--levels writes a .zarr"),
    ],
)
def test_a_failed_run_says_why_and_leaves_the_output_alone(refusal, line, words):
    Path("out.npy").write_bytes(b"earlier work")
    assert words in refusal(f"pool {line}")


@pytest.mark.parametrize("kept", [0, 4, 60, 500])
def test_a_truncated_file_is_refused(refusal, kept):
    Path("cut.npy").write_bytes(Path("in.npy").read_bytes()[:kept])
    assert "cannot read cut.npy" in refusal("pool cut.npy out.npy --window 2x2")


class MakesAFolderWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_it_never_unpickles(refusal):
    np.save("objects.npy", np.array([MakesAFolderWhenUnpickled()] * 2), allow_pickle=True)
    assert "Python objects" in refusal("pool objects.npy out.npy --window 2")


def test_a_failure_while_writing_leaves_the_output_alone(refusal, monkeypatch):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    Path("out.npy").write_bytes(b"earlier work")
    monkeypatch.setattr(os, "posix_fallocate", fill_disk, raising=False)
    assert "cannot write out.npy: No space left" in refusal("pool in.npy out.npy --window 2x2")
