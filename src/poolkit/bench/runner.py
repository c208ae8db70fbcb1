"""Runs the chosen rows: one process a peer, one at a time, because idle thread pools spin."""

from __future__ import annotations

import fnmatch
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from poolkit.bench.peers import PEERS, Options
from poolkit.bench.results import Line, Results, Timing, is_rival
from poolkit.bench.sections import DEFAULT_SECTIONS, BenchRow, Section, sections
from poolkit.bench.worker import Request
from poolkit.bench.workloads.base import Workload
from poolkit.bench.workloads.program import Model
from poolkit.bench.workloads.window import Window

_WORKER = "from poolkit.bench.worker import main; main()"
_WITHIN_REACH = 2.5  # of the fastest rival: more than a busy machine slows a call

Timings = dict[str, dict[Workload, Timing | None]]  # by peer


@dataclass(frozen=True)
class RowFilter:
    """What to run. An empty filter keeps everything; `rows` holds shell patterns or parts of names."""

    sections: Sequence[str] = ()
    rows: Sequence[str] = ()
    peers: Sequence[str] | None = None
    layout: str | None = None
    mode: str | None = None
    backend: str = "cpu"
    scale: float = 1.0

    def _keeps(self, row: BenchRow) -> bool:
        return (
            (not self.rows or any(fnmatch.fnmatchcase(row.name, f"*{part}*") for part in self.rows))
            and (not self.layout or row.layout in ("", self.layout))
            and self.mode in (None, row.mode or "infer")
        )

    def _names(self, known: Sequence[str]) -> list[str]:
        extra = [name for name in known if name not in DEFAULT_SECTIONS]
        groups = {"all": known, "default": DEFAULT_SECTIONS, "extra": extra}
        _require_known("section", self.sections, [*known, *groups])
        asked = self.sections or ["default"]
        return list(dict.fromkeys(name for group in asked for name in groups.get(group, [group])))

    def chosen(self) -> list[Section]:
        known = sections(self.backend)
        _require_known("peer", self.peers or (), [*PEERS, "none"])
        found = []
        for name in self._names(list(known)):
            rows = [row for row in known[name].rows if self._keeps(row)]
            if self.scale != 1:
                rows = [replace(row, work=row.work.scaled(self.scale)) for row in rows]
            ours, *others = known[name].peers
            others = [peer for peer in others if self.peers is None or peer in self.peers]
            if rows:
                found.append(Section(name, tuple(rows), (ours, *others)))
        if not found:
            raise ValueError("no row passes these filters; `poolkit bench all --list` shows every row")
        return found


def _require_known(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"there is no {kind} {name!r}. Choose from: {', '.join(known)}.")


def _run_process(request: Request) -> Iterator[list[Timing]]:
    """The timings of each workload in order, ending early with a failure if the process dies."""
    threads = str(request.options.threads)
    pools = ("POOLKIT_NUM", "OMP_NUM", "OPENBLAS_NUM", "NUMBA_NUM", "POLARS_MAX")
    settings = {f"{pool}_THREADS": threads for pool in pools}
    environment = {**os.environ, **settings, **PEERS[request.peer].environment}
    with tempfile.TemporaryFile() as sent, tempfile.TemporaryFile() as log:
        pickle.dump(request, sent)
        sent.seek(0)
        command = [sys.executable, "-c", _WORKER]
        with subprocess.Popen(
            command, stdin=sent, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as child:
            assert child.stdout is not None
            try:
                for _ in request.works:
                    reply = child.stdout.readline()
                    if not reply:
                        status = child.wait()
                        log.seek(0)
                        last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                        yield [Timing("failed", f"its process ended with status {status}. {last}".strip())]
                        return
                    yield [Timing(**each) for each in json.loads(reply)]
            finally:
                child.kill()


def _run_peer(peer: str, works: list[Workload], options: Options) -> Iterator[tuple[Workload, Timing]]:
    # A process's peak memory never falls, so each model has a process to itself.
    batches = [[work for work in works if not isinstance(work, Model)]]
    batches += [[work] for work in works if isinstance(work, Model)]
    for waiting in batches:
        while waiting:
            for (timing,) in _run_process(Request(peer, list(waiting), options)):
                yield waiting.pop(0), timing


def _as_run_by(peer: str, work: Workload) -> Workload:
    """Rows that a peer cannot tell apart are measured once."""
    if isinstance(work, Window) and PEERS[peer].has_own_layout:
        return replace(work, layout="first")
    return work


def _contenders(chosen: Sequence[Section], timings: Timings) -> dict[str, list[Workload]]:
    """The timings that could decide a row: all but those of rivals that are far behind its fastest."""
    found: dict[str, dict[Workload, None]] = {peer: {} for peer in timings}
    for section in chosen:
        for row in section.rows:
            works = {peer: _as_run_by(peer, row.work) for peer in section.peers if peer in timings}
            times = {peer: t.seconds for peer in works if (t := timings[peer][works[peer]]) and t.seconds}
            fastest = min((times[peer] for peer in filter(is_rival, times)), default=0)
            for peer, seconds in times.items():
                if not is_rival(peer) or seconds <= _WITHIN_REACH * fastest:
                    found[peer][works[peer]] = None
    return {peer: list(works) for peer, works in found.items()}


def _measure(works: dict[str, list[Workload]], options: Options, timings: Timings) -> None:
    """One round. A timing replaces an earlier one if it is lower, or a fault."""
    with tqdm(total=sum(map(len, works.values())), unit="row", leave=False, disable=None) as progress:
        for peer, waiting in works.items():
            progress.set_description(peer)
            if not PEERS[peer].is_installed():
                missing = Timing("skipped", f"needs {' and '.join(PEERS[peer].packages)}")
                timings[peer].update(dict.fromkeys(waiting, missing))
                progress.update(len(waiting))
                continue
            for work, timing in _run_peer(peer, waiting, options):
                found = filter(None, (timings[peer][work], timing))
                timings[peer][work] = min(found, key=lambda each: each.seconds or 0)
                progress.update()


def _take_turns(peer: str, rival: str, options: Options, timings: Timings) -> None:
    """Time a model before and after `convert` in one process. Each keeps the peak memory of its own."""
    for work in [work for work in timings.get(rival, ()) if type(work) is Model]:
        alone = [each for name in (peer, rival) if (each := timings[name][work]) and each.seconds]
        if len(alone) == 2:
            (together,) = _run_process(Request(peer, [work], options, rival))
            for name, own, timing in zip((peer, rival), alone, together, strict=False):
                timings[name][work] = replace(timing, peak_bytes=own.peak_bytes)


def run(chosen: Sequence[Section], options: Options, machine: dict[str, Any], rounds: int = 1) -> Results:
    """Measure every row beside each of its peers that is installed."""
    timings: Timings = {}
    for section in chosen:
        for peer in section.peers:
            if peer == section.peers[0] or PEERS[peer].is_installed():
                works = (_as_run_by(peer, row.work) for row in section.rows)
                timings.setdefault(peer, {}).update(dict.fromkeys(works))
    _measure({peer: list(measured) for peer, measured in timings.items()}, options, timings)
    for _ in range(rounds - 1):
        _measure(_contenders(chosen, timings), options, timings)
    _take_turns("poolkit-torch", "torch", options, timings)

    asked = dict.fromkeys(peer for section in chosen for peer in section.peers)
    versions = {name: version for peer in timings for name, version in PEERS[peer].versions().items()}
    absent = [peer for peer in asked if not PEERS[peer].is_installed()]
    results = Results({**machine, "threads": options.threads, "versions": versions, "absent": absent})
    for section in chosen:
        for row in section.rows:
            found = {peer: timings.get(peer, {}).get(_as_run_by(peer, row.work)) for peer in section.peers}
            kept = {peer: timing for peer, timing in found.items() if timing}
            results.lines.append(Line(section.name, row.name, row.layout, row.mode, kept))
    return results
