"""A small systems language over LLVM IR, in which the thread pool and the launcher are written.

Its one type is the 64-bit word. On x86-64 and AArch64 an integer and a pointer travel in the same registers,
so words serve for calling C too. Comparisons are signed and give 0 or 1, and `>>` brings in zeros.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TypeAlias

from poolkit.backends.cpu.codegen.listing import Listing
from poolkit.system import host

Operand: TypeAlias = "Word | int"


def _arithmetic(instruction: str) -> Callable[[Word, Operand], Word]:
    return lambda self, other: self.program.compute(f"{instruction} i64 {self}, {_text(other)}")


def _comparison(predicate: str) -> Callable[[Word, Operand], Word]:
    def compare(self: Word, other: Operand) -> Word:
        truth = self.program.compute(f"icmp {predicate} i64 {self}, {_text(other)}")
        return self.program.compute(f"zext i1 {truth} to i64")

    return compare


def _text(operand: Operand) -> str:
    return operand.name if isinstance(operand, Word) else str(int(operand))


class Word:
    """A value. Taken as an address, `word[i]` is the i-th word there."""

    def __init__(self, program: ModuleBuilder, name: str) -> None:
        self.program, self.name = program, name

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("a word has no value until the program runs: use `when`")

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")
    __and__, __or__, __xor__, __rshift__ = map(_arithmetic, ("and", "or", "xor", "lshr"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("slt", "sle", "sgt", "sge"))
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")  # type: ignore[assignment]

    def __getitem__(self, index: Operand) -> Word:
        return self.program.compute(f"load i64, ptr {self.pointer(index)}")

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.program.emit(f"store i64 {_text(value)}, ptr {self.pointer(index)}")

    def pointer(self, index: Operand = 0) -> Word:
        base = self.program.compute(f"inttoptr i64 {self} to ptr")
        return self.program.compute(f"getelementptr i64, ptr {base}, i64 {_text(index)}")

    def atomic(self, index: Operand = 0) -> Atomic:
        return Atomic(self.program, self.pointer(index))

    def as_c_int(self) -> Word:
        """The `int` that a C function returned in the lower half."""
        return self.program.compute(f"sext i32 {self.program.compute(f'trunc i64 {self} to i32')} to i64")


class WordVariable:
    def __init__(self, program: ModuleBuilder, pointer: Word) -> None:
        self.program, self.pointer = program, pointer

    def get(self) -> Word:
        return self.program.compute(f"load i64, ptr {self.pointer}")

    def set(self, value: Operand) -> None:
        self.program.emit(f"store i64 {_text(value)}, ptr {self.pointer}")


class Atomic(WordVariable):
    """A word that threads share. Every access is sequentially consistent."""

    def get(self) -> Word:
        return self.program.compute(f"load atomic i64, ptr {self.pointer} seq_cst, align 8")

    def set(self, value: Operand) -> None:
        self.program.emit(f"store atomic i64 {_text(value)}, ptr {self.pointer} seq_cst, align 8")

    def replace(self, old: Operand, new: Operand) -> Word:
        """Store `new` if the word holds `old`, and say whether it did."""
        compute = self.program.compute
        outcome = compute(f"cmpxchg ptr {self.pointer}, i64 {_text(old)}, i64 {_text(new)} seq_cst seq_cst")
        return compute(f"zext i1 {compute(f'extractvalue {{i64, i1}} {outcome}, 1')} to i64")


class ModuleBuilder:
    """A module under construction; `str` gives its IR."""

    def __init__(self) -> None:
        self._definitions: list[str] = []
        self._functions: set[str] = set()
        self._declarations: dict[str, str] = {}
        self._listing = Listing()
        self.system = host.NativeCalls(self)

    def __str__(self) -> str:
        # A function that is called by name before its definition was taken for an external one.
        external = [line for name, line in self._declarations.items() if name not in self._functions]
        return "\n".join([*external, *self._definitions])

    def function(self, body: Callable[..., Operand | None]) -> Word:
        """Define a function of words, named as `body` is, and give its address."""
        parameters = [Word(self, f"%{name}") for name in inspect.signature(body).parameters]
        self._listing = Listing()
        self._functions.add(body.__name__)
        result = body(*parameters)
        head = f"@{body.__name__}({', '.join(f'i64 {p}' for p in parameters)})"
        self._definitions.append(self._listing.text(head, _text(0 if result is None else result)))
        return self._address_of(body.__name__)

    def static(self, name: str, words: int = 1) -> Word:
        """The address of zeroed words, on cache lines of their own."""
        self._definitions.append(f"@{name} = global [{words} x i64] zeroinitializer, align 128")
        return self._address_of(name)

    def string(self, text: str) -> Word:
        name = f"text{len(self._definitions)}"
        self._definitions.append(f'@{name} = private constant [{len(text) + 1} x i8] c"{text}\\00"')
        return self._address_of(name)

    def external(self, name: str) -> Word:
        """The address of a symbol of this process, or of one that is given when linking."""
        self.declare(name, f"@{name} = external global i8")
        return self._address_of(name)

    def declare(self, name: str, declaration: str) -> None:
        self._declarations[name] = declaration

    def call(self, function: Word | str, *arguments: Operand) -> Word:
        """Call a function by its address, or a C function (not a variadic one) by its name."""
        address = self.external(function) if isinstance(function, str) else function
        callee = self.compute(f"inttoptr i64 {address} to ptr")
        return self.compute(f"call i64 {callee}({', '.join(f'i64 {_text(a)}' for a in arguments)})")

    def local(self, words: Operand) -> Word:
        """The address of uninitialised words on the stack, which last until the function returns."""
        if isinstance(words, Word):
            return self.compute(f"ptrtoint ptr {self.compute(f'alloca i64, i64 {words}')} to i64")
        return self.compute(f"ptrtoint ptr {self._listing.allocate(f'[{words} x i64], align 16')} to i64")

    def row(self, *values: Operand) -> Word:
        """The address of these words, on the stack."""
        row = self.local(len(values))
        for at, value in enumerate(values):
            row[at] = value
        return row

    def variable(self, value: Operand) -> WordVariable:
        variable = WordVariable(self, Word(self, self._listing.allocate("i64")))
        variable.set(value)
        return variable

    def select(self, condition: Word, chosen: Operand, otherwise: Operand) -> Word:
        return self.compute(
            f"select i1 {self._truth(condition)}, i64 {_text(chosen)}, i64 {_text(otherwise)}"
        )

    def minimum(self, a: Word, b: Operand) -> Word:
        return self.select(a < b, a, b)

    def maximum(self, a: Word, b: Operand) -> Word:
        return self.select(a > b, a, b)

    def when(self, condition: Word) -> contextlib.AbstractContextManager[None]:
        return self._listing.when(self._truth(condition))

    def forever(self) -> contextlib.AbstractContextManager[None]:
        return self._listing.forever()

    @contextlib.contextmanager
    def loop(self, begin: Operand, end: Operand) -> Iterator[Word]:
        counter = self.variable(begin)
        with self.forever():
            index = counter.get()
            self.break_if(index >= end)
            yield index
            counter.set(index + 1)

    def break_if(self, condition: Word) -> None:
        self._listing.break_if(self._truth(condition))

    def return_if(self, condition: Word, result: Operand = 0) -> None:
        with self.when(condition):
            self.leave(result)

    def leave(self, result: Operand = 0) -> None:
        self._listing.leave(_text(result))

    def compute(self, instruction: str) -> Word:
        return Word(self, self._listing.define(instruction))

    def emit(self, instruction: str) -> None:
        self._listing.add(instruction)

    def _address_of(self, name: str) -> Word:
        return Word(self, f"ptrtoint (ptr @{name} to i64)")

    def _truth(self, condition: Word) -> Word:
        return self.compute(f"icmp ne i64 {condition}, 0")
