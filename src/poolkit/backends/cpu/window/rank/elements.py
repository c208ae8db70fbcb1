"""A window's elements as signed sort keys, and its results from the keys that were picked."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.backends.cpu.program import Operand
from poolkit.backends.cpu.window.footprint import FootprintValues, footprint_operands
from poolkit.backends.cpu.window.nest import Nest, NestSignature, NestValues
from poolkit.formulas.axes import AxisSignature, TapPlaces
from poolkit.formulas.emitter import I64, TRUTH, Value, storage
from poolkit.formulas.ranks import Keys, Picked, finish_ranked
from poolkit.formulas.signature import WindowSignature
from poolkit.formulas.windows import Reader, padding_element


def loose_signature(nest: Nest, strides: Mapping[int, int]) -> NestSignature:
    """Windows and all but these strides are arguments, so that a sweep over them compiles little."""
    signature = nest.signature(1)
    axes = (
        AxisSignature(None, strides.get(n), axis.dilation, axis.edge, False, True, True, True, False)
        if rank is not None
        else AxisSignature(1, 1, 1, "omit", False, False, False, False, False)
        for n, (axis, rank) in enumerate(zip(signature.axes, signature.ranks, strict=True))
    )
    return replace(signature, axes=tuple(axes))


def operands(nest: Nest) -> list[Operand]:
    return [*range(len(nest.dtypes)), *(footprint_operands(nest) if nest.pool.geometry.footprint else ())]


class SourceRow(NamedTuple):
    """Where one tap along each of several axes leads. The pointers are of no use if it is off the data."""

    pointers: Mapping[str, Pointer]
    is_absent: Value
    is_padding: Value  # of a constant edge


class ElementReader:
    def __init__(self, k: VectorEmitter, nest: NestSignature, pooling: WindowSignature) -> None:
        self.k, self.pooling = k, pooling
        self.nest = NestValues(k, nest, pooling)
        self.coding = Keys(pooling)
        self.key_type = self.coding.type
        self.absent = k.constant(self.coding.absent, self.key_type), k.constant(False, TRUTH)

    def padding(self) -> tuple[Value, Value | None]:
        return self.coding.unmasked(self.k, padding_element(self.k, self.pooling, self.nest.arguments))

    def element_at(self, source: SourceRow) -> tuple[Value, Value | None]:
        """Once a tap that counts has been taken along every axis."""
        k = self.k

        def read(name: str) -> Value:
            return k.load(source.pointers[name], storage(self.nest.dtypes[name]))

        if not self.pooling.has_cval:
            return self.coding.element(k, read)

        def spelled_out(element: tuple[Value, Value | None]) -> tuple[Value, Value]:
            return element[0], k.constant(True, TRUTH) if element[1] is None else element[1]

        found = k.variable(spelled_out(self.padding()))
        with k.when(~source.is_padding):
            found.set(spelled_out(self.coding.element(k, read)))
        return found.get()

    def address(self, name: str, coordinates: Mapping[int, Value]) -> Pointer:
        offsets = (at * self.nest.stride(name, number) for number, at in coordinates.items())
        return functools.reduce(Pointer.__add__, offsets, self.nest.addresses[name])

    def reader(self, source: SourceRow, number: int, position: Value) -> Reader:
        def read(name: str) -> Value:
            address = source.pointers[name] + position * self.nest.stride(name, number)
            return self.k.load(address, storage(self.nest.dtypes[name]))

        return read

    def origin(self, outputs: Mapping[int, Value]) -> SourceRow:
        """Before any tap is taken."""
        unpooled = {number: at for number, at in outputs.items() if number not in self.nest.pooled}
        names = ["x", "where"] if self.pooling.where else ["x"]
        no = self.k.constant(False, TRUTH)
        return SourceRow({name: self.address(name, unpooled) for name in names}, no, no)

    def moved(self, source: SourceRow, number: int, output: Value, tap: Index) -> SourceRow:
        k, axis = self.k, self.nest.axes[number]
        position, (low, high) = axis.start(output) + axis.dilation * tap, axis.bounds("valid")
        is_off, is_padding = (position < 0) | (position >= axis.size), source.is_padding
        index = k.variable(position)
        if axis.signature.edge == "constant":
            is_padding |= is_off
        elif axis.signature.edge != "omit":
            with k.when(is_off, rarely=True):  # which spares the rest a division
                index.set(axis.source(position))
        pointers = {
            name: at + index.get() * self.nest.stride(name, number) for name, at in source.pointers.items()
        }
        return SourceRow(pointers, source.is_absent | (position < low) | (position >= high), is_padding)

    @contextlib.contextmanager
    def source_rows(
        self, outputs: Mapping[int, Value], axes: Sequence[int]
    ) -> Iterator[tuple[SourceRow, Value]]:
        """Loop over the taps that count along these axes, with their share of the tap number."""
        k, source, tap_number = self.k, self.origin(outputs), self.k.index(0)
        with contextlib.ExitStack() as loops:
            for number in axes:
                tap = loops.enter_context(k.loop(*self.nest.axes[number].taps(outputs[number], "valid")))
                source = self.moved(source, number, outputs[number], tap)
                tap_number += tap * self.nest.tap_weight(number)
            yield source, tap_number

    def in_footprint(self, tap_number: Value) -> Value | None:
        return FootprintValues(self.nest).has(tap_number) if self.pooling.has_footprint else None

    def results(
        self, picked: Picked, count: Value, largest: Value | None, outputs: Mapping[int, Value], read: Reader
    ) -> dict[str, Value]:
        places = TapPlaces(self.pooling, [(self.nest.axes[n], outputs[n]) for n in self.nest.pooled], I64)
        return finish_ranked(
            self.k,
            self.pooling,
            self.nest.arguments,
            self.coding.decoded(picked),
            count=count,
            has_nan=self.coding.has_nan(largest),
            read=read,
            locate=places.locate,
            on_padding=places.on_padding,
        )
