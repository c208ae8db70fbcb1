"""Running a scenario in a process of its own, where a crash or a hang is just a failed test."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
PATIENCE_S = 300  # only a hang takes this long
_PRELUDE = "import os, sys, threading, time\nimport numpy as np\nimport poolkit as pk\n"
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, alarms, limits or file modes")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


def start_python(script, *, prelude=_PRELUDE, **environment):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", prelude + textwrap.dedent(script)],
        env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What the process printed, if it ended well and no finaliser complained on the way out."""
    with process:
        try:
            output, errors = process.communicate(timeout=PATIENCE_S)
        finally:
            process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output[-3000:]}\n{errors[-6000:]}"
    assert "Exception ignored" not in errors, errors
    return output.strip()


def run_python(script, **options):
    return output_of(start_python(script, **options))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def mapped_bytes():
    return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
