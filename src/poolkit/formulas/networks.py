"""Batcher's odd-even merging and sorting networks, pruned to the outputs that are read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from poolkit.formulas.emitter import Emitter, Value

Wire = int
Wires = list[Wire]


class _Gate(NamedTuple):
    is_max: bool
    a: Wire
    b: Wire


class _Input(NamedTuple):
    label: Hashable


class Network:
    """Minima and maxima of labelled inputs. Building is symbolic, so that alternatives can be costed."""

    def __init__(self) -> None:
        self._nodes: list[_Gate | _Input] = []

    def _add(self, node: _Gate | _Input) -> Wire:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def inputs(self, labels: Iterable[Hashable]) -> Wires:
        return [self._add(_Input(label)) for label in labels]

    def min(self, *wires: Wire) -> Wire:
        return functools.reduce(lambda a, b: self._add(_Gate(False, a, b)), wires)

    def max(self, *wires: Wire) -> Wire:
        return functools.reduce(lambda a, b: self._add(_Gate(True, a, b)), wires)

    def merge(self, a: Wires, b: Wires) -> Wires:
        """Two sorted lists, of any lengths, as one."""
        if not (a and b):
            return a or b
        if len(a) == len(b) == 1:
            return [self.min(a[0], b[0]), self.max(a[0], b[0])]
        even, odd = self.merge(a[::2], b[::2]), self.merge(a[1::2], b[1::2])
        pairs = list(zip(odd, even[1:], strict=False))
        compared = [wire for pair in pairs for wire in (self.min(*pair), self.max(*pair))]
        return [even[0], *compared, *odd[len(pairs) :], *even[len(pairs) + 1 :]]

    def merge_all(self, lists: Sequence[Wires]) -> Wires:
        """The shortest two first, as in Huffman's code."""
        rest = list(lists) or [[]]
        while len(rest) > 1:
            a, b, *others = sorted(rest, key=len)
            rest = [*others, self.merge(a, b)]
        return rest[0]

    def sort(self, wires: Wires) -> Wires:
        half = len(wires) // 2
        return self.merge(self.sort(wires[:half]), self.sort(wires[half:])) if half else wires

    def kth(self, a: Wires, b: Wires, rank: int) -> Wire:
        """Of two sorted lists: the least, over the ways to take rank + 1 elements, of the last one taken."""
        takes = range(max(0, rank + 1 - len(b)), min(len(a), rank + 1) + 1)
        least = None
        for take in takes:
            last = self.max(*a[:take][-1:], *b[: rank + 1 - take][-1:])
            least = last if least is None else self.min(least, last)
        assert least is not None
        return least

    def select(self, lists: Sequence[Wires], ranks: Sequence[int]) -> Wires:
        """These ranks of the union of sorted lists, by whichever of a few methods takes fewest gates."""
        ordered, methods = sorted(lists, key=len), []
        for last, rest in ((ordered[0], ordered[1:]), (ordered[-1], ordered[:-1])):
            merged = self.merge_all(rest)
            methods.append([self.kth(merged, last, rank) for rank in ranks])
            whole = self.merge(merged, last)
            methods.append([whole[rank] for rank in ranks])
        if len(ordered[0]) == len(ordered[-1]):
            methods.append(self._select_in_matrix(lists, ranks))
        return min(methods, key=self.cost)

    def _select_in_matrix(self, columns: Sequence[Wires], ranks: Sequence[int]) -> Wires:
        """With its rows sorted too, most places in a matrix are known to hold too little or too much."""
        height, width = len(columns[0]), len(columns)
        below, candidates = 0, []
        for i, row in enumerate(zip(*columns, strict=True)):
            kept = []
            ascending = [self.min(*row), *self.sort(list(row))[1:-1], self.max(*row)][:width]
            for j, wire in enumerate(ascending):
                if height * width - (height - i) * (width - j) < min(ranks):
                    below += 1
                elif (i + 1) * (j + 1) - 1 <= max(ranks):
                    kept.append(wire)
            candidates.append(kept)
        merged = self.merge_all(candidates)
        return [merged[rank - below] for rank in ranks]

    def _live(self, outputs: Iterable[Wire]) -> Wires:
        live, waiting = set(), list(outputs)
        while waiting:
            if (wire := waiting.pop()) not in live:
                live.add(wire)
                waiting += node[1:] if isinstance(node := self._nodes[wire], _Gate) else ()
        return sorted(live)

    def cost(self, outputs: Iterable[Wire]) -> int:
        return sum(isinstance(self._nodes[wire], _Gate) for wire in self._live(outputs))

    def emit(
        self, k: Emitter, outputs: Sequence[Wire], load: Callable[..., Value], *, by_xor: bool = False
    ) -> list[Value]:
        """Of integers. `load(label)` is called just before an input's first use, to spare registers.

        Some compilers take exponential time over nested minima and maxima, unless the latter are `by_xor`.
        """
        values: dict[Wire, Value] = {}

        def value(wire: Wire) -> Value:
            if wire not in values:
                node = self._nodes[wire]
                assert isinstance(node, _Input)
                values[wire] = load(node.label)
            return values[wire]

        for wire in self._live(outputs):
            if isinstance(gate := self._nodes[wire], _Gate):
                a, b = value(gate.a), value(gate.b)
                if gate.is_max:
                    values[wire] = a ^ b ^ k.minimum(a, b) if by_xor else k.maximum(a, b)
                else:
                    values[wire] = k.minimum(a, b)
        return list(map(value, outputs))


def emit_sort(k: Emitter, count: int, load: Callable[[int], Value]) -> list[Value]:
    network = Network()
    return network.emit(k, network.sort(network.inputs(range(count))), load)


def value_at(k: Emitter, values: Sequence[Value], rank: Value) -> Value:
    """values[rank] without indexing, so that each lane can have its own: a tree over the rank's bits."""
    bit = 1
    while len(values) > 1:
        is_odd = (rank & bit).ne(0)
        pairs = (values[at : at + 2] for at in range(0, len(values), 2))
        values, bit = [k.select(is_odd, pair[1], pair[0]) if pair[1:] else pair[0] for pair in pairs], 2 * bit
    return values[0]


def most_frequent(
    k: Emitter, best: tuple[Value, Value, Value], key: Value, repeats: Value
) -> tuple[Value, Value, Value]:
    """A step along sorted keys. The state is the mode so far, its repeats, and those of the last key."""
    mode, most, run = best
    run = k.select(repeats, run + 1, 0)
    return k.select(run > most, key, mode), k.maximum(run, most), run
