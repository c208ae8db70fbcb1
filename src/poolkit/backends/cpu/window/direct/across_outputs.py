"""Small windows along the innermost axis, with one output in each lane."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from poolkit.backends.cpu.window.direct.plans import Forward
from poolkit.backends.cpu.window.direct.row_taps import RowTaps
from poolkit.backends.cpu.window.direct.strided import Blended, Shuffled
from poolkit.backends.cpu.window.direct.tap_fold import RowFold, TapFold, TapRow
from poolkit.backends.cpu.window.direct.walk import between
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.emitter import I32, I64, ScalarType, Value
from poolkit.formulas.monoids import State


class AcrossOutputs(RowTaps):
    """A lane is an output. Each tap is a vector of every stride-th cell."""

    @classmethod
    def cases(cls, nest: NestValues, plan: Forward, first: Value, *, careful: bool) -> Iterator[bool]:
        axis, signature = nest.axes[plan.lanes.dim], plan.nest.axes[plan.lanes.dim]
        assert signature.stride is not None
        last_load = _groups(plan)[-1][0] if plan.method == "unrolled" else (axis.window - 1) * axis.dilation
        reads_on = plan.method == "looped" or _extent(plan) < signature.stride
        if not signature.clipped and (signature.stride == 1 or not reads_on) and plan.lanes.fit != "short":
            yield True
        elif careful or plan.lanes.is_one_step or (plan.lanes.keeps_masks and not signature.repeats):
            yield False
        else:
            origin = axis.start(first)
            stop = origin + plan.lanes.cells * signature.stride + last_load
            yield from nest.k.branches((origin >= 0) & (stop <= axis.size))

    @property
    def _stride(self) -> int:
        assert self.axis.signature.stride is not None
        return self.axis.signature.stride

    @property
    def _relative_type(self) -> ScalarType:
        return I32 if self.plan.method == "unrolled" else I64

    def _starts(self, order: Sequence[int], ty: ScalarType) -> Value:
        return self.lanes.spread(self.k, [cell * self._stride for cell in order], ty)

    def count(self, counted: str) -> Value:
        return self._count(self.first, counted, self._relative_type)

    def _present(self, offset: Value | int, order: Sequence[int], ty: ScalarType) -> Value:
        """Whether each output has an element at this distance from its start."""
        return between(self._starts(order, ty), *(end - offset for end in self._bounds(self.first, "read")))

    def reduce(self, fold: TapFold) -> State:
        k, lanes, stride = self.k, self.lanes, self._stride
        if not fold.arithmetic.lifts_elements_alone:
            return self._row_by_row(fold, Shuffled(k, lanes, stride, None))
        start, size = fold.reduction.start(k), self.rows["x"].type.size
        has_rows = self.plan.method == "unrolled" and len(self.nest.pooled) > 1
        keeps_few_rows = not self.plan.rolls or _extent(self.plan) <= stride + 1
        rows_first = has_rows and stride > 1 and fold.reduction.commutes and keeps_few_rows
        strided = Shuffled(k, lanes, stride, start[-1].type.size if rows_first else size)
        shuffles_little = rows_first and len(start) == 1 and _extent(self.plan) <= stride
        if Blended.suits(k, lanes, stride, size) and start[-1].type.size == size and not shuffles_little:
            rows_first, strided = False, Blended(k, lanes, size)
        state = self._rows_first(fold, strided) if rows_first else self._row_by_row(fold, strided)
        return tuple(map(strided.sort, state))

    def _masks(self, order: Sequence[int], bits: int) -> dict[int, Value]:
        """For each unrolled tap that some lane may lack, the lanes that have it."""
        if self.inside:
            return {}
        reach = self.lanes.cells * self._stride + 2 * _extent(self.plan)
        # A mask as wide as the data blends with no shuffle.
        ty = ScalarType("i", max(bits, 8 if reach < 128 else 16))
        dilation = self.axis.signature.dilation or 0
        return {tap: self._present(tap * dilation, order, ty) for tap in self.plan.absent_taps}

    def _rows_first(self, fold: TapFold, strided: Shuffled) -> State:
        """Reduce whole rows as they are loaded, and shuffle only the result."""
        k, lanes, reduction = self.k, self.lanes, fold.reduction
        cells = lanes.cells * self._stride
        masks = self._masks(strided.order, reduction.start(k)[-1].type.bits)
        state: State | None = None
        for offset, taps in _groups(self.plan):

            def fold_row(row: TapRow, state: State | None, offset: int = offset) -> State:
                if offset == 0:
                    self._prefetch(row, self.origin, cells)
                span = self._spans(row, self.origin + offset, cells, self.inside)
                loaded = self._lift(fold, lambda name: span(name)(0, cells), row.tap_number.to)
                fold.arithmetic.watch([loaded])
                return fold.merge(state, loaded)

            columns = fold.run(fold_row, cells * lanes.channels)
            for tap, phase in taps:
                part = tuple(strided.pick(each, phase) for each in columns)
                state = fold.merge(state, reduction.only(k, masks[tap], part) if tap in masks else part)
        assert state is not None
        return state

    def _row_by_row(self, fold: TapFold, strided: Shuffled) -> State:
        """Take taps in row-major order, which the rule for ties needs."""
        k, lanes, reduction, order = self.k, self.lanes, fold.reduction, strided.order
        cells = lanes.cells * self._stride

        def taps_of(row: TapRow, first: Value, reach: int) -> Callable[[Value, int, int], State]:
            span = self._spans(row, first, reach, self.inside)
            loader = functools.cache(lambda name: functools.cache(span(name)))
            return lambda tap, offset, phase: self._lift(
                fold,
                lambda name: strided.tap(loader(name), offset, phase),
                lambda ty: k.splat(row.tap_number.to(ty), lanes.count) + (tap * self.tap_weight).to(ty),
            )

        def looped(row: TapRow, state: State | None) -> State:
            def at(tap: Value, state: State) -> State:
                offset = tap * self.axis.dilation
                lifted = taps_of(row, self.origin + offset, cells)(tap, 0, 0)
                fold.arithmetic.watch([lifted])
                if not self.inside:
                    lifted = reduction.only(k, self._present(offset, order, I64), lifted)
                return fold.merge(state, lifted)

            self._prefetch(row, self.origin, cells)
            return fold.loop(self._looped_taps(), 1, lanes.count, state, at)

        def unrolled(row: TapRow, state: State | None) -> State:
            self._prefetch(row, self.origin, cells)
            groups = _groups(self.plan)
            lift = taps_of(row, self.origin, groups[-1][0] + cells)
            lifted = [lift(k.index(tap), offset, phase) for offset, taps in groups for tap, phase in taps]
            fold.arithmetic.watch([lifted[tap] for tap in _covering_taps(self.plan)])
            for tap, mask in masks.items():
                lifted[tap] = reduction.only(k, mask, lifted[tap])
            return fold.merge(state, functools.reduce(fold.merge, lifted))

        is_unrolled = self.plan.method == "unrolled"
        masks = self._masks(order, reduction.start(k)[-1].type.bits) if is_unrolled else {}
        state = fold.run(self._unless_masked(fold, unrolled) if is_unrolled else looped, lanes.count)
        return self._raised_to_first_element(fold, order, state) if fold.arithmetic.skips_gaps else state

    def _unless_masked(self, fold: TapFold, fold_row: RowFold) -> RowFold:
        """Where one element of the mask serves a whole row of channels, a row that it hides is not read."""
        k, mask = self.k, self.rows.get("where")
        if mask is None or mask.spacing != "repeated" or self.lanes.dim in self.nest.pooled:
            return fold_row

        def guarded(row: TapRow, state: State | None) -> State:
            held = k.variable(state or fold.reduction.start(k), self.lanes.count)
            with k.when(mask.load(row.pointers["where"], self.first, 1).ne(0)):
                held.set(fold_row(row, state))
            return held.get()

        return guarded

    def _looped_taps(self) -> tuple[Value, Value]:
        """The taps that any output of the step has, which for a window far off the data is few of them."""
        if self.inside:
            return self.axis.zero, self.axis.window
        return self.axis.taps(self.first + (self.lanes.cells - 1))[0], self.axis.taps(self.first)[1]

    def _raised_to_first_element(self, fold: TapFold, order: Sequence[int], state: State) -> State:
        position = state[-1]
        first = fold.first_tap.to(position.type)
        if not self.inside and self.axis.signature.clipped:
            tap, _ = self._taps(
                self.first, "read", self._starts(order, self._relative_type), self.axis.window
            )
            first += tap.to(first.type) * self.tap_weight.to(first.type)
        return (*state[:-1], self.k.maximum(position, first))


def _extent(plan: Forward) -> int:
    window, _, dilation = plan.known()
    return (window - 1) * dilation + 1


def _covering_taps(plan: Forward) -> list[int]:
    """Unrolled taps whose vectors hold all that a step reads. Those a stride apart differ by one lane."""
    window, stride, dilation = plan.known()
    needs_all = dilation != 1 or window > plan.lanes.cells
    return [tap for tap in range(window) if needs_all or not stride <= tap < window - stride]


def _groups(plan: Forward) -> list[tuple[int, list[tuple[int, int]]]]:
    """Unrolled taps that share a load: its offset, and each tap with its phase in that load.

    The last load is moved back to end with the window, so that nothing beyond the windows is read.
    """
    window, stride, dilation = plan.known()
    groups: dict[int, list[tuple[int, int]]] = {}
    for tap in range(window):
        distance = tap * dilation
        offset = min(distance - distance % stride, max(_extent(plan) - stride, 0))
        groups.setdefault(offset, []).append((tap, distance - offset))
    return list(groups.items())
