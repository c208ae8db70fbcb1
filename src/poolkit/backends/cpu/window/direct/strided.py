"""Deinterleaving: a vector of every stride-th cell, in whichever order of lanes the processor finds cheapest.

A fold does not mind which lane holds which output, so the lanes are sorted just once, at its end.
"""

from __future__ import annotations

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.direct.plans import Lanes
from poolkit.backends.cpu.window.direct.rows import Loader
from poolkit.formulas.emitter import Value


class Shuffled:
    """Load `stride` vectors, and pick from them."""

    def __init__(self, k: VectorEmitter, lanes: Lanes, stride: int, element_bytes: int | None) -> None:
        """With no `element_bytes`, lanes stay in order."""
        self.k, self.lanes, self.stride = k, lanes, stride
        self.order = list(range(lanes.cells))  # the output in each lane
        per_register = 32 // (element_bytes or 32)
        is_regular = lanes.channels == 1 and stride in (2, 4) and stride <= per_register // 2
        if k.target.name == "avx2" and is_regular and lanes.cells % per_register == 0:
            # AVX2 shuffles cheaply only within each half of a register.
            run = per_register // 2 // stride
            self.order = [
                register + (2 * load + half) * run + cell
                for register in range(0, lanes.cells, per_register)
                for half in (0, 1)
                for load in range(stride)
                for cell in range(run)
            ]

    def tap(self, load: Loader, offset: int, phase: int) -> Value:
        """The cells at `offset + phase` from each output's start. Taps of one offset share their loads."""
        return self.pick(load(offset, self.lanes.cells * self.stride), phase)

    def pick(self, loaded: Value, phase: int) -> Value:
        return self.lanes.pick(self.k, loaded, [cell * self.stride + phase for cell in self.order])

    def sort(self, value: Value) -> Value:
        return self.lanes.pick(self.k, value, sorted(range(self.lanes.cells), key=self.order.__getitem__))


class Blended(Shuffled):
    """At stride 2, the even lanes of one load and the odd lanes of another that begins a cell before its end.

    x86 blends 8- and 16-bit lanes in one quick instruction, and needs three to shuffle them.
    """

    def __init__(self, k: VectorEmitter, lanes: Lanes, element_bytes: int) -> None:
        super().__init__(k, lanes, 2, None)
        width = self._width = min(lanes.cells, k.target.vector_bytes // element_bytes)
        self.order = [
            register + lane // 2 + lane % 2 * width // 2
            for register in range(0, lanes.cells, width)
            for lane in range(width)
        ]

    @staticmethod
    def suits(k: VectorEmitter, lanes: Lanes, stride: int, element_bytes: int) -> bool:
        is_narrow = element_bytes <= 2 and lanes.channels == 1 and lanes.cells >= 8
        return stride == 2 and is_narrow and k.target.has("avx2")

    def tap(self, load: Loader, offset: int, phase: int) -> Value:
        width, start = self._width, offset + phase
        if load(start, width).lanes == 1:
            return load(start, width)
        picks = [lane + lane % 2 * width for lane in range(width)]
        return self.k.join(
            [
                self.k.shuffle([load(at, width), load(at + width - 1, width)], picks)
                for at in range(start, start + 2 * self.lanes.cells, 2 * width)
            ]
        )
