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

from poolkit.backends.cpu.program import JobStep, link
from poolkit.backends.cpu.runtime import Job, compile_kernel
from poolkit.backends.cpu.target import Target, current_target
from poolkit.bench.peers import Options
from poolkit.bench.trial import Call, Trial
from poolkit.bench.workloads.base import Array, Arrays, Workload, empty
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


def _emit_rounds(name: str, previous: str, loop: FloorLoop, reads: int, writes: int, target: Target) -> str:
    """`%{name}.count` rounds that each read `reads` lines and write `writes`, in every stream."""
    width = target.vector_bytes
    vector = f"<{width // 8} x i64>"
    hint = ", !nontemporal !0" if loop.streaming else ""
    body, seen = [], f"%{name}.seen"
    for side, lines, is_store in (("from", reads, False), ("to", writes, True)):
        for stream, offset in itertools.product(range(loop.streams), range(0, lines * CACHE_LINE, width)):
            at = f"%{name}.{side}{stream}.{offset}"
            body += [
                f"{at}.skip = mul i64 %{side}.stream, {stream}",
                f"{at}.base = getelementptr i8, ptr %{name}.{side}, i64 {at}.skip",
                f"{at} = getelementptr i8, ptr {at}.base, i64 {offset}",
            ]
            if loop.prefetch and offset % CACHE_LINE == 0 and not (is_store and loop.streaming):
                body.append(f"{at}.ahead = getelementptr i8, ptr {at}, i64 {_PREFETCH_BYTES}")
                body.append(f"call void @llvm.prefetch.p0(ptr {at}.ahead, i32 {is_store:d}, i32 3, i32 1)")
            if is_store:
                body.append(f"store {vector} {seen}, ptr {at}, align {width}{hint}")
                continue
            body.append(f"{at}.value = load {vector}, ptr {at}, align {width}")
            body.append(f"{at}.seen = or {vector} {seen}, {at}.value")
            seen = f"{at}.seen"
    statements = "\n  ".join(body)
    return f"""
  br label %{name}
{name}:
  %{name}.round = phi i64 [0, %{previous}.done], [%{name}.next, %{name}.body]
  %{name}.from = phi ptr [%{previous}.from, %{previous}.done], [%{name}.from.next, %{name}.body]
  %{name}.to = phi ptr [%{previous}.to, %{previous}.done], [%{name}.to.next, %{name}.body]
  %{name}.seen = phi {vector} [%{previous}.seen, %{previous}.done], [{seen}, %{name}.body]
  %{name}.more = icmp ult i64 %{name}.round, %{name}.count
  br i1 %{name}.more, label %{name}.body, label %{name}.done
{name}.body:
  {statements}
  %{name}.from.next = getelementptr i8, ptr %{name}.from, i64 {reads * CACHE_LINE}
  %{name}.to.next = getelementptr i8, ptr %{name}.to, i64 {writes * CACHE_LINE}
  %{name}.next = add i64 %{name}.round, 1
  br label %{name}
{name}.done:"""


def _emit(loop: FloorLoop, reads: int, writes: int, target: Target) -> str:
    """Each task alternates reads and writes, then finishes whichever side has lines left."""
    vector = f"<{target.vector_bytes // 8} x i64>"
    names = ("from.stream", "to.stream", "both.count", "reading.count", "writing.count")
    parameters = "\n  ".join(
        f"%{name}.at = getelementptr i64, ptr %parameters, i64 {n}\n  %{name} = load i64, ptr %{name}.at"
        for n, name in enumerate(names)
    )
    return f"""
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
define i64 @kernel(ptr %operands, ptr %parameters, i64 %begin, i64 %end, ptr %scratch) {{
entry:
  {parameters}
  %source = load ptr, ptr %operands
  %result.at = getelementptr ptr, ptr %operands, i64 1
  %result = load ptr, ptr %result.at
  br label %start.done
start.done:
  %task = phi i64 [%begin, %entry], [%task.next, %writing.done]
  %start.seen = phi {vector} [zeroinitializer, %entry], [%writing.seen, %writing.done]
  %stream = mul i64 %task, {loop.streams}
  %from.skip = mul i64 %stream, %from.stream
  %to.skip = mul i64 %stream, %to.stream
  %start.from = getelementptr i8, ptr %source, i64 %from.skip
  %start.to = getelementptr i8, ptr %result, i64 %to.skip
  {_emit_rounds("both", "start", loop, reads, writes, target)}
  {_emit_rounds("reading", "both", loop, 1, 0, target)}
  {_emit_rounds("writing", "reading", loop, 0, 1, target)}
  %task.next = add i64 %task, 1
  %tasks.more = icmp ult i64 %task.next, %end
  br i1 %tasks.more, label %start.done, label %exit
exit:
  store volatile {vector} %writing.seen, ptr %scratch
  fence seq_cst
  ret i64 0
}}
!0 = !{{i32 1}}
"""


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
