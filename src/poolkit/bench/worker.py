"""The process in which one peer runs its rows. Reads a request from standard input; prints a line a row."""

from __future__ import annotations

import importlib
import json
import os
import pickle
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from poolkit.bench.peers import PEERS, Options
from poolkit.bench.results import FLOORS, Timing
from poolkit.bench.trial import Skipped, Trial, fastest, wall_clock
from poolkit.bench.workloads.base import Workload, WrongResult
from poolkit.bench.workloads.labelled import Pyramid
from poolkit.bench.workloads.program import Model
from poolkit.system import host

_TURNS = 15


@dataclass(frozen=True)
class Request:
    peer: str
    works: list[Workload]
    options: Options
    rival: str = ""  # takes turns with the peer, and its timing follows the peer's


def measure(name: str, work: Workload, options: Options) -> Timing:
    """Check each way that a peer has to do `work`, then time those that are right."""
    for package in PEERS[name].packages if isinstance(work, Model) else ():
        importlib.import_module(package)  # which is not the model's memory
    idle_bytes = host.peak_memory()
    arrays = work.arrays(aligned=not name.startswith("poolkit"))
    traffic = sum(map(sum, work.traffic(arrays))) if name in FLOORS else None
    checked: list[Trial] = []
    refusal = Timing("skipped", "has no such operation")
    try:
        for trial in PEERS[name].trials(work, arrays, options):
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
    return _timing(trial, samples, peak, traffic, *counts)


def in_turns(names: Sequence[str], work: Workload, options: Options) -> list[Timing]:
    """For peers that have one way each: a call of each in turn, so that a busy spell slows all alike."""
    trials = [trial for name in names for trial in PEERS[name].trials(work, {}, options)]
    turns = [[wall_clock(trial.call, 1) for trial in trials] for _ in range(_TURNS)]
    return [_timing(*pair) for pair in zip(trials, zip(*turns, strict=True), strict=True)]


def _timing(trial: Trial, samples: Sequence[float], *rest: int | None) -> Timing:
    return Timing("ok", trial.name, statistics.median(samples), min(samples), len(samples), *rest)


def main() -> None:
    request: Request = pickle.load(sys.stdin.buffer)
    # Libraries print; only timings may reach the runner.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # XLA has no thread setting, but counts the cores that it may use.
    host.keep_to_cores(request.options.threads)
    for work in request.works:
        try:
            if request.rival:
                timings = in_turns((request.peer, request.rival), work, request.options)
            else:
                timings = [measure(request.peer, work, request.options)]
        except WrongResult as error:
            timings = [Timing("wrong", str(error))]
        except Exception as error:
            timings = [Timing("failed", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")]
        print(json.dumps([*map(asdict, timings)]), file=replies, flush=True)
