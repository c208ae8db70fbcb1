"""A table kernel's loop over its tasks, which moves each operand to the task's item and plane."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.table.layout import LayoutSignature
from poolkit.formulas.emitter import I64, Value


class TaskLoop:
    def __init__(self, k: VectorEmitter, signature: LayoutSignature, temporaries: Sequence[str]) -> None:
        self.k, self.signature = k, signature
        self.operands = {operand.name: operand for operand in signature.operands}
        self._origins = {
            name: k.operand(position) for position, name in enumerate((*self.operands, *temporaries))
        }
        self._temporaries = temporaries
        self.links = k.parameter("links")
        self._bases = dict(self._origins)
        self.plane = k.index(0)
        self.width = k.index(signature.width or 0)

    @contextlib.contextmanager
    def tasks(self, *, planes: bool = True) -> Iterator[Value]:
        """Loop over the kernel's tasks, and yield which of the "units" of its item and plane each is."""
        k, signature = self.k, self.signature
        digits = ["units", *self._plane_digits * planes, *["items"] * (signature.batch_axes > 0)]
        with self._counting(k.begin, k.end, digits) as at:
            self._bases = dict(self._origins)
            if planes:
                self._move_to_plane(at)
            if signature.batch_axes:
                self._move("batch", signature.batch_axes, at["items"], list(self.operands))
                for name in self._temporaries:
                    self._bases[name] += at["items"] * k.parameter(f"{name}.bytes")
            yield at["units"]

    @contextlib.contextmanager
    def each_plane(self) -> Iterator[None]:
        """Loop over the planes, inside a task that has all of them."""
        if not self._plane_digits:
            yield
            return
        k, bases = self.k, dict(self._bases)
        planes = k.parameter("planes")
        with k.when(planes > 0), self._counting(k.index(0), planes, self._plane_digits) as at:
            self._move_to_plane(at)
            yield
        self._bases = bases

    @contextlib.contextmanager
    def each_head(self) -> Iterator[None]:
        """Loop over the heads of inner products."""
        if not self.signature.head_axes:
            yield
            return
        bases = dict(self._bases)
        names = ["out", *(name for name, operand in self.operands.items() if operand.side)]
        with self.k.loop(0, self.k.parameter("heads")) as head:
            self._move("head", self.signature.head_axes, head, names)
            yield
        self._bases = bases

    @property
    def _plane_digits(self) -> list[str]:
        return ["blocks"] * (self.signature.width is None) + ["runs"] * (self.signature.plane_axes > 0)

    @contextlib.contextmanager
    def _counting(self, begin: Value, end: Value, bases: Sequence[str]) -> Iterator[dict[str, Value]]:
        """Loop over numbers, and yield the digits of each by the names of their bases, lowest first.

        Carries take the place of divisions, which would cost more than a plane of a few links does.
        """
        k, first, rest = self.k, [], begin
        sizes = [k.parameter(name) for name in bases[:-1]]
        for size in sizes:
            first.append(rest % size)
            rest //= size
        digits = k.variable((*first, rest))
        with k.loop(begin, end, entered=True):
            *lower, highest = digits.get()
            yield dict(zip(bases, (*lower, highest), strict=True))
            following, carry = [], k.index(1)
            for digit, size in zip(lower, sizes, strict=True):
                wraps = (digit + carry).eq(size)
                following.append(k.select(wraps, 0, digit + carry))
                carry = wraps.to(I64)
            digits.set((*following, highest + carry))

    def _move_to_plane(self, at: Mapping[str, Value]) -> None:
        k = self.k
        names = [name for name, operand in self.operands.items() if operand.has_columns]
        self.plane = at.get("runs", k.index(0))
        self._move("plane", self.signature.plane_axes, self.plane, names)
        if self.signature.width is None:
            block, blocks = at["blocks"], k.parameter("blocks")
            self.plane = self.plane * blocks + block
            first = block * k.parameter("block")
            self.width = k.select(block < blocks - 1, k.parameter("block"), k.parameter("width") - first)
            for name in names:
                self._bases[name] += first * k.parameter(f"{name}.run")

    def _move(self, kind: str, axes: int, flat: Value, names: Sequence[str]) -> None:
        for axis, position in self._positions(flat, axes, kind):
            for name in names:
                self._bases[name] += position * self.k.parameter(f"{name}.{kind}{axis}")

    def _positions(self, flat: Value, axes: int, sizes: str) -> Iterator[tuple[int, Value]]:
        for axis in reversed(range(1, axes)):
            size = self.k.parameter(f"{sizes}{axis}")
            yield axis, flat % size
            flat //= size
        if axes:
            yield 0, flat

    def span(self, unit: Value, total: Value, size: Value | None = None) -> tuple[Value, Value]:
        """A unit's share of `total` things: `size`, or else "unit_size". The last units may have none."""
        size = self.k.parameter("unit_size") if size is None else size
        return self.k.minimum(unit * size, total), self.k.minimum(unit * size + size, total)

    def chunk_links(self, multiple: int = 1) -> Value:
        """Each unit's even share of this launch's links, in multiples of a power of two."""
        return (self.links // self.k.parameter("units") + multiple) & -multiple

    def move_to(self, name: str, address: Value) -> None:
        """For the rest of the task, an operand's plane starts here."""
        self._bases[name] = cast(Pointer, address)

    def temporary(self, name: str) -> Pointer:
        return self._bases[name]
