"""Pooling `groups` of small planes, one axis after another.

Lines are so short that their prefixes and suffixes (see `van_herk`) are written out in full and stay in
registers, and padding costs nothing. For the pass along the rows, squares of strips are transposed.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.groups import (
    LONGEST_LINE,
    MOST_CELLS,
    Group,
    PlaneGrouping,
    VectorLine,
    constant_axis,
    each_group,
    each_line,
    line_length,
)
from poolkit.backends.cpu.window.separable.merging import Merger
from poolkit.backends.cpu.window.separable.shuffles import by_part, transposed
from poolkit.backends.cpu.window.separable.tiles import Tile
from poolkit.backends.cpu.window.separable.tiling import ScratchLayout
from poolkit.formulas.emitter import I32, Value
from poolkit.formulas.monoids import Monoid, State
from poolkit.formulas.signature import Arguments, WindowSignature
from poolkit.formulas.windows import finish_window, lift_tap
from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import FLOAT32, FLOAT64
from poolkit.spec.sizes import ceil_div, round_up

MOST_WRITTEN_OUT = 160  # steps, each a merge or a shuffle for one element of a line: 2 ms to compile


def planes_launch(nest: Nest, target: Target) -> KernelLaunch | None:
    """None unless the problem is a plain pooling of many small, dense planes."""
    pool, signature = nest.pool, WindowSignature.of(nest.pool)
    if signature.is_masked or pool.post or pool.reduction.heavy_parts or (pool.indices and pool.argmax):
        return None
    sizes = [part.type.size for part in _reduction(signature, {}).start(VectorEmitter(target))]
    grouping = PlaneGrouping.of(nest, target, sizes)
    if grouping is None or not pool.geometry.fewest_taps:
        return None
    converts = signature.source != signature.result or not (
        signature.selects or signature.source in (FLOAT32, FLOAT64)
    )
    shuffles = 0 if grouping.channels > 1 else max(math.log2(grouping.side) - 1, 1)
    steps = (len(sizes) + 2 * converts) * (1 + shuffles)
    if steps * sum(map(line_length, grouping.axes)) > MOST_WRITTEN_OUT:
        return None
    (*outer, row), scratch = grouping.axes, ScratchLayout()
    for number in range(1, len(grouping.axes)):
        rows = math.prod(axis.size if n < number else axis.outputs for n, axis in enumerate(outer))
        elements = rows * round_up(row.outputs, grouping.side) * grouping.members
        scratch.add(f"states{number}", elements * sum(sizes))
    scratch.add_stages(nest, list(pool.outputs), grouping.members, outer[0].outputs)
    return grouping.launch(emit_planes, grouping, nest, target, scratch)


def _reduction(signature: WindowSignature, arguments: Arguments) -> Monoid:
    """For indices, a winner carries its flat position in place of its tap number."""
    if signature.indices:
        signature = replace(signature, most_taps=MOST_CELLS)
    return signature.reduction(arguments, gaps=False, chain=LONGEST_LINE)


def line_windows(
    axis: Axis, element: Callable[[int], State], merge: Callable[[State, State], State]
) -> Iterator[State]:
    """Each window of a line in turn, from the states of the elements at its positions."""
    step, block = axis.dilation, axis.window * axis.dilation

    @functools.cache
    def prefix(last: int) -> State:
        return element(last) if last % block < step else merge(prefix(last - step), element(last))

    @functools.cache
    def suffix(first: int) -> State:
        is_last = first % block >= block - step or first + step >= axis.size
        return element(first) if is_last else merge(element(first), suffix(first + step))

    for output in range(axis.outputs):
        taps = axis.taps(output)
        first, last = (axis.start(output) + tap * step for tap in (taps[0], taps[-1]))
        if first // block != last // block:
            yield merge(suffix(first), prefix(last))
        else:
            yield prefix(last) if first % block < step else suffix(first)


def emit_planes(k: VectorEmitter, grouping: PlaneGrouping) -> None:
    Planes(k, grouping).emit()


class Planes:
    def __init__(self, k: VectorEmitter, grouping: PlaneGrouping) -> None:
        self.k = k
        self.grouping = grouping
        self.axes, self.side, self.signature = grouping.axes, grouping.side, grouping.tile.pooling
        self.lanes = grouping.lanes
        self.strips = ceil_div(self.axes[-1].outputs, grouping.side)
        self.tile = Tile(k, grouping.tile)
        self.reduction = _reduction(self.signature, self.tile.nest.arguments)
        self.merger = Merger(k, self.reduction, self.lanes)

    def emit(self) -> None:
        with each_group(self.tile, self.grouping) as groups:
            x = groups.pop("x")
            for monoid, watch in self.merger.attempts():
                self.merge = functools.partial(monoid.merge, self.k)
                self._pool_rows(x, watch)
                for number in reversed(range(len(self.axes) - 1)):
                    self._pool_lines(number, {} if number else groups)

    def _pool_rows(self, x: Group, watch: Callable[[Sequence[Value]], None]) -> None:
        k, side, number = self.k, self.side, len(self.axes) - 1
        axis, rows = self.axes[number], math.prod(outer.size for outer in self.axes[:number])
        with (
            k.loop(0, rows, side, entered=True) as row,
            k.loop(0, self.grouping.vectors, entered=True) as vector,
        ):
            row = k.minimum(row, rows - side) if rows % side else row
            x.seek(row * axis.size, vector, axis.size, rows * axis.size)

            @functools.cache
            def columns(first: int) -> Sequence[Value]:
                loaded = [x.load(n * axis.size + first) for n in range(side)]
                watch(loaded)
                return transposed(k, loaded)

            def element(position: int) -> State:
                first = min(position - position % side, axis.size - side)
                stored = columns(first)[position - first]
                tap = k.constant(self._weigh(number, position), self.merger.types[-1])
                return lift_tap(
                    k, self.signature, self.tile.nest.arguments, self.reduction, lambda _: stored, tap
                )

            windows: list[State] = []
            for state in self._windows(number, element):
                windows.append(tuple(k.splat(part, self.lanes) for part in state))
                if len(windows) % side and len(windows) < axis.outputs:
                    continue
                for n, parts in enumerate(by_part(functools.partial(transposed, k), windows[-side:])):
                    skipped = n * self.strips + (len(windows) - 1) // side
                    self.merger.store(self._state(number, row * self.strips, vector, skipped), parts)

    def _pool_lines(self, number: int, results: dict[str, Group]) -> None:
        """Along an axis outside the row, with those inside it done."""
        k, axis = self.k, self.axes[number]
        lengths = [inner.outputs for inner in self.axes[number + 1 :]]
        rows, cells = math.prod(lengths[:-1]), math.prod(lengths)  # from one position to the next
        outside = math.prod(outer.size for outer in self.axes[:number])
        with k.loop(0, outside, entered=True) as outer, each_line(k, self.grouping, lengths) as line:
            for group in results.values():
                group.seek(line.row * lengths[-1] + line.column, line.vector, 1, cells)

            def kept(stage: int, length: int, position: int) -> Pointer:
                first = (outer * (length * rows) + line.row) * self.strips + line.strip
                return self._state(stage, first, line.vector, position * rows * self.strips)

            def element(position: int) -> State:
                state = self.merger.load(kept(number + 1, axis.size, position))
                return self._moved(state, self._weigh(number, position))

            with contextlib.ExitStack() as stack:
                stores = {
                    name: stack.enter_context(
                        group.storing(axis.outputs, cells, line.vector, self.tile.region(name))
                    )
                    for name, group in results.items()
                }
                for position, state in enumerate(self._windows(number, element)):
                    if number:
                        self.merger.store(kept(number, axis.outputs, position), state)
                        continue
                    for name, value in self._finish(state, position, line).items():
                        stores[name](position, k.splat(value, self.lanes))

    def _state(self, stage: int, strip: Value, vector: Value, skipped: int) -> Pointer:
        size, vectors = self.merger.vector_bytes, self.grouping.vectors
        return (
            self.tile.region(f"states{stage}") + (strip * vectors + vector) * size + skipped * vectors * size
        )

    def _windows(self, number: int, element: Callable[[int], State]) -> Iterator[State]:
        axis = self.axes[number]
        for output, state in enumerate(line_windows(axis, functools.cache(element), self.merge)):
            yield (
                self._moved(state, -self._weigh(number, axis.start(output)))
                if self.signature.argmax
                else state
            )

    def _weigh(self, number: int, position: int) -> int:
        """What a position along one axis adds to a winner's flat position, or to its tap number."""
        if self.signature.indices:
            return position * math.prod(inner.size for inner in self.axes[number + 1 :])
        tap = position // self.axes[number].dilation
        return tap * math.prod(inner.window for inner in self.axes[number + 1 :])

    def _moved(self, state: State, weight: int) -> State:
        return (*state[:-1], state[-1] + weight) if self.signature.reports_winner else state

    def _finish(self, state: State, position: int, line: VectorLine) -> dict[str, Value]:
        k = self.k
        columns = k.vector([lane % self.side for lane in range(self.lanes)], I32) + line.column.to(I32)

        def taps(counted: str) -> Value:
            total = k.constant(1, I32)
            for axis, output in zip(self.axes, (k.index(position), *line.outputs, columns), strict=True):
                total *= constant_axis(k, axis).count(output.to(I32), counted)
            return total

        no_operands: dict[str, Value] = {}
        arguments, read = self.tile.nest.arguments, no_operands.__getitem__
        return finish_window(
            k,
            self.signature,
            arguments,
            self.reduction,
            state,
            read=read,
            taps=taps,
            locate=lambda flat: flat,
        )
