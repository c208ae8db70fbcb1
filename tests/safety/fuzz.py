"""Fuzzes the public functions against the reference, with guard pages, on every target that the host can run.

    python tests/safety/fuzz.py --cases 100000
    python tests/safety/fuzz.py --seed 1234 --cases 25    # one kind of call again

The cases run in a child process. If it crashes or hangs, that is reported and another carries on.
"""

import argparse
import contextlib
import faulthandler
import hashlib
import math
import signal
import subprocess
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from cases.targets import use_target
from safety.cases import REFUSALS, check, outcome_of
from safety.guards import Guards
from safety.miniature import miniature_schedules
from safety.processes import PATIENCE_S
from safety.random_calls import CallGenerator

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.backends.cpu.runtime import jit, job
from poolkit.backends.cpu.target import host_targets

SIDES = [("front", "back"), ("back", None), ("back", "front"), ("front", "back")]  # None: the real pool
CPU_S_A_CASE = 20


def fuzz(first_seed, kinds, calls_of_a_kind):
    """Gives the number of cases that ran, that of distinct kernels, and a report of each failure."""
    ran, kernels, failures, seed, end = 0, set(), [], first_seed, first_seed + kinds
    while seed < end:
        command = [sys.executable, __file__, "--child", f"--seed={seed}", f"--variants={calls_of_a_kind}"]
        command.append(f"--cases={(end - seed) * calls_of_a_kind}")
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            current = "starting"
            for line in child.stdout:
                word, _, text = line.rstrip().partition(" ")
                if word == "case":
                    ran, seed, current = ran + 1, int(text.split()[1]), text
                    if ran % 1000 == 0:
                        print(f"{ran:,} cases so far", file=sys.stderr, flush=True)
                elif word == "kernel":
                    kernels.add(text)
                else:
                    failures.append(f"{current}\n    {text}")
                    print(failures[-1], flush=True)
        if not child.returncode:
            break
        failures.append(f"{current}\n    the process ended with status {child.returncode}")
        print(failures[-1], flush=True)
        if current == "starting":
            break
        seed += 1
    return ran, len(kernels), failures


def announce_kernels():
    load = jit.cached_code

    def announced(*arguments):
        code = load(*arguments)
        print("kernel", hashlib.blake2b(code, digest_size=8).hexdigest())
        return code

    jit.cached_code = announced


def run_cases(first_seed, kinds, calls_of_a_kind):
    job.COST_PER_THREAD = job.MIN_CHUNK_COST = job.WAKING_COST = 64  # small cases then use threads too
    pk.set_num_threads(3)
    announce_kernels()
    targets = [host_targets()[0], *host_targets()]
    with Guards().installed() as guards:
        for seed in range(first_seed, first_seed + kinds):
            schedules = miniature_schedules() if seed // len(targets) % 3 == 0 else contextlib.nullcontext()
            with use_target(targets[seed % len(targets)].name) as target, schedules:
                for variant in range(calls_of_a_kind):
                    signal.alarm(PATIENCE_S)
                    signal.setitimer(signal.ITIMER_PROF, CPU_S_A_CASE)
                    case = CallGenerator(seed, variant).case()
                    print(f"case seed {seed} call {variant} on {target.name}: {case}", flush=True)
                    try:
                        run_case(case, guards, SIDES[(seed + variant) % len(SIDES)])
                    except Exception as error:
                        frame = traceback.extract_tb(error.__traceback__)[-1]
                        print(f"failed {error!r:.600} at {frame.filename}:{frame.lineno}", flush=True)
                        break


def run_case(case, guards, sides):
    """An absurd argument may be valid. Then we check what finishes: the plan, or a guarded run."""
    outputs = taps = 1
    with contextlib.suppress(*REFUSALS):
        problem = describe_call(getattr(pk, case.function), **case.arguments).problem
        outputs = max(math.prod(max(n, 1) for n in spec.shape) for spec in problem.outputs.values())
        taps = getattr(getattr(problem, "geometry", None), "taps", 1)
    if outputs > 10**7 or outputs * taps > 10**9:
        with contextlib.suppress(*[ValueError] * (outputs >= 2**60)):
            pk.explain(getattr(pk, case.function), **case.arguments)
    elif taps > 10**5:
        guards.use(sides[0])
        outcome_of(case)
    else:
        check(case, guards, sides)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first kind of call")
    parser.add_argument("--variants", type=int, default=25, help="calls of each kind")
    parser.add_argument("--child", action="store_true", help="run the cases in this process")
    options = parser.parse_args()
    extent = options.seed, -(-options.cases // options.variants), options.variants
    if options.child:
        faulthandler.enable()
        for fatal in (signal.SIGALRM, signal.SIGPROF):
            faulthandler.register(fatal, chain=True)
        return run_cases(*extent)
    ran, kernels, failures = fuzz(*extent)
    print(f"{ran:,} cases on {kernels:,} distinct kernels, {len(failures)} failures")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
