"""Streaming a large result whose rows are not whole cache lines.

A group of tasks writes its run of the result into a buffer that L1 holds, and the run's whole lines are
streamed from there. A plain store would first read each line from memory.
"""

from __future__ import annotations

from poolkit.backends.cpu.codegen.emitter import Pointer
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.emitter import U8, U64, Value
from poolkit.spec.sizes import CACHE_LINE


class StagedResult:
    def __init__(self, nest: NestValues, name: str) -> None:
        self.k, self._nest, self._name = nest.k, nest, name
        self._result = nest.addresses[name]

    def open(self, begin: Value, end: Value) -> None:
        """From here to `flush`, the nest's address for the result leads these tasks into the buffer."""
        k, low, high = self.k, self._offset(begin), self._offset(end)
        self._target, self._bytes = self._result + low, high - low
        self._nest.addresses[self._name] = k.scratch + -low
        k.prefetch(self._target + self._bytes, write=True)  # the line that this run shares with the next

    def flush(self) -> None:
        k, target, size = self.k, self._target, self._bytes
        head = k.minimum(-target.number() & (CACHE_LINE - 1), size)
        tail = head + ((size - head) & -CACHE_LINE)
        self._copy_bytes(target, k.index(0), head)
        with k.loop(head, tail, CACHE_LINE) as line:
            k.store_in_order(
                target + line, k.load(k.scratch + line, U64, CACHE_LINE // U64.size), stream=True
            )
        self._copy_bytes(target, tail, size)

    def _copy_bytes(self, target: Pointer, low: Value, high: Value) -> None:
        with self.k.loop(low, high) as byte:
            self.k.store(target + byte, self.k.load(self.k.scratch + byte, U8))

    def _offset(self, task: Value) -> Value:
        """Where a task's part of the result begins. The result is `whole`s, each cut into `parts`."""
        whole, parts, part = (self.k.parameter(f"staged.{name}", U64) for name in ("whole", "parts", "part"))
        return self.k.index(task.to(U64) // parts * whole + task.to(U64) % parts * part)
