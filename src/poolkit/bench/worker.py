"""The process in which one peer runs its rows. Reads a request from standard input; prints a line a row."""

from __future__ import annotations

import json
import os
import pickle
import statistics
import sys
from dataclasses import asdict, dataclass
from functools import partial

from poolkit.bench.peers import PEERS, Options, Trials, everyday
from poolkit.bench.results import FLOORS, Timing
from poolkit.bench.trial import Skipped, Trial, fastest
from poolkit.bench.workloads.base import Workload, WrongResult
from poolkit.bench.workloads.everyday import Everyday
from poolkit.bench.workloads.labelled import Pyramid
from poolkit.bench.workloads.program import Model
from poolkit.bench.workloads.small import SmallCall
from poolkit.system import host


@dataclass(frozen=True)
class Request:
    peer: str
    works: list[Workload]
    options: Options


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _small_calls(name: str) -> Trials:
    """They are timed beside PyTorch's own alone."""
    if name not in ("poolkit", "torch") or not PEERS["torch"].is_installed():
        return lambda *_: ()
    from poolkit.bench.peers import small

    return partial(small.trials, ours=name == "poolkit")


def measure(name: str, work: Workload, options: Options) -> Timing:
    """Check each way that a peer has to do `work`, then time those that are right."""
    peer = PEERS[name]
    make_trials = _small_calls(name) if isinstance(work, SmallCall) and "cuda" not in name else peer.load()
    if isinstance(work, Everyday) and name not in FLOORS:
        make_trials = getattr(everyday, name)
    idle_bytes = host.peak_memory()
    arrays = work.arrays(aligned=not name.startswith("poolkit"))
    traffic = sum(map(sum, work.traffic(arrays))) if name in FLOORS else None
    checked: list[Trial] = []
    refusal = Timing("skipped", "has no such operation")
    try:
        for trial in make_trials(work, arrays, options):
            try:
                # A scatter changes its table, so each trial has its own expected values.
                trial.check([] if trial.read is None else work.expected(arrays))
                checked.append(trial)
            except WrongResult as error:
                refusal = Timing("wrong", f"{trial.name}: {error}")
            except Skipped as error:
                refusal = Timing("skipped", str(error))
    except Skipped as error:
        refusal = Timing("skipped", str(error))
    if not checked:
        return refusal
    trial, samples = fastest(checked, options.seconds)
    peak = host.peak_memory() - idle_bytes if isinstance(work, Model) else None
    if isinstance(work, Pyramid):
        peak = host.peak_memory_of_children()  # a whole process's, with Python and its libraries
    counts = trial.count(trial.call) if trial.count else ()
    return Timing(
        "ok", trial.name, statistics.median(samples), min(samples), len(samples), peak, traffic, *counts
    )


def main() -> None:
    request: Request = pickle.load(sys.stdin.buffer)
    # Libraries print; only timings may reach the runner.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # XLA has no thread setting, but counts the cores that it may use.
    host.keep_to_cores(request.options.threads)
    for work in request.works:
        try:
            timing = measure(request.peer, work, request.options)
        except WrongResult as error:
            timing = Timing("wrong", str(error))
        except Exception as error:
            timing = Timing("failed", _summary(error))
        print(json.dumps(asdict(timing)), file=replies, flush=True)
