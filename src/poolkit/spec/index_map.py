"""Which rows of one array feed which rows of another: the geometry of every table operation."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from poolkit.spec.dtypes import DType
from poolkit.spec.problem import ArraySpec, Checking, Order, Shape

Invalid = Literal["raise", "skip", "wrap"]
Side = Literal["source", "target"]


@dataclass(frozen=True)
class Identity:
    """Link i has row i to itself. The array's row axes are those of the links."""


@dataclass(frozen=True)
class Ids:
    """Link i has the row that an array of ids names. A link whose id is skipped does not exist."""

    name: str  # of the input that holds the ids
    dtype: DType
    rows: int
    invalid: Invalid = "raise"
    ignored: int | None = None  # a row whose links are skipped
    frozen: int | None = None  # a source row that is read as usual but gets no gradient

    @property
    def may_skip(self) -> bool:
        return self.invalid == "skip" or self.ignored is not None


@dataclass(frozen=True)
class Bags:
    """Consecutive links share a row: row b has the links from offsets[b] up to offsets[b + 1].

    Without a dtype there are no offsets: the links are 2-D, and row b has links[b, :].
    """

    rows: int
    dtype: DType | None = None
    open_ended: bool = False  # the offsets, at least one, lack their last: that bag ends with the links


End = Identity | Ids | Bags


@dataclass(frozen=True)
class IndexMap:
    """A list of links, numbered in row-major order, each from a source row to a target row.

    An array on either side is shaped (*batch, *outer, *row axes, *inner). The same links serve every
    position in `outer` and `inner`; ids, offsets and weights have the `batch` axes too. The first
    `head_axes` of `inner` are the *heads*: a link has a weight, and an inner product, for each.

        gather        Ids -> Identity           scatter       Identity or Bags -> Ids
        gather_pool   Ids or Identity -> Bags   segment_pool  Identity or Ids -> Ids

    At most one end is Bags.
    """

    shape: Shape
    source: End
    target: End
    outer: Shape = ()
    inner: Shape = ()
    batch: Shape = ()
    head_axes: int = 0
    check: Checking = "wait"

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def axis(self) -> int:
        """The first row axis of an array on either side."""
        return len(self.batch) + len(self.outer)

    @property
    def columns(self) -> int:
        return math.prod(self.outer) * math.prod(self.inner)

    @property
    def heads(self) -> Shape:
        return self.inner[: self.head_axes]

    @property
    def is_open_ended(self) -> bool:
        return any(isinstance(end, Bags) and end.open_ended for end in (self.source, self.target))

    def end(self, side: Side) -> End:
        return self.source if side == "source" else self.target

    def row_shape(self, side: Side) -> Shape:
        end = self.end(side)
        return self.shape if isinstance(end, Identity) else (end.rows,)

    def rows(self, side: Side) -> int:
        return math.prod(self.row_shape(side))

    def array(self, side: Side, dtype: DType, *, per_row: bool = False) -> ArraySpec:
        """An array on one side. With `per_row` it has length 1 along the outer and inner axes."""
        outer, inner = ((1,) * len(axes) if per_row else axes for axes in (self.outer, self.inner))
        return ArraySpec((*self.batch, *outer, *self.row_shape(side), *inner), dtype)

    def per_link(self, dtype: DType) -> ArraySpec:
        return ArraySpec((*self.batch, *self.shape), dtype)

    def per_head(self, dtype: DType) -> ArraySpec:
        return ArraySpec((*self.batch, *self.shape, *self.heads), dtype)

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        """The arrays of ids and offsets, the source's first."""
        inputs = {}
        for end in (self.source, self.target):
            if isinstance(end, Ids):
                inputs[end.name] = self.per_link(end.dtype)
            elif isinstance(end, Bags) and end.dtype is not None:
                inputs["offsets"] = ArraySpec((*self.batch, end.rows + int(not end.open_ended)), end.dtype)
        return inputs

    @property
    def lengths(self) -> dict[str, int]:
        """Of the links' first axis, and the rows of each end whose count does not follow from that."""
        lengths = {"links": self.shape[0]} if self.shape else {}
        for side, end in (("source", self.source), ("target", self.target)):
            if isinstance(end, Ids) or (isinstance(end, Bags) and end.dtype is not None):
                lengths[f"{side}.rows"] = end.rows
        return lengths

    def resized(self, changes: Mapping[str, Any]) -> IndexMap:
        lengths = self.lengths | dict(changes)

        def resize(side: Side) -> End:
            end = self.end(side)
            return end if isinstance(end, Identity) else replace(end, rows=lengths[self.length_of(side)])

        shape = (lengths["links"], *self.shape[1:]) if self.shape else ()
        return replace(self, shape=shape, source=resize("source"), target=resize("target"))

    def length_of(self, side: Side) -> str:
        """The one of `lengths` that a side's rows follow."""
        return f"{side}.rows" if f"{side}.rows" in self.lengths else "links"

    def reversed(self) -> IndexMap:
        """The links that gradients flow along, which the forward pass has checked."""
        target = self.source
        if isinstance(target, Ids) and target.frozen is not None:
            target = replace(target, ignored=target.frozen, frozen=None)
        return replace(self, source=self.target, target=target, check="none")

    def batched(self, count: int) -> IndexMap:
        return replace(self, batch=(count, *self.batch))

    def target_order(self, source_order: Order) -> Order:
        """The memory order in which the target's row axes stand together, where the source's first does."""
        before, after = len(self.row_shape("source")), len(self.row_shape("target"))
        rows = range(self.axis, self.axis + before)
        order = [axis + (after - before) * (axis >= rows.stop) for axis in source_order if axis not in rows]
        place = min((source_order.index(axis) for axis in rows), default=self.axis)
        return (*order[:place], *range(self.axis, self.axis + after), *order[place:])
