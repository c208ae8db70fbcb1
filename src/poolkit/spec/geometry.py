"""Windows over some axes of an array."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from poolkit.spec.axis import Axis
from poolkit.spec.footprint import Footprint
from poolkit.spec.problem import Order, Shape, Strides


@dataclass(frozen=True)
class Geometry:
    shape: Shape  # of the array that is pooled
    axes: tuple[int, ...]  # ascending
    windows: tuple[Axis, ...]  # one for each of `axes`
    keepdims: bool = True  # False drops the pooled axes, all of length 1, from the result
    batch: int = 0  # leading axes that every operand has, even one that broadcasts along the rest
    footprint: Footprint | None = None  # with an axis for each of `axes`; never all true

    @property
    def pooled_shape(self) -> Shape:
        """The result's shape with every axis kept."""
        outputs = {number: axis.outputs for number, axis in zip(self.axes, self.windows, strict=True)}
        return tuple(outputs.get(number, size) for number, size in enumerate(self.shape))

    @property
    def result_axes(self) -> tuple[int, ...]:
        return tuple(number for number in range(len(self.shape)) if self.keepdims or number not in self.axes)

    @property
    def result_shape(self) -> Shape:
        pooled = self.pooled_shape
        return tuple(pooled[number] for number in self.result_axes)

    @property
    def taps(self) -> int:
        """Of the whole window, in a footprint or not."""
        return math.prod(axis.window for axis in self.windows)

    @property
    def counted_taps(self) -> int:
        return self.footprint.count if self.footprint else self.taps

    @property
    def fewest_taps(self) -> int:
        """A lower bound on the elements in any window."""
        if not self.footprint:
            return math.prod(axis.fewest_taps for axis in self.windows)
        boxes = itertools.product(*(axis.barest_taps for axis in self.windows))
        mask = self.footprint.mask
        return min(int(mask[tuple(slice(taps.start, taps.stop) for taps in box)].sum()) for box in boxes)

    @property
    def has_constant_edge(self) -> bool:
        return any(axis.edge == "constant" for axis in self.windows)

    @property
    def first_busy_tap(self) -> int:
        """The number of the tap at which the windows begin once they are trimmed."""
        number = 0
        for axis in self.windows:
            number = number * axis.window + axis.idle_taps[0]
        return number

    def batched(self, count: int) -> Geometry:
        axes = tuple(number + 1 for number in self.axes)
        return replace(self, shape=(count, *self.shape), axes=axes, batch=self.batch + 1)

    def result_order(self, order: Order) -> Order:
        kept = self.result_axes
        return tuple(kept.index(number) for number in order if number in kept)

    def source_order(self, order: Order) -> Order | None:
        return order if self.keepdims else None

    def spread(self, shape: Shape, strides: Strides, *, pooled: bool) -> Strides:
        """An operand's strides along every axis of `self.shape`: 0 where it broadcasts or has length 1.

        `pooled` says that the operand lines up with the result rather than with the source.
        """
        numbers = self.result_axes if pooled else tuple(range(len(self.shape)))
        own = numbers[: self.batch] + numbers[len(numbers) - len(shape) + self.batch :]
        steps = {n: stride for n, size, stride in zip(own, shape, strides, strict=True) if size != 1}
        return tuple(steps.get(number, 0) for number in range(len(self.shape)))
