#!/usr/bin/env python3
"""On a machine with an NVIDIA GPU: the tests, the benchmark and compute-sanitizer, most valuable first.

Uses the Python that runs it, which needs poolkit's dependencies, pytest-xdist and a CUDA build of PyTorch;
CuPy and PyTorch Geometric take part if they are there. FOLDER gets summary.txt and log.txt as the steps go,
and each benchmark's results, which `poolkit bench --redraw` reads. Set PYTEST_ADDOPTS="-n 8" to run the
tests in eight processes.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TESTS = Path("tests/backends/gpu")
STEP_SECONDS = 290
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
# The tests would skip without a device, and so seem to pass.
PROBE = """
import sys, torch, poolkit.backends.gpu as gpu
found = gpu.describe_devices()["cuda"]
print(found, "with PyTorch", torch.__version__)
sys.exit(isinstance(found, str) or not (torch.cuda.is_available() or "--rehearse" in sys.argv))
"""


class Tests(NamedTuple):
    paths: list[Path]
    keywords: str


class Bench(NamedTuple):
    sections: str
    peers: str
    rehearsed_rows: str  # few, since the stand-in runs a kernel's threads one at a time


STEPS: dict[str, Tests | Bench | None] = {
    "kernels": Tests([TESTS / "test_families.py", TESTS / "test_launch_arguments.py"], "cuda"),
    "training": Tests([TESTS / "test_cuda_training.py", TESTS / "test_cuda_frameworks.py"], "cuda"),
    "network": Bench("network", "copy-cuda,torch-cuda", "yolo_spp"),
    "tables": Bench(
        "table table_steps host",
        "copy-cuda,torch-cuda,torch-cuda-deterministic,torch-cuda-host",
        "token,tiny",
    ),
    "cases": Tests(
        [Path("tests")], "cuda and not (test_cuda_ or nvrtc or test_families or launch_arguments)"
    ),
    "sanitizer": None,
    "filters": Bench("narrow science rank shapes", "copy-cuda,cupy", "bin_4x4,denoise_f32"),
    "cudnn": Bench("network narrow", "cudnn", "yolo_spp"),
}


def commands(name: str, results: Path, options: argparse.Namespace) -> list[list[str]]:
    """They run side by side."""
    step, python = STEPS[name], sys.executable
    if isinstance(step, Tests):
        stand_in = ["-p", "backends.gpu.host_cuda"] * options.rehearse
        selection = [*map(str, step.paths), "-k", step.keywords, *(["-m", ""] * options.thorough)]
        reporting = ["-v", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        return [[python, "-m", "pytest", *reporting, *stand_in, *selection]]
    if isinstance(step, Bench):
        bench = [python, "-m", "poolkit", "bench", *step.sections.split(), "--backend=cuda", "--seconds=0.05"]
        small = ["--scale=0.001", f"--rows={step.rehearsed_rows}"] * options.rehearse
        return [[*bench, f"--peers={step.peers}", f"--out={results}", *small]]
    program = [python, str(TESTS / "families.py"), "cuda"]
    if options.rehearse:  # the stand-in has guard pages, and checks barriers
        return [program]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # poolkit checks its own calls, and cuda-bindings probes for functions that a driver may lack.
    checks = ["--error-exitcode=1", "--report-api-errors=no"]
    return [[sanitizer, f"--tool={tool}", *checks, *program] for tool in SANITIZER_TOOLS]


def run(command_lines: list[list[str]], paths: list[Path], log: IO[str], seconds: float) -> str:
    """The verdict. Output reaches the log as it comes, so that running out of time loses none."""
    search = os.pathsep.join([*(str(ROOT / path) for path in paths), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": search.rstrip(os.pathsep), "PYTHONUNBUFFERED": "1"}
    end, children = time.monotonic() + seconds, []
    try:
        for command in command_lines:
            print("+", shlex.join(command), file=log, flush=True)
            children.append(
                subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
            )
        statuses = [child.wait(max(end - time.monotonic(), 0)) for child in children]
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    except FileNotFoundError as error:
        return f"FAILED: {error.filename} is not installed"
    finally:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with its workers
            child.wait()
    return "FAILED" if any(statuses) else "passed"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--only", nargs="+", choices=STEPS, default=list(STEPS), help="default: all, in order"
    )
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after this long in all")
    parser.add_argument(
        "--thorough", action="store_true", help="include the slow tests, with no step's limit"
    )
    parser.add_argument("--rehearse", action="store_true", help="on the stand-in driver, without a GPU")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the step in hand is ended too
    options.folder.mkdir(parents=True, exist_ok=True)
    end, verdicts = time.monotonic() + 60 * options.minutes, []
    source, stand_in = [Path("src"), Path("tests")], [TESTS / "host_cuda/site"] * options.rehearse

    with (options.folder / "log.txt").open("a") as log, (options.folder / "summary.txt").open("a") as summary:

        def record(name: str, lines: list[list[str]], paths: list[Path]) -> None:
            start = time.monotonic()
            seconds = min(end - start, 86_400 if options.thorough else STEP_SECONDS)
            verdicts.append(run(lines, paths, log, seconds) if seconds > 0 else "NOT RUN")
            for file in (summary, sys.stdout):
                print(f"{name}: {verdicts[-1]} ({time.monotonic() - start:.0f} s)", file=file, flush=True)

        record(
            "device", [[sys.executable, "-c", PROBE, *["--rehearse"] * options.rehearse]], source + stand_in
        )
        for name in options.only if verdicts == ["passed"] else ():
            with tempfile.TemporaryDirectory() as scratch:
                paths = source if isinstance(STEPS[name], Tests) else source + stand_in
                record(name, commands(name, Path(scratch), options), paths)
                for results in Path(scratch).glob("results.json"):
                    shutil.copy(results, options.folder / f"{name}.json")
    return set(verdicts) != {"passed"}


if __name__ == "__main__":
    sys.exit(main())
