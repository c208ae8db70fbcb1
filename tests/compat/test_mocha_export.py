import ctypes
import os
import shutil
import subprocess

import numpy as np
import pytest
from cases.windows import assert_close, assert_same_bits
from compat import classic_loops as loops

from poolkit.compat.mocha_export import export

PROGRAM = r"""
#include <stdio.h>
#include "mocha_pooling.h"
#define GEOMETRY 3, 2, 1, 1, 2, 1, 2, 2, 0, 0, 2, 2
#define TRY(T) {                                                        \
    T x[] = {1, 2, 3, 6, 5, 4}, dx[6], y[2];                            \
    size_t mask[2];                                                     \
    max_pooling_fwd_##T(x, y, mask, GEOMETRY);                          \
    max_pooling_bwd_##T(dx, y, mask, GEOMETRY);                         \
    printf("%g %g %zu %zu %g ", y[0], y[1], mask[0], mask[1], dx[3]);   \
    mean_pooling_fwd_##T(x, y, GEOMETRY);                               \
    mean_pooling_bwd_##T(dx, y, GEOMETRY);                              \
    printf("%g %g %g\n", y[0], y[1], dx[5]);                            \
}
int main(void) { TRY(float) TRY(double) }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    return export(tmp_path_factory.mktemp("export") / "a new földer")


def test_a_c_program_calls_all_eight_symbols(library, tmp_path):
    (tmp_path / "main.c").write_text(PROGRAM)
    folder = library.parent
    build = [
        "cc",
        "-Wall",
        "-Werror",
        "main.c",
        f"-I{folder}",
        f"-L{folder}",
        "-lmocha_pooling",
        "-o",
        "main",
    ]
    subprocess.run(build, cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "main"], env={"LD_LIBRARY_PATH": str(folder)}, text=True)
    assert printed.splitlines() == ["6 4 3 5 6 3.5 1.75 0.4375"] * 2
    assert sorted(os.listdir(folder)) == ["libmocha_pooling.so", "mocha_pooling.h"]


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("double", "f8")])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "pad"), [*loops.MOCHA_GEOMETRIES, ((2, 3, 50, 60), (3, 3), (2, 2), (0, 0))]
)
def test_the_library_matches_plain_loops(library, name, dtype, shape, kernel, stride, pad):
    rng, geometry = np.random.default_rng(0), (kernel, stride, pad)
    pooled = loops.mocha_outputs(shape, *geometry)

    def call(symbol, *arrays):
        function = getattr(ctypes.CDLL(str(library)), f"{symbol}_{name}")
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        function(*pointers, *shape[::-1], *pooled[::-1], *kernel, *pad, *stride)

    x, gradient = loops.awkward(rng, shape, dtype), np.full(shape, np.nan, dtype)
    out, mask = np.full((*shape[:2], *pooled), np.nan, dtype), np.full((*shape[:2], *pooled), 99, np.uint64)
    grad = rng.integers(1, 9, out.shape).astype(dtype)
    call("max_pooling_fwd", x, out, mask)
    for pair in zip((out, mask), loops.mocha_max(x, *geometry), strict=True):
        assert_same_bits(*pair)
    call("max_pooling_bwd", gradient, grad, mask)
    assert_same_bits(gradient, loops.mocha_max_backward(grad, mask, shape))

    x, slack = rng.random(shape).astype(dtype), 16 * np.finfo(dtype).eps
    call("mean_pooling_fwd", x, out)
    assert_close(out, loops.mocha_mean(x, *geometry), slack)
    call("mean_pooling_bwd", gradient, grad)
    assert_close(gradient, loops.mocha_mean_backward(grad, shape, *geometry), slack)


def test_a_missing_compiler_is_explained(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="needs a C compiler"):
        export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_build_keeps_the_old_library(monkeypatch, tmp_path):
    (tmp_path / "libmocha_pooling.so").write_text("old")
    monkeypatch.setenv("CC", "false")
    with pytest.raises(RuntimeError, match="could not build"):
        export(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
