"""Transposing registers, in shuffles that mostly stay within a *section* of each, where they are cheapest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.formulas.emitter import Value
from poolkit.formulas.monoids import State

SECTION_BYTES = 16

Vectors = Sequence[Value]


def _zipped(k: VectorEmitter, vectors: Vectors, span: int, ways: int, unit: int = 1) -> Vectors:
    """Perfect shuffles within each `span` of lanes, until `ways` parts of the list alternate by `unit`s."""
    middle, width = len(vectors) // 2, vectors[0].lanes
    low = [
        n - n % span + n % span // (2 * unit) * unit + n % unit + n // unit % 2 * width for n in range(width)
    ]
    for _ in range(ways.bit_length() - 1):
        pairs = zip(vectors[:middle], vectors[middle:], strict=True)
        vectors = [k.shuffle(pair, [n + half for n in low]) for pair in pairs for half in (0, span // 2)]
    return vectors


def transposed(k: VectorEmitter, vectors: Vectors) -> Vectors:
    """Transposes each square that the vectors' lanes form side by side."""
    return _zipped(k, vectors, len(vectors), len(vectors))


def deinterleaved(k: VectorEmitter, vectors: Vectors, width: int, section: int) -> Vectors:
    """Of n registers end to end: every nth lane from the first, then from the second, and so on."""
    registers = [
        k.shuffle(each, range(n, n + width)) for each in vectors for n in range(0, each.lanes, width)
    ]
    return _zipped(k, _zipped(k, registers, width, width // section, section), section, section)


def interleaved(k: VectorEmitter, phases: Vectors, section: int) -> Vectors:
    """The inverse of `deinterleaved`."""
    width, side = phases[0].lanes, min(section, len(phases))
    squares = [_zipped(k, phases[n : n + side], section, side) for n in range(0, len(phases), side)]
    registers = list(itertools.chain(*zip(*squares, strict=True)))
    picks = [[lane for lane in range(2 * width) if lane // section % 2 == odd] for odd in (0, 1)]
    for _ in range((width // section).bit_length() - 1):
        registers = [
            k.shuffle(registers[n : n + 2], half) for half in picks for n in range(0, len(phases), 2)
        ]
    return registers


def by_part(rearrange: Callable[[Vectors], Vectors], states: Sequence[State]) -> list[State]:
    return list(zip(*map(rearrange, zip(*states, strict=True)), strict=True))
