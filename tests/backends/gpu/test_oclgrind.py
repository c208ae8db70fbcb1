"""Oclgrind interprets every family, and reports any bad access or data race."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from backends.gpu.families import FAMILIES

pytest.importorskip("pyopencl")
pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is not installed")

PLANTED_FAULTS = """
import pyopencl as cl
from poolkit.arrays.opencl import default_device
queue = default_device().queue
source = "__kernel void bad(__global int* a) { a[0] = get_global_id(0); a[9] = 0; }"
cl.Program(queue.context, source).build().bad(queue, (2,), None, cl.Buffer(queue.context, 0, 8)).wait()
"""


def grind(tmp_path, *arguments):
    """What the program printed, and what Oclgrind found."""
    log = tmp_path / "oclgrind.log"
    # As a driver, since preloading it would miss the loader that PyOpenCL's wheel brings along.
    library = next(Path(shutil.which("oclgrind")).resolve().parents[1].glob("lib*/**/liboclgrind-rt-icd.so"))
    (tmp_path / "oclgrind.icd").write_text(str(library))
    environment = os.environ | {
        "OCL_ICD_VENDORS": str(tmp_path),
        "OCLGRIND_DATA_RACES": "1",
        # Every access then stays as it was written. Oclgrind also lacks intrinsics that its optimiser emits.
        "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable",
        "OCLGRIND_LOG": str(log),
        "PYOPENCL_CTX": "oclgrind",
        "PYOPENCL_NO_CACHE": "1",
    }
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout, log.read_text() + done.stderr


def test_oclgrind_finds_planted_faults(tmp_path):
    _, found = grind(tmp_path, "-c", PLANTED_FAULTS)
    assert "Invalid write" in found and "data race" in found


def test_no_family_has_a_bad_access_or_a_race(tmp_path):
    printed, found = grind(tmp_path, Path(__file__).with_name("families.py"), "opencl")
    assert not found.strip(), found[:4000]
    assert printed.splitlines() == [f"checked {name}" for name in FAMILIES]
