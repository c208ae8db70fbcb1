"""The CUDA text and the launch code run on the host, behind a stand-in for the driver: see host_cuda."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run_on_stand_in(*arguments):
    pytest.importorskip("cuda.bindings.driver")
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    paths = os.pathsep.join([str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "pytest", "-q", "-p", "backends.gpu.host_cuda", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, *arguments],
        env=os.environ | {"PYTHONPATH": paths, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    assert " passed" in done.stdout.splitlines()[-1]


def test_the_cuda_text_of_every_family_matches_the_reference():
    run_on_stand_in(HERE / "test_families.py", "-k", "cuda")


def test_the_launch_code_satisfies_a_strict_driver():
    run_on_stand_in(HERE / "launch_checks.py")


def test_a_training_loop_never_waits_and_can_be_captured():
    run_on_stand_in(HERE / "test_cuda_training.py")
