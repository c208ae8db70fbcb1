"""Pointers into global and shared memory, and accesses of up to 16 bytes through them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolkit.backends.gpu.codegen.emitter import CEmitter, Condition, bits_of
from poolkit.backends.gpu.program import VECTOR_BYTES
from poolkit.formulas.emitter import U32, ScalarType, Value
from poolkit.spec.sizes import power_of_two_at_most

_WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u32x2", 16: "u32x4"}


@dataclass(frozen=True)
class Stride:
    """A step in bytes: a kernel argument or a constant, with the power of two that is known to divide it."""

    bytes: Value | int
    alignment: int


def alignment_of(*offsets: int) -> int:
    """The largest power of two, up to a whole vector, that divides every offset."""
    return math.gcd(VECTOR_BYTES, *offsets)


@dataclass(frozen=True)
class DevicePointer:
    """A byte address. Its alignment is followed through every step, so each access is as wide as is safe."""

    k: CEmitter
    base: str
    alignment: int  # of `base`
    space: str = "GLOBAL"
    writable: bool = False
    offset: int = 0  # kept apart, to become the instruction's immediate

    def at(self, index: Value | int, stride: Stride | int) -> DevicePointer:
        """`index` steps further on."""
        step = stride if isinstance(stride, Stride) else Stride(stride, alignment_of(stride))
        if isinstance(index, int) and isinstance(step.bytes, int):
            return replace(self, offset=self.offset + index * step.bytes)
        first, second = (str(f) if isinstance(f, int) else f.text for f in (index, step.bytes))
        if "0" in (first, second):
            return self
        # A widening multiply-add is one instruction, so arrays past 2 GiB need no 64-bit indices.
        wide = "(i64)" if self.space == "GLOBAL" else ""
        base = self.k.name(f"{self._type('char')} const", f"{self.base} + {wide}{first} * {second}")
        multiple = step.alignment * (index if isinstance(index, int) else 1)
        return replace(self, base=base, alignment=alignment_of(self.alignment, multiple))

    def _type(self, name: str) -> str:
        return f"{self.space} {'' if self.writable else 'const '}{name}*"

    def _cast(self, name: str, offset: int = 0) -> str:
        total = self.offset + offset
        return f"({self._type(name)})({self.base}{f' + {total}' if total else ''})"

    def _pieces(self, size: int) -> list[tuple[int, int]]:
        """The offsets and widths of the fewest aligned accesses that cover `size` bytes."""
        pieces, done = [], 0
        while done < size:
            width = min(alignment_of(self.alignment, self.offset + done), power_of_two_at_most(size - done))
            pieces.append((done, width))
            done += width
        return pieces

    def load(self, ty: ScalarType, *, when: Condition = True, otherwise: float = 0) -> Value:
        return self.load_run(ty, 1, when=when, otherwise=otherwise)[0]

    def load_run(
        self, ty: ScalarType, count: int, *, when: Condition = True, otherwise: float = 0
    ) -> list[Value]:
        """Neighbouring elements. Unless `when` holds, memory is not touched and all are `otherwise`."""
        k = self.k
        if when is False:
            return [k.constant(otherwise, ty)] * count
        filler = bits_of(otherwise, ty).to_bytes(ty.size, "little") * count
        words: list[tuple[int, int, str]] = []  # offset, width and text of each word of at most 4 bytes
        for offset, width in self._pieces(count * ty.size):
            word, starts = _WORDS[width], range(offset, offset + width, 4)
            source = f"*{self._cast(word, offset)}"
            if isinstance(when, Value):
                parts = [f"{int.from_bytes(filler[at : at + min(width, 4)], 'little'):#x}u" for at in starts]
                name = k.fresh_name("m")
                k.line(f"{word} {name} = {_join(parts)}; if ({when.text}) {name} = {source};")
            else:
                name = k.name(f"const {word}", source, pure=False)
            fields = [f"{name}.{field}" for field in "xyzw"] if width > 4 else [name]
            words += [(at, min(width, 4), field) for at, field in zip(starts, fields, strict=False)]
        return [
            k.define(ty.unsigned, _bytes(words, lane * ty.size, ty.size)).view(ty) for lane in range(count)
        ]

    def store(self, value: Value, *, when: Condition = True) -> None:
        self.store_run([value], when=when)

    def store_run(self, values: Sequence[Value], *, when: Condition = True) -> None:
        if when is False:
            return
        size = values[0].type.size
        lanes = [(lane * size, size, v.view(v.type.unsigned).text) for lane, v in enumerate(values)]
        guard = f"if ({when.text}) " if isinstance(when, Value) else ""
        for offset, width in self._pieces(len(values) * size):
            parts = [_bytes(lanes, at, min(width, 4)) for at in range(offset, offset + width, 4)]
            self.k.line(f"{guard}*{self._cast(_WORDS[width], offset)} = {_join(parts)};")

    def atomic(self, operation: str, value: Value, *, when: Condition = True) -> None:
        """Integer add, or, max: their results do not depend on the order in which threads arrive."""
        assert value.type == U32
        with self.k.when(when):
            self.k.line(f"ATOMIC_{operation.upper()}({self._cast('u32')}, {value.text});")


def _join(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"U32X{len(words)}({', '.join(words)})"


def _bytes(parts: Sequence[tuple[int, int, str]], start: int, size: int) -> str:
    """Bytes [start, start + size) of unsigned parts, each given by its offset, width and text."""
    ty, terms = f"u{8 * size}", []
    for offset, width, text in parts:
        if offset < start + size and start < offset + width:
            if offset < start:
                terms.append(f"({ty})({text} >> {8 * (start - offset)})")
            elif offset > start:
                terms.append(f"(u{max(32, 8 * size)}){text} << {8 * (offset - start)}")
            else:
                terms.append(text if width == size else f"({ty}){text}")
    return " | ".join(terms)
