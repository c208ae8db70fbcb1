"""The floor: a threaded pass that reads as many bytes as a workload's input and writes as many as its output.

No one loop is fastest on every machine and size, so several race: with plain and with streaming stores,
with and without prefetches, over a few streams of addresses (one alone never won).
The result is never allocated, so the floor pays for no page fault.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.program import JobStep, link
from poolkit.backends.cpu.runtime import Job, compile_kernel
from poolkit.backends.cpu.target import Target, current_target
from poolkit.bench.peers import Options
from poolkit.bench.trial import Call, Trial
from poolkit.bench.workloads.base import Array, Arrays, Workload, empty
from poolkit.formulas.emitter import U64
from poolkit.spec.sizes import CACHE_LINE, ceil_div

_TASK_BYTES = 1 << 20
_PREFETCH_BYTES = 1024
_LONGEST_ROUND = 8  # lines, on the busier side


@dataclass(frozen=True)
class FloorLoop:
    streaming: bool
    streams: int
    prefetch: bool  # what is read, and what plain stores will write

    def __str__(self) -> str:
        stores = "streaming" if self.streaming else "plain"
        return f"{stores} stores, {self.streams} streams" + (", prefetch" if self.prefetch else "")


LOOPS = [
    FloorLoop(streaming, *reads)
    for streaming in (False, True)
    for reads in ((2, False), (4, False), (2, True))
]


def _emit(loop: FloorLoop, reads: int, writes: int, target: Target) -> str:
    """Each task alternates reads and writes, then finishes whichever side has lines left."""
    phases = {"both": (reads, writes), "reading": (1, 0), "writing": (0, 1)}  # lines a round, in each stream
    k, width = VectorEmitter(target, ["source pitch", "result pitch", *phases]), target.vector_bytes
    pitches = k.parameter("source pitch"), k.parameter("result pitch")  # from a stream to the next
    seen = k.variable(k.constant(0, U64), width // 8)

    def sweep(start: Pointer, lines: int, *, is_store: bool) -> None:
        for stream, offset in itertools.product(range(loop.streams), range(0, lines * CACHE_LINE, width)):
            at = start + pitches[is_store] * stream + offset
            if loop.prefetch and offset % CACHE_LINE == 0 and not (is_store and loop.streaming):
                k.prefetch(at + _PREFETCH_BYTES, write=is_store)
            if is_store:
                (k.stream if loop.streaming else k.store)(at, seen.get())
            else:
                seen.set(seen.get() | k.load(at, U64, width // 8))

    with k.loop(k.begin, k.end, entered=True) as task:
        places = [k.variable(k.operand(side) + task * loop.streams * pitches[side]) for side in range(2)]
        for phase, lines in phases.items():
            with k.loop(0, k.parameter(phase)):
                for side, place in enumerate(places):
                    sweep(place.get(), lines[side], is_store=bool(side))
                    place.set(place.get() + lines[side] * CACHE_LINE)
    k.store(k.scratch, seen.get())  # or the last loads would be dropped
    k.fence()
    return k.text()


def _round(read_lines: int, write_lines: int) -> tuple[int, int]:
    """Small numbers of lines to read and to write in turn, in about the whole pass's proportion."""
    fewer, more = sorted((read_lines, write_lines))
    share = max(Fraction(fewer, more), Fraction(1, _LONGEST_ROUND)).limit_denominator(_LONGEST_ROUND)
    pair = share.denominator, share.numerator
    return pair if read_lines >= write_lines else (pair[1], pair[0])


class Pass:
    """Reads `read` bytes and writes `written`, each rounded up to a cache line a stream."""

    def __init__(self, read: int, written: int, threads: int) -> None:
        total = read + written
        self.tasks = ceil_div(total, _TASK_BYTES * threads) * threads if total > _TASK_BYTES // 4 else 1
        most = max(loop.streams for loop in LOOPS)
        self.lines = [
            max(1, ceil_div(size, self.tasks * most * CACHE_LINE)) * most for size in (read, written)
        ]
        self.source, self.result = (self._buffer(lines) for lines in self.lines)

    def _buffer(self, lines: int) -> Array:
        buffer = empty((self.tasks * lines * CACHE_LINE,), np.uint8, aligned=True)
        buffer.fill(1)  # pages that were never written all share one page of zeros
        return buffer

    def call(self, loop: FloorLoop) -> Call:
        target = current_target()
        read_lines, write_lines = (lines // loop.streams for lines in self.lines)
        reads, writes = _round(read_lines, write_lines)
        rounds = min(read_lines // reads, write_lines // writes)
        source = _emit(loop, reads, writes, target)
        counts = rounds, read_lines - rounds * reads, write_lines - rounds * writes
        job = Job(
            compile_kernel(source, lambda: source, target),
            [read_lines * CACHE_LINE, write_lines * CACHE_LINE, *counts],
            self.tasks,
            scratch_bytes=CACHE_LINE,
            cost=self.source.nbytes + self.result.nbytes,
        )
        return functools.partial(link({}, 2, JobStep(job, range(2))).launch, self.source, self.result)


def trials(work: Workload, arrays: Arrays, options: Options) -> Iterator[Trial]:
    passes = [Pass(read, written, options.threads) for read, written in work.traffic(arrays)]
    if not passes:
        return
    # Forward and backward each take their own best loop, but are timed together, sharing the caches.
    calls = [{loop: each.call(loop) for loop in LOOPS} for each in passes]
    chosen = [LOOPS[0]] * len(passes)

    def trial(loops: list[FloorLoop]) -> Trial:
        steps = [by_loop[loop] for by_loop, loop in zip(calls, loops, strict=True)]
        call = steps[0] if len(steps) == 1 else lambda: [step() for step in steps]
        return Trial("; ".join(map(str, loops)), call, None)

    for n in range(len(passes) - 1):
        chosen[n] = min(LOOPS, key=lambda loop: min(trial([*chosen[:n], loop, *chosen[n + 1 :]]).samples(0)))
    for loop in LOOPS:
        yield trial([*chosen[:-1], loop])
