"""Streaming a large result whose rows are not whole cache lines.

A group of tasks writes its run of the result into a buffer that L1 holds, and the run's whole lines are
streamed from there. A plain store would first read each line from memory.
"""

from __future__ import annotations

from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.emitter import U8, U64, Value
from poolkit.spec.sizes import CACHE_LINE


class StagedResult:
    def __init__(self, nest: NestValues, name: str) -> None:
        self.k, self._nest, self._name = nest.k, nest, name
        self._result = nest.addresses[name]

    def open(self, begin: Value) -> None:
        """From here to `flush`, the nest's address for the result leads into the buffer, line for line."""
        low = self._offset(begin)
        self._origin = low - ((self._result + low).number() & (CACHE_LINE - 1))
        self._nest.addresses[self._name] = self.k.scratch + -self._origin

    def flush(self, end: Value) -> None:
        """A last part of a line waits for the next group. Only a range's two ends are copied by bytes."""
        k, target = self.k, self._result + self._origin
        first, last = k.maximum(self._offset(k.begin) - self._origin, 0), self._offset(end) - self._origin
        tail = last & -CACHE_LINE
        head = k.minimum((first + (CACHE_LINE - 1)) & -CACHE_LINE, tail)
        with k.loop(head, tail, CACHE_LINE) as at:
            k.store_in_order(target + at, k.load(k.scratch + at, U64, CACHE_LINE // U64.size), stream=True)
        for ends in ((first, head), (k.maximum(tail, first), k.select(end < k.end, 0, last))):
            with k.loop(*ends) as at:
                k.store(target + at, k.load(k.scratch + at, U8))
        k.store(k.scratch, k.load(k.scratch + tail, U8, CACHE_LINE))

    def _offset(self, task: Value) -> Value:
        """Where a task's part of the result begins. The result is `whole`s, each cut into `parts`."""
        whole, parts, part = (self.k.parameter(f"staged.{name}", U64) for name in ("whole", "parts", "part"))
        return self.k.index(task.to(U64) // parts * whole + task.to(U64) % parts * part)
