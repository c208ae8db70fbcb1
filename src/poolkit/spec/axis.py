"""The geometry of windows along one axis."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from poolkit.spec.sizes import ceil_div

Edge = Literal["omit", "constant", "wrap", "reflect", "mirror", "nearest"]
REPEATING = frozenset({"wrap", "reflect", "mirror", "nearest"})
LONGEST_UNTRIMMED = 64  # a shorter window costs little, and shares its kernel with larger arrays


@dataclass(frozen=True)
class Axis:
    """Tap t of output o lies at position `start(o) + t * dilation`; the data lie at [0, size).

    Under an `edge` other than "omit", positions in [-before, size + after) count as data. Taps beyond
    that (the overhang of `ceil_mode`) are absent under every edge. `after` may be negative. Constant padding
    counts but is no element: `present`, `taps` and `fewest_taps` leave it out, as they do under "omit".

    An adaptive axis has no padding, and windows of varying length: `window` is the longest, and is the
    radix in which taps are numbered.
    """

    size: int
    window: int
    stride: int
    outputs: int
    dilation: int = 1
    before: int = 0
    after: int = 0
    edge: Edge = "omit"
    adaptive: bool = False

    @classmethod
    def sliding(
        cls,
        size: int,
        window: int,
        stride: int,
        *,
        dilation: int = 1,
        before: int = 0,
        after: int = 0,
        edge: Edge = "omit",
        ceil_mode: bool = False,
    ) -> Axis:
        """Windows at a regular step. `outputs` is below 1 if none fits."""
        room = size + before + after - (window - 1) * dilation - 1
        outputs = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
        if ceil_mode and (outputs - 1) * stride - before >= size:
            outputs -= 1
        # Settings that change nothing are dropped, so that equal work shares one kernel.
        if window == 1:
            dilation = 1
        if outputs == 1:
            stride = 1
        if before <= 0 and after <= 0:
            edge = "omit"
        return cls(size, window, stride, outputs, dilation, before, after, edge)

    @classmethod
    def whole(cls, size: int) -> Axis:
        """One window over everything. Over no data it is one absent tap."""
        return cls(size, max(size, 1), 1, 1)

    @classmethod
    def spanning(cls, size: int, outputs: int) -> Axis:
        """Adaptive windows: output o covers [floor(o * size / outputs), ceil((o + 1) * size / outputs))."""
        if not (isinstance(size, int) and isinstance(outputs, int)):
            # A tracer's symbols: a bound on the longest window serves until the sizes are known.
            return cls(size, size // outputs + 2, 1, outputs, adaptive=True)
        if size % outputs == 0:
            return cls.sliding(size, size // outputs, size // outputs)
        longest = ceil_div(size + outputs - math.gcd(size, outputs), outputs)
        return cls(size, longest, 1, outputs, adaptive=True)

    @property
    def extent(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def repeats(self) -> bool:
        """Whether the padding holds copies of elements."""
        return self.edge in REPEATING

    @property
    def present(self) -> tuple[int, int]:
        """The positions [low, high) at which a tap holds an element."""
        return self.padded if self.repeats else (0, self.size)

    @property
    def padded(self) -> tuple[int, int]:
        return -self.before, self.size + self.after

    def start(self, output: int) -> int:
        return output * self.size // self.outputs if self.adaptive else output * self.stride - self.before

    def stop(self, output: int) -> int:
        """One past the position of an output's last tap."""
        if self.adaptive:
            return ceil_div((output + 1) * self.size, self.outputs)
        return self.start(output) + self.extent

    def taps(self, output: int) -> range:
        """The taps of an output that hold an element."""
        low, high = self.present
        start = self.start(output)
        first = max(0, -((start - low) // self.dilation))
        return range(first, max(first, -((start - min(high, self.stop(output))) // self.dilation)))

    @property
    def interior(self) -> range:
        """The outputs whose every tap lies on the data."""
        if self.adaptive:
            return range(self.outputs)
        first = min(max(0, ceil_div(self.before, self.stride)), self.outputs)
        last = min((self.size + self.before - self.extent) // self.stride + 1, self.outputs)
        return range(first, max(first, last))

    @property
    def is_clipped(self) -> bool:
        """Whether some window reaches off the data."""
        return len(self.interior) < self.outputs

    @property
    def lacks_taps(self) -> bool:
        """Whether some window has a tap that holds nothing."""
        return self.is_clipped if self.edge == "omit" else self.stop(self.outputs - 1) > self.padded[1]

    @property
    def is_whole(self) -> bool:
        """Whether there is one window, and it is exactly the data."""
        return self.outputs == 1 and self.window == self.size and not self.is_clipped

    @property
    def is_identity(self) -> bool:
        """Whether output i is element i alone."""
        return self.window == self.stride == 1 and self.outputs == self.size and not self.is_clipped

    @property
    def overlaps(self) -> bool:
        """Whether the spans of neighbouring windows can share a position."""
        return self.adaptive or (self.outputs > 1 and self.extent > self.stride)

    @property
    def fewest_taps(self) -> int:
        """A lower bound on the elements in any window."""
        if self.adaptive:
            return max(1, self.size // self.outputs)
        low, high = self.present
        # A window between the two ends may straddle the data, and then holds a tap every `dilation`.
        straddling = max(0, high - low) // self.dilation if self.outputs > 2 else self.window
        return min(len(self.taps(0)), len(self.taps(self.outputs - 1)), straddling)

    @property
    def barest_taps(self) -> set[range]:
        """Ranges of taps, one of which is present in each window."""
        first, last = self.taps(0), self.taps(self.outputs - 1)
        low, high = self.present
        if first and last and self.extent <= high - low:  # no window hangs over both ends
            return {first, last}
        return {range(first.start, max(first.start, last.stop)) if first and last else range(0)}

    @property
    def most_readers(self) -> int:
        """An upper bound on the taps that read one element, itself or through the padding."""
        if self.adaptive:
            return min(self.outputs, self.outputs // self.size + 2)
        readers = total = min(self.outputs, self.window, ceil_div(self.extent, self.stride))
        for width in (self.before, max(self.after, 0)) if self.repeats else ():
            copies = width if self.edge == "nearest" else ceil_div(width, max(self.size - 1, 1))
            total += copies * min(readers, ceil_div(width, self.stride) + 1)
        return total

    @property
    def idle_taps(self) -> tuple[int, int]:
        """Leading and trailing taps that lie off the data in every window, and can be dropped."""
        if self.window <= LONGEST_UNTRIMMED or self.adaptive or self.edge != "omit" or self.outputs < 1:
            return 0, 0
        leading = min(max(-self.start(self.outputs - 1) // self.dilation, 0), self.window - 1)
        reached = -((self.start(0) - self.size) // self.dilation)
        return leading, self.window - min(max(reached, leading + 1), self.window)

    def trimmed(self) -> Axis:
        """Windows of the same elements without the idle taps, or the padding that they lie on."""
        leading, trailing = self.idle_taps
        return replace(
            self,
            window=self.window - leading - trailing,
            before=self.before - leading * self.dilation,
            after=max(self.after - trailing * self.dilation, min(self.after, 0)),
        )

    def part(self, first: int, last: int) -> tuple[slice, Axis]:
        """The data that outputs [first, last) of a sliding axis read unless it `repeats`, and their axis."""
        start, stop = self.start(first), self.stop(last - 1)
        low = min(max(start, 0), self.size)
        high = max(min(stop, self.size), low)
        after = min(stop, self.size + self.after) - high
        return slice(low, high), replace(
            self, size=high - low, outputs=last - first, before=low - start, after=after
        )
