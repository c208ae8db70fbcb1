"""One kernel under construction: its arguments, its threads and its shared memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from poolkit.backends.gpu.codegen.emitter import CEmitter, Index
from poolkit.backends.gpu.codegen.memory import DevicePointer, Stride, alignment_of
from poolkit.backends.gpu.codegen.symbolic import magic_number
from poolkit.backends.gpu.program import FLAG, VECTOR_BYTES, Argument, GridLaunch, Parameter
from poolkit.formulas.emitter import I32, I64, U32, ScalarType, Value
from poolkit.spec.sizes import ceil_div

MOST_BLOCKS = 2**31 - 1
NARROW_INDEX_LIMIT = 2**31 - 2**20  # the margin lets a last block or tile run past the end


def index_type(*sizes: int) -> ScalarType:
    return I32 if all(abs(size) < NARROW_INDEX_LIMIT for size in sizes) else I64


def split(value: Value, divisor: Value) -> tuple[Value, Value]:
    quotient = value // divisor
    return quotient, value - quotient * divisor


class Builder(CEmitter):
    """Sizes, strides and constants enter as arguments, so that they never cause a recompile."""

    def __init__(
        self,
        name: str,
        threads: int,
        index: ScalarType,
        alignments: Mapping[str, int],
        *,
        roomy: bool = False,
    ) -> None:
        """`alignments` has the operands whose address is not a multiple of 16.

        A `roomy` kernel would rather keep its loads in flight than save registers for more threads.
        """
        super().__init__()
        self.threads, self.index = threads, index
        self._name, self._alignments = name, alignments
        self._roomy = roomy
        self._buffers: dict[str, bool] = {}
        self._arguments: list[Argument] = []
        self._shared: list[str] = []
        self._tables: dict[tuple[int, ...], str] = {}
        self._sizes: dict[str, int] = {}  # by the text of each value that is a size
        self._magic: dict[str, list[str]] = {}
        self.thread = Index(self, I32, self.name("const i32", "THREAD"))
        self.block_number = Index(self, index, self.name(f"const {index}", "BLOCK"))

    @property
    def item(self) -> Value:
        """This thread's number in the whole grid."""
        return self.block_number * self.threads + self.thread.to(self.index)

    def fixed(self, number: int) -> Value:
        """An index that is part of the text."""
        return Index(self, self.index, self.constant(number, self.index).text)

    def as_index(self, value: Value) -> Value:
        return Index(self, self.index, value.to(self.index).text)

    def argument(self, number: float, ty: ScalarType, name: str = "") -> Value:
        self._arguments.append(Argument(ty, number, name))
        return Value(self, ty, f"n{len(self._arguments) - 1}")

    def arguments(self, numbers: Mapping[str, float], types: Mapping[str, ScalarType]) -> dict[str, Value]:
        return {name: self.argument(number, types[name], name) for name, number in numbers.items()}

    def size(self, number: int) -> Value:
        """An index that is an argument. Only what is not negative may be divided by one."""
        value = Index(self, self.index, self.argument(number, self.index).text)
        self._sizes[value.text] = number
        return value

    def cast(self, value: Value, ty: ScalarType) -> Value:
        result = super().cast(value, ty)
        if value.text in self._sizes and ty == self.index.unsigned:
            self._sizes[result.text] = self._sizes[value.text]
        return result

    def binary(self, operator: str, a: Value, b: Value) -> Value:
        if operator != "/" or b.text not in self._sizes or b.type.bits != 32:
            return super().binary(operator, a, b)
        # GPUs have no divide instruction, but a size is known at launch.
        if b.text not in self._magic:
            parts = magic_number(self._sizes[b.text] or 1)
            self._magic[b.text] = [self.argument(part, U32).text for part in parts]
        unsigned, (multiplier, shift) = f"(u32){a.text}", self._magic[b.text]
        return self.define(
            a.type, f"(HIGH_PRODUCT({unsigned}, {multiplier}) + {unsigned}) >> {shift}", like=b
        )

    def stride(self, step: int) -> Stride:
        if 0 <= step <= VECTOR_BYTES:
            return Stride(step, alignment_of(step))
        return Stride(self.argument(step, index_type(step)), alignment_of(step))

    def buffer(self, name: str, *, writable: bool = False) -> DevicePointer:
        writable = self._buffers.setdefault(name, writable)
        return DevicePointer(self, f"{name}_", self._alignments.get(name, VECTOR_BYTES), writable=writable)

    def report(self, is_bad: Value) -> None:
        """In a `Check`."""
        self.line(f"if ({is_bad.text}) report_bad_index({self.buffer(FLAG, writable=True).base});")

    def shared(self, size: int) -> DevicePointer:
        name = self.fresh_name("shared")
        self._shared.append(f"    SHARED_ARRAY u32x4 {name}[{ceil_div(size, VECTOR_BYTES)}];")
        return DevicePointer(self, f"(SHARED char*){name}", VECTOR_BYTES, "SHARED", writable=True)

    def table(self, numbers: Sequence[int]) -> Callable[[Value], Value]:
        """What reads these 32-bit numbers, which are part of the text, by their place."""
        key = tuple(numbers)
        if key not in self._tables:
            self._tables[key] = self.fresh_name("table")
            words = ", ".join(self.constant(number, U32).text for number in key)
            self._shared.append(f"    TABLE u32 {self._tables[key]}[] = {{{words}}};")
        return lambda place: self.define(U32, f"{self._tables[key]}[{place.text}]")

    def radix(self, sizes: Sequence[int]) -> Callable[[Value], list[Value]]:
        """What turns a row-major number into coordinates. The outermost that can vary is left unbounded."""
        varying = [place for place, size in enumerate(sizes) if size > 1]
        divisors = {place: self.size(sizes[place]) for place in reversed(varying[1:])}

        def digits(value: Value) -> list[Value]:
            found = [self.fixed(0)] * len(sizes)
            for place, divisor in divisors.items():
                value, found[place] = split(value, divisor)
            if varying:
                found[varying[0]] = value
            return found

        return digits

    def digits(self, value: Value, sizes: Sequence[int]) -> list[Value]:
        return self.radix(sizes)(value)

    def launch(self, blocks: int) -> GridLaunch:
        if blocks > MOST_BLOCKS:
            raise ValueError(
                f"The call needs {blocks} blocks, more than one launch can have. Split the array."
            )
        return GridLaunch(
            self._name,
            blocks,
            self.threads,
            tuple(self._buffers),
            tuple(Parameter(f"{name}_", writable) for name, writable in self._buffers.items()),
            tuple(self._arguments),
            tuple(self._shared),
            "\n".join(self.lines),
            self._roomy,
        )

    def launch_items(self, items: int) -> GridLaunch:
        return self.launch(ceil_div(items, self.threads))
