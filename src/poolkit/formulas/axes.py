"""`Axis` inside a kernel: the same geometry, on emitted values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from poolkit.formulas.emitter import TRUTH, Emitter, ScalarType, Value
from poolkit.formulas.signature import WindowSignature
from poolkit.formulas.windows import source_position, tap_numbers
from poolkit.spec.axis import REPEATING, Axis, Edge

AXIS_ARGUMENTS = ("size", "outputs", "window", "stride", "dilation", "before", "after")


@dataclass(frozen=True)
class AxisSignature:
    """What is known of an axis when its kernel is generated. None stands for a runtime argument."""

    window: int | None
    stride: int | None
    dilation: int | None
    edge: Edge
    adaptive: bool
    clipped: bool
    shifted: bool  # the first window does not start at position 0
    overlaps: bool
    whole: bool

    @classmethod
    def of(cls, axis: Axis, largest_known: int) -> AxisSignature:
        """Steps up to `largest_known` become constants; sizes never do."""
        window, stride, dilation = (
            number if number <= largest_known else None
            for number in (axis.window, axis.stride, axis.dilation)
        )
        return cls(
            None if axis.adaptive else window,
            stride,
            dilation,
            "omit" if axis.is_whole else axis.edge,  # it covers every position, but reaches no padding
            axis.adaptive,
            axis.is_clipped,
            axis.before != 0,
            axis.overlaps,
            axis.is_whole,
        )

    @property
    def repeats(self) -> bool:
        return self.edge in REPEATING


class AxisValues:
    """`number(name)` supplies each of AXIS_ARGUMENTS that the signature leaves open, in the signed `ty`."""

    def __init__(
        self, k: Emitter, signature: AxisSignature, ty: ScalarType, number: Callable[[str], Value]
    ) -> None:
        def value(name: str, known: int | None = None) -> Value:
            return number(name) if known is None else k.constant(known, ty)

        self.k = k
        self.signature = signature
        self.zero = k.constant(0, ty)
        self.window = value("window", signature.window)
        self.stride = value("stride", signature.stride)
        self.dilation = value("dilation", signature.dilation)
        self.size = self.window if signature.whole else value("size")
        self.outputs = value("outputs", 1 if signature.whole else None)
        self.before = value("before", None if signature.shifted else 0)
        self.after = value("after")

    def start(self, output: Value) -> Value:
        if self.signature.adaptive:
            return output * self.size // self.outputs
        return self.zero if self.signature.whole else output * self.stride - self.before

    def length(self, output: Value) -> Value:
        """The taps in an output's window, present or not."""
        if self.signature.adaptive:
            return ((output + 1) * self.size - 1) // self.outputs + 1 - self.start(output)
        return self.window

    def bounds(self, counted: str = "read") -> tuple[Value, Value]:
        """The positions [low, high) of taps that "read" an element, are "valid" (those and any on constant
        padding), or are "padded"."""
        edge = self.signature.edge
        if (counted == "valid" and edge == "omit") or (counted == "read" and edge not in REPEATING):
            return self.zero, self.size
        return -self.before, self.size + self.after

    def taps(self, output: Value, counted: str = "read") -> tuple[Value, Value]:
        """The range [first, last) of an output's taps within `bounds`, or in the "window"."""
        if counted == "window" or not self.signature.clipped:
            return self.zero, self.length(output)
        return taps_between(self.k, self.start(output), *self.bounds(counted), self.window, self.dilation)

    def count(self, output: Value, counted: str = "valid") -> Value:
        if counted != "window" and self.signature.clipped and self.signature.dilation == 1:
            k, start, (low, high) = self.k, self.start(output), self.bounds(counted)
            return k.maximum(k.minimum(start + self.window, high) - k.maximum(start, low), 0)
        first, last = self.taps(output, counted)
        return last - first

    def source(self, position: Value) -> Value:
        """The element that a present tap at this position reads."""
        if not self.signature.repeats:
            return position
        return source_position(self.k, self.signature.edge, position, self.size)

    def covering(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The range of outputs whose span reaches into positions [first, last], both at least -before."""
        k = self.k
        if self.signature.whole:
            return self.zero, self.outputs
        if self.signature.adaptive:
            end = k.minimum(last + 1, self.size)  # a vector may overhang the row
            return first * self.outputs // self.size, (end * self.outputs - 1) // self.size + 1
        reach = first + self.before - (self.window - 1) * self.dilation
        lowest = self.strides_in(k.maximum(reach + self.stride - 1, 0))
        return lowest, k.minimum(self.strides_in(last + self.before) + 1, self.outputs)

    def copies(self, first: Value, end: Value) -> tuple[Value, Callable[[Value], tuple[Value, Value]]]:
        """The padding that repeats elements [first, end), as runs of positions: one for each pass that the
        padding makes over the data. Gives their number, and a function from a run to its [low, high)."""
        k, size, edge = self.k, self.size, self.signature.edge
        before, after, end = k.maximum(self.before, 0), k.maximum(self.after, 0), k.minimum(end, size)
        # A mirror turns on the end element, and does not repeat it.
        length = k.maximum(size - 1, 1) if edge == "mirror" else size
        passes_before, passes_after = (
            k.minimum(width, 1) if edge == "nearest" else self.quotient(width + length - 1, length)
            for width in (before, after)
        )

        def run(number: Value) -> tuple[Value, Value]:
            is_before = number < passes_before
            width = k.select(is_before, before, after)
            if edge == "nearest":
                low = self.zero
                high = k.select((is_before & first.eq(0)) | (~is_before & end.eq(size)), width, 0)
            else:
                passed = k.select(is_before, number, number - passes_before)
                ascends = ~is_before if edge == "wrap" else is_before ^ (passed & 1).eq(1)
                low, high = (
                    passed * length + k.maximum(k.select(ascends, a, size - b) - (size - length), 0)
                    for a, b in ((first, end), (end, first))
                )
                high = k.minimum(high, width)
            # So far they count outward from the data.
            return k.select(is_before, -high, size + low), k.select(is_before, -low, size + high)

        return passes_before + passes_after, run

    def strides_in(self, distance: Value) -> Value:
        if self.signature.stride is None:
            return self.quotient(distance, self.stride)
        return _divide(distance, self.stride)

    def quotient(self, distance: Value, step: Value) -> Value:
        """For a step that is known only at run time."""
        return _divide(distance, step)


class TapPlaces(NamedTuple):
    """Where a tap number lies, given each pooled axis, in row-major order, with an output along it."""

    signature: WindowSignature
    axes: Sequence[tuple[AxisValues, Value]]
    type: ScalarType

    def _positions(self, number: Value) -> Iterator[tuple[AxisValues, Value]]:
        windows = [axis.window for axis, _ in self.axes]
        taps = tap_numbers(number.k, self.signature, number, windows, self.type)
        for (axis, output), tap in zip(self.axes, taps, strict=True):
            yield axis, axis.start(output) + tap * axis.dilation

    def locate(self, number: Value) -> Value:
        flat = number.k.constant(0, self.type)
        for axis, position in self._positions(number):
            flat = flat * axis.size + axis.source(position)
        return flat

    def on_padding(self, number: Value) -> Value:
        found = number.k.constant(False, TRUTH)
        for axis, position in self._positions(number):
            if axis.signature.edge == "constant":
                found |= (position < 0) | (position >= axis.size)
        return found


def taps_between(
    k: Emitter, start: Value, low: Value, high: Value, window: Value, dilation: Value
) -> tuple[Value, Value]:
    """The range [first, last) of taps from `start` that lie at positions in [low, high)."""
    first = k.minimum(_divide(k.maximum(low - start + dilation - 1, 0), dilation), window)
    last = k.minimum(_divide(k.maximum(high - start + dilation - 1, 0), dilation), window)
    return first, k.maximum(last, first)


def chord_overlap(k: Emitter, chord: Sequence[Value], ranges: Sequence[tuple[Value, Value]]) -> Value:
    """The taps of a chord (see `spec.footprint.chords`) that lie in a range of taps along each axis."""
    *line, start, length = chord
    *outer, (first, last) = ranges
    overlap = k.maximum(k.minimum(start + length, last) - k.maximum(start, first), 0)
    for tap, (first, last) in zip(line, outer, strict=True):
        overlap = k.select((tap >= first) & (tap < last), overlap, 0)
    return overlap


def _divide(a: Value, b: Value) -> Value:
    """Of values that are not negative, for which unsigned division is cheaper."""
    return (a.to(a.type.unsigned) // b.to(a.type.unsigned)).to(a.type)
