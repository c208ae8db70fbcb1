"""Writes one kernel as LLVM IR with explicit vectors.

A vector may be wider than a register: LLVM splits it, which is how kernels unroll. It may have any number
of lanes, such as three for each pixel, but its type is padded to a power of two, because LLVM takes any
other apart lane by lane at every branch. The IR is built as text, several times faster than through
llvmlite's builder, and variables are stack slots that the optimiser turns into registers.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Generic, Literal, TypeVar, cast

from poolkit.backends.cpu.codegen.listing import Listing
from poolkit.backends.cpu.target import Target
from poolkit.formulas.emitter import F32, F64, I32, I64, TRUTH, U8, U16, Emitter, Operand, ScalarType, Value
from poolkit.spec.sizes import power_of_two_at_least as _padded
from poolkit.spec.sizes import power_of_two_at_most

Index = Value | int  # a Python int is known when the kernel is generated

_ADDRESS = ScalarType("u", 0)
_INTEGER = {"+": "add", "-": "sub", "*": "mul", "&": "and", "|": "or", "^": "xor", "<<": "shl"}
_SIGNED = _INTEGER | {"/": "sdiv", "%": "srem", ">>": "ashr"}
_UNSIGNED = _INTEGER | {"/": "udiv", "%": "urem", ">>": "lshr"}
_FLOAT = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_NEUTRAL = {"+": "0", "-": "0", "*": "1", "/": "1", "<<": "0", ">>": "0"}
_PREDICATES = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_PASSES_PER_POLL = 1 << 14  # through any loop: tens of microseconds at the least, and milliseconds at most


class Pointer(Value):
    """An address. Offsets are in bytes, and the difference of two pointers is an I64."""

    __slots__ = ()

    def __add__(self, offset: Operand) -> Pointer:
        k = cast(VectorEmitter, self.k)
        offset = k.index(cast(Index, offset))
        if offset.text == "0":
            return self
        return cast(Pointer, k.emit(_ADDRESS, 1, f"getelementptr i8, {typed(self)}, {typed(offset)}"))

    def __sub__(self, other: Operand) -> Value:
        assert isinstance(other, Pointer), "add a negative offset instead"
        return self.number() - other.number()

    def number(self) -> Value:
        return cast(VectorEmitter, self.k).emit(I64, 1, f"ptrtoint {typed(self)} to i64")


def _pieces(lanes: int, widest: int) -> Iterator[range]:
    """Runs of a power of two that cover the lanes exactly."""
    first = 0
    while first < lanes:
        count = min(power_of_two_at_most(lanes - first), widest)
        yield range(first, first + count)
        first += count


def type_name(ty: ScalarType, lanes: int = 1) -> str:
    if ty is _ADDRESS:
        return "ptr"
    scalar = {F32: "float", F64: "double"}[ty] if ty.is_float else f"i{ty.bits}"
    return scalar if lanes == 1 else f"<{_padded(lanes)} x {scalar}>"


def typed(value: Value) -> str:
    return f"{type_name(value.type, value.lanes)} {value.text}"


def mangled(ty: ScalarType, lanes: int) -> str:
    """A type as it is spelled in the name of an intrinsic."""
    return f"{f'v{_padded(lanes)}' if lanes > 1 else ''}{'f' if ty.is_float else 'i'}{ty.bits}"


def _literal(number: float, ty: ScalarType) -> str:
    if ty == F32:
        number = ctypes.c_float(number).value  # unlike `struct`, it rounds what is too large to infinity
    if ty.is_float:
        return f"0x{struct.pack('>d', number).hex()}"
    if ty == TRUTH:
        return "true" if number else "false"
    half = 1 << (ty.bits - 1)
    return str((int(number) + half) % (2 * half) - half)


Held = TypeVar("Held", bound=Value | tuple[Value, ...])


class Variable(Generic[Held]):
    """A value, or a tuple of them, that can change across branches and loop iterations."""

    def __init__(self, k: VectorEmitter, initial: Held, lanes: int) -> None:
        self._k = k
        self._is_tuple = isinstance(initial, tuple)
        parts = initial if isinstance(initial, tuple) else (initial,)
        self._types = [(part.type, max(part.lanes, lanes)) for part in parts]
        self._slots = [k.allocate(type_name(*type_)) for type_ in self._types]
        self.set(initial)

    def get(self) -> Held:
        parts = tuple(
            self._k.emit(ty, lanes, f"load {type_name(ty, lanes)}, {typed(slot)}", pinned=True)
            for slot, (ty, lanes) in zip(self._slots, self._types, strict=True)
        )
        return cast(Held, parts if self._is_tuple else parts[0])

    def set(self, value: Held) -> None:
        parts = cast(tuple[Value, ...], value if isinstance(value, tuple) else (value,))
        for part, slot, (ty, lanes) in zip(parts, self._slots, self._types, strict=True):
            assert part.type == ty, f"a variable of {ty} was given {part.type}"
            self._k.statement(f"store {typed(self._k.splat(part, lanes))}, {typed(slot)}")


class VectorEmitter(Emitter):
    """`parameters` names the words of the kernel's parameter array, for `parameter`.

    If it `polls`, its loops ask the runtime now and then whether the call was interrupted.
    """

    def __init__(self, target: Target, parameters: Sequence[str] = (), *, polls: bool = False) -> None:
        self.target = target
        self.begin, self.end = Value(self, I64, "%begin"), Value(self, I64, "%end")
        self.scratch = Pointer(self, _ADDRESS, "%scratch")
        self._positions = {name: position for position, name in enumerate(parameters)}
        self._listing = Listing()
        self._declarations: dict[str, str] = {}
        self._arguments: dict[tuple[str, int, ScalarType], Value] = {}
        self._passes = self.carried(self.index(0)) if polls else None

    def text(self) -> str:
        """The finished module."""
        head = "@kernel(ptr noalias %operands, ptr noalias %parameters, i64 %begin, i64 %end, ptr %scratch, "
        # LLVM would spill vectors at multiples of 16 bytes. A slot across two pages stalls every reload.
        alignment = f"alignstack({self.target.vector_bytes})"
        function = self._listing.text(f"{head}ptr %poller) nounwind {alignment}", 0)
        return "\n".join([function, *self._declarations.values(), ""])

    # Raw IR

    def statement(self, line: str) -> None:
        self._listing.add(line)

    def emit(self, ty: ScalarType, lanes: int, instruction: str, *, pinned: bool = False) -> Value:
        """Unless `pinned`, the instruction has no effect and cannot fault, so it may be shared or moved."""
        name = (self._listing.define if pinned else self._listing.compute)(instruction)
        return (Pointer if ty is _ADDRESS else Value)(self, ty, name, lanes)

    def intrinsic(self, name: str, ty: ScalarType | None, lanes: int, *arguments: Value) -> Value:
        """Call `llvm.<name>`. With `ty=None` it returns nothing, and the value is meaningless."""
        result = type_name(ty, lanes) if ty else "void"
        types = ", ".join(type_name(argument.type, argument.lanes) for argument in arguments)
        self._declarations[name] = f"declare {result} @llvm.{name}({types})"
        call = f"call {result} @llvm.{name}({', '.join(map(typed, arguments))})"
        if ty:
            reads_memory = any(argument.type is _ADDRESS for argument in arguments)
            return self.emit(ty, lanes, call, pinned=reads_memory or not arguments)
        self.statement(call)
        return self.index(0)

    def allocate(self, type_: str) -> Pointer:
        return Pointer(self, _ADDRESS, self._listing.allocate(type_))

    def stack(self, size: int) -> Pointer:
        """A small buffer that lasts for the call."""
        return self.allocate(f"[{size} x i8], align 16")

    # Arguments

    def _argument(self, array: str, position: int, ty: ScalarType) -> Value:
        if (array, position, ty) not in self._arguments:
            with self._listing.at_entry():
                stored = ty if ty is _ADDRESS else F64 if ty.is_float else I64
                slot = Pointer(self, _ADDRESS, array) + 8 * position
                value = self.emit(stored, 1, f"load {type_name(stored)}, {typed(slot)}")
                self._arguments[array, position, ty] = value.to(ty)
        return self._arguments[array, position, ty]

    def operand(self, position: int) -> Pointer:
        """The address of an array that was passed to the launch."""
        return cast(Pointer, self._argument("%operands", position, _ADDRESS))

    def parameter(self, name: str, ty: ScalarType = I64) -> Value:
        """A number from the job's record, where any float is a float64."""
        return self._argument("%parameters", self._positions[name], ty)

    # Arithmetic

    def constant(self, number: float, ty: ScalarType) -> Value:
        return Value(self, ty, _literal(number, ty))

    def index(self, number: Index) -> Value:
        return number.to(I64) if isinstance(number, Value) else self.constant(number, I64)

    def clamp(self, value: Value, low: Operand, high: Operand) -> Value:
        return self.minimum(self.maximum(value, low), high)

    def opaque(self, number: Index) -> Value:
        """A number that LLVM cannot see, where it would make worse code for a constant."""
        return self.index(number) + (self.begin >> 63)

    def _aligned(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def binary(self, operator: str, a: Value, b: Value) -> Value:
        if b.text == _NEUTRAL.get(operator):
            return a
        a, b = self._aligned(a, b)
        names = _FLOAT if a.type.is_float else _SIGNED if a.type.is_signed else _UNSIGNED
        may_fault = operator in "/%" and not a.type.is_float and "%" in b.text
        b = self._filled(b) if may_fault else b
        return self.emit(a.type, a.lanes, f"{names[operator]} {typed(a)}, {b.text}", pinned=may_fault)

    def compare(self, operator: str, a: Value, b: Value) -> Value:
        a, b = self._aligned(a, b)
        predicate = _PREDICATES[operator]
        if a.type.is_float:
            test = f"fcmp {'u' if operator == '!=' else 'o'}{predicate}"
        else:
            test = f"icmp {'' if operator in ('==', '!=') else 's' if a.type.is_signed else 'u'}{predicate}"
        return self.emit(TRUTH, a.lanes, f"{test} {typed(a)}, {b.text}")

    def choose(self, condition: Value, a: Value, b: Value, *, unpredictable: bool = False) -> Value:
        """Unless told that the condition is `unpredictable`, LLVM may branch on one lane."""
        lanes = max(condition.lanes, a.lanes, b.lanes)
        a, b = self.splat(a, lanes), self.splat(b, lanes)
        hint = ", !unpredictable !{}" * unpredictable
        return self.emit(a.type, lanes, f"select {typed(condition)}, {typed(a)}, {typed(b)}{hint}")

    def cast(self, value: Value, ty: ScalarType) -> Value:
        old = value.type
        if value.known is not None and not old.is_float:
            return self.constant(value.known, ty)
        if (old, ty) == (I64, F64) and value.lanes > 1 and self.target.name in ("sse", "avx2"):
            # LLVM would take each lane alone. The halves become the mantissas of 2**84 and 2**52.
            upper = (value.view(old.unsigned) >> 32 ^ 0x4530_0000_8000_0000).view(F64)
            lower = (value & 0xFFFF_FFFF | 0x4330_0000_0000_0000).view(F64)
            return upper - (2.0**84 + 2.0**63 + 2.0**52) + lower
        if old.is_float and ty.is_float:
            name = "fpext" if ty.bits > old.bits else "fptrunc"
        elif old.is_float:
            name = "fptosi" if ty.is_signed else "fptoui"
        elif ty.is_float:
            name = "sitofp" if old.is_signed else "uitofp"
        elif ty.bits == old.bits:
            return Value(self, ty, value.text, value.lanes)
        else:
            name = "trunc" if ty.bits < old.bits else "sext" if old.is_signed else "zext"
        result = self.emit(ty, value.lanes, f"{name} {typed(value)} to {type_name(ty, value.lanes)}")
        # Out of range, a float gives poison; lanes that are computed and then discarded must not spread it.
        return self.emit(ty, value.lanes, f"freeze {typed(result)}") if name.startswith("fpto") else result

    def bitcast(self, value: Value, ty: ScalarType) -> Value:
        """Between types of different widths, the number of lanes changes."""
        if type_name(ty) == type_name(value.type):
            return Value(self, ty, value.text, value.lanes)
        lanes = value.lanes * value.type.bits // ty.bits
        return self.emit(ty, lanes, f"bitcast {typed(value)} to {type_name(ty, lanes)}")

    def call(self, name: str, *arguments: Value) -> Value:
        a, *rest = self._aligned(*arguments)
        if name == "neg":
            return self.emit(a.type, a.lanes, f"fneg {typed(a)}")
        if name in ("floor", "rint") and self.target.is_x86 and not self.target.has("sse4.1"):
            return self._round_by_adding(name, a)
        if a.type.is_float:
            name = {"abs": "fabs", "fma": "fmuladd"}.get(name, name)
        elif name != "abs":
            name = ("s" if a.type.is_signed else "u") + name
        elif a.type.is_signed:
            rest = [self.constant(False, TRUTH)]
        else:
            return a
        return self.intrinsic(f"{name}.{mangled(a.type, a.lanes)}", a.type, a.lanes, a, *rest)

    def count_bits(self, which: Literal["set", "leading", "trailing"], value: Value) -> Value:
        """The ones in an integer, or the zeros at one of its ends."""
        name = {"set": "ctpop", "leading": "ctlz", "trailing": "cttz"}[which]
        flags = [self.constant(False, TRUTH)] * (which != "set")
        return self.intrinsic(
            f"{name}.{mangled(value.type, value.lanes)}", value.type, value.lanes, value, *flags
        )

    def _round_by_adding(self, name: str, x: Value) -> Value:
        # Plain SSE2 has no rounding instruction, and LLVM would call the C library.
        integral = 2.0 ** (23 if x.type == F32 else 52)
        magnitude = self.select(abs(x) < integral, abs(x) + integral - integral, abs(x))
        nearest = self.intrinsic(f"copysign.{mangled(x.type, x.lanes)}", x.type, x.lanes, magnitude, x)
        return nearest if name == "rint" else self.select(nearest > x, nearest - 1, nearest)

    @property
    def _has_half(self) -> bool:
        return self.target.has("f16c") or not self.target.is_x86

    def half_to_float(self, bits: Value) -> Value | None:
        if not self._has_half:
            return None
        half = type_name(U16, bits.lanes).replace("i16", "half")
        cast_bits = self.emit(U16, bits.lanes, f"bitcast {typed(bits)} to {half}")
        return self.emit(F32, bits.lanes, f"fpext {half} {cast_bits.text} to {type_name(F32, bits.lanes)}")

    def float_to_half(self, value: Value) -> Value | None:
        if not self._has_half:
            return None
        half = type_name(U16, value.lanes).replace("i16", "half")
        rounded = self.emit(U16, value.lanes, f"fptrunc {typed(value)} to {half}")
        return self.emit(U16, value.lanes, f"bitcast {half} {rounded.text} to {type_name(U16, value.lanes)}")

    # Lanes

    def vector(self, numbers: Sequence[float], ty: ScalarType) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], ty)
        padded = [*numbers, *[numbers[-1]] * (_padded(len(numbers)) - len(numbers))]
        items = ", ".join(f"{type_name(ty)} {_literal(number, ty)}" for number in padded)
        return Value(self, ty, f"<{items}>", len(numbers))

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, f"cannot combine {value.lanes} lanes with {lanes}"
        if not value.text.startswith("%"):
            return Value(self, value.type, f"splat ({typed(value)})", lanes)
        vector = type_name(value.type, lanes)
        first = self.emit(value.type, lanes, f"insertelement {vector} poison, {typed(value)}, i64 0")
        mask = f"{type_name(I32, lanes)} zeroinitializer"
        return self.emit(value.type, lanes, f"shufflevector {typed(first)}, {vector} poison, {mask}")

    def lane(self, value: Value, number: Index) -> Value:
        if value.lanes == 1:
            return value
        return self.emit(value.type, 1, f"extractelement {typed(value)}, {typed(self.index(number))}")

    def shuffle(self, values: Value | Sequence[Value], picks: Sequence[int]) -> Value:
        """Lanes picked from one vector, or from equal vectors laid end to end."""
        values = [values] if isinstance(values, Value) else list(values)
        ty, width = values[0].type, values[0].lanes
        if len(picks) == 1:
            return self.lane(values[picks[0] // width], picks[0] % width)
        if width == 1:
            result = self.splat(values[picks[0]], len(picks))
            for number, pick in enumerate(picks):
                if pick != picks[0]:
                    insert = f"insertelement {typed(result)}, {typed(values[pick])}, i64 {number}"
                    result = self.emit(ty, len(picks), insert)
            return result
        if len(values) > 2:
            half = (len(values) + 1) // 2
            halves = [self.join(part) for part in (values[:half], (values[half:] + values)[:half])]
            return self.shuffle(halves, picks)
        if len(values) == 1 and list(picks) == list(range(width)):
            return values[0]
        mask = [f"i32 {pick // width * _padded(width) + pick % width}" for pick in picks]
        mask += ["i32 poison"] * (_padded(len(picks)) - len(picks))
        operands = (
            f"{typed(values[0])}, {typed(values[-1])}, {type_name(I32, len(picks))} <{', '.join(mask)}>"
        )
        return self.emit(ty, len(picks), f"shufflevector {operands}")

    def _filled(self, value: Value) -> Value:
        """With copies of its lanes in the padding, which otherwise holds nothing that is safe to act on."""
        return self.shuffle(value, [lane % value.lanes for lane in range(_padded(value.lanes))])

    def join(self, values: Sequence[Value]) -> Value:
        return self.shuffle(values, range(len(values) * values[0].lanes))

    def or_lanes(self, value: Value) -> Value:
        if value.lanes == 1:
            return value
        name = f"vector.reduce.or.{mangled(value.type, value.lanes)}"
        return self.intrinsic(name, value.type, 1, self._filled(value))

    any = or_lanes  # of truth values

    def count_lanes(self, truth: Value) -> Value:
        """How many are true, of a power of two from 8 to 64."""
        if self.target.is_x86:
            return self.count_bits("set", self.bitcast(truth, ScalarType("u", truth.lanes)).to(I64))
        return self.intrinsic(f"vector.reduce.add.{mangled(U8, truth.lanes)}", U8, 1, truth.to(U8)).to(I64)

    def either_is_nan(self, a: Value, b: Value) -> Value:
        return self.emit(TRUTH, a.lanes, f"fcmp uno {typed(a)}, {b.text}")

    # Memory. Nothing needs to be aligned.

    def load(self, address: Pointer, ty: ScalarType, lanes: int = 1) -> Value:
        if lanes == _padded(lanes):
            return self.emit(
                ty, lanes, f"load {type_name(ty, lanes)}, {typed(address)}, align 1", pinned=True
            )
        half = _padded(lanes) // 2
        low, rest = self.load(address, ty, half), self.load(address + half * ty.size, ty, lanes - half)
        high = self.shuffle(rest, [lane % rest.lanes for lane in range(half)])
        return self.shuffle([low, high], range(lanes))

    def store(self, address: Pointer, value: Value) -> None:
        for piece in _pieces(value.lanes, value.lanes):
            place = address + piece.start * value.type.size
            self.statement(f"store {typed(self.shuffle(value, piece))}, {typed(place)}, align 1")

    def fill(self, address: Pointer, count: Value, value: Value) -> None:
        """Store `count` copies of one element. The last vector overlaps its neighbour."""
        size, widest = value.type.size, self.target.vector_bytes // value.type.size
        for is_long in self.branches(count >= widest):
            lanes = widest if is_long else 1
            with self.loop(0, count, lanes) as first:
                self.store(address + self.minimum(first, count - lanes) * size, self.splat(value, lanes))

    def load_parts(self, address: Pointer, types: Iterable[ScalarType], lanes: int) -> tuple[Value, ...]:
        """Vectors that lie one after another, such as the parts of a state."""
        parts, offset = [], 0
        for ty in types:
            parts.append(self.load(address + offset, ty, lanes))
            offset += ty.size * lanes
        return tuple(parts)

    def store_parts(self, address: Pointer, parts: Iterable[Value], lanes: int) -> None:
        offset = 0
        for part in parts:
            self.store(address + offset, self.splat(part, lanes))
            offset += part.type.size * lanes

    def store_in_order(self, address: Pointer, value: Value, *, stream: bool = False) -> None:
        """A register at a time, upwards. LLVM would go back and forth, which is slow on a cache miss."""
        for piece in _pieces(value.lanes, self.target.vector_bytes // value.type.size):
            place, part = address + piece.start * value.type.size, self.shuffle(value, piece)
            if stream:
                self.stream(place, part)
            else:
                self.statement(f"store volatile {typed(part)}, {typed(place)}, align 1")

    def store_first(self, address: Pointer, value: Value, count: Value) -> None:
        """Store `count` lanes, which are at least half of an even number."""
        ty, half = value.type, value.lanes // 2
        if self.target.name == "avx512":
            wanted = self.vector(range(_padded(value.lanes)), I32) < count.to(I32)
            name = f"masked.store.{mangled(ty, value.lanes)}.p0"
            self.intrinsic(name, None, 1, value, address, self.constant(1, I32), wanted)
            return
        # Other masked stores are slow or absent. Two halves overlap instead.
        self.store(address, self.shuffle(value, range(half)))
        self.store(address + (count - half) * ty.size, self._half_from(value, count - half))

    def _half_from(self, value: Value, first: Value) -> Value:
        """Half of the lanes, from one that is known only at run time."""
        ty, size = value.type, value.lanes * value.type.size
        if not (self.target.has("avx2") and ty.size >= 4 and size in (32, 64)):
            buffer = self.stack(size)  # the load then waits for all earlier stores to finish
            self.store(buffer, value)
            return self.load(buffer + first * ty.size, ty, value.lanes // 2)
        words, numbers = self.bitcast(value, I32), self.vector(range(8), I32)
        shift = first.to(I32) * (ty.size // 4)
        low, high = (self.shuffle(words, range(at, at + 8)) for at in (0, words.lanes - 8))
        rotated = self.intrinsic(
            "x86.avx2.permd", I32, 8, self.select(numbers < shift, high, low), numbers + shift
        )
        return self.shuffle(self.bitcast(rotated, ty), range(value.lanes // 2))

    def stream(self, address: Pointer, value: Value) -> None:
        """Store past the caches, to an address aligned to the vector or a register. See `fence`."""
        alignment = min(value.lanes * value.type.size, self.target.vector_bytes)
        self.statement(f"store {typed(value)}, {typed(address)}, align {alignment}, !nontemporal !{{i32 1}}")

    def fence(self) -> None:
        """Make streamed stores visible to other threads; needed once before the kernel returns."""
        if self.target.is_x86:
            self.intrinsic("x86.sse.sfence", None, 1)

    def prefetch(self, address: Pointer, *, write: bool = False, level: int = 1) -> None:
        """Start loading a line into the cache of that level. Any address is safe."""
        settings = (self.constant(number, I32) for number in (write, 4 - level, 1))
        self.intrinsic("prefetch.p0", None, 1, address, *settings)

    # Control

    def variable(self, initial: Held, lanes: int = 1) -> Variable[Held]:
        """Parts of `initial` that have one lane are repeated to `lanes`."""
        return Variable(self, initial, lanes)

    def carried(self, initial: Held, lanes: int = 1) -> Variable[Held]:
        """A variable that is set to the constant `initial` once, and keeps its value from pass to pass."""
        with self._listing.at_entry():
            return Variable(self, initial, lanes)

    def when(self, condition: Value | None, *, rarely: bool = False) -> AbstractContextManager[None]:
        """None stands for true."""
        return contextlib.nullcontext() if condition is None else self._listing.when(condition.text, rarely)

    def branches(self, condition: Value, *, rarely: bool = False) -> Iterator[bool]:
        """`for holds in k.branches(c):` emits the loop's body twice: for c true, then for c false."""
        then, otherwise, done = map(self._listing.label, ("then", "else", "done"))
        with self._listing.scope("branch"):
            with self._listing.scope("rare branch" if rarely else "branch"):
                self._listing.fork(condition.text, then, otherwise, then, rarely)
                yield True
                self._listing.jump(done, otherwise)
            with self._listing.scope("branch"):
                yield False
                self._listing.jump(done, done)

    @contextlib.contextmanager
    def loop(self, begin: Index, end: Index, step: Index = 1, *, entered: bool = False) -> Iterator[Value]:
        """Count up from `begin` while below `end`. `entered` promises at least one pass."""
        body, done = map(self._listing.label, ("loop", "done"))
        begin, end, step = map(self.index, (begin, end, step))
        counter, is_entered = self.variable(begin), begin < end
        with self._listing.scope("loop"):
            if entered:
                self._listing.jump(body, body)
            else:
                self._listing.fork(is_entered.text, body, done, body)
            self._poll()
            current = counter.get()
            yield current
            following = self.emit(I64, 1, f"add nsw {typed(current)}, {step.text}")
            counter.set(following)
            self._listing.fork((following < end).text, body, done, done)

    @contextlib.contextmanager
    def loops(self, ranges: Iterable[tuple[Index, Index]], *, entered: bool = False) -> Iterator[list[Value]]:
        """One inside another, outermost first."""
        with contextlib.ExitStack() as nested:
            yield [nested.enter_context(self.loop(*ends, entered=entered)) for ends in ranges]

    @contextlib.contextmanager
    def forever(self) -> Iterator[None]:
        with self._listing.forever():
            self._poll()
            yield

    def break_if(self, condition: Value) -> None:
        """Leave the innermost `forever`."""
        self._listing.break_if(condition.text)

    def _poll(self) -> None:
        if self._passes:
            self._passes.set(passes := self._passes.get() + 1)
            with self.when((passes & (_PASSES_PER_POLL - 1)).eq(0), rarely=True):
                poll = self._argument("%poller", 0, _ADDRESS)
                status = self.emit(I64, 1, f"call i64 {poll.text}(ptr %poller)", pinned=True)
                self.fail_if(status.ne(0), status)

    def fail_if(self, condition: Value, status: Index) -> None:
        """Return a status from the kernel."""
        with self.when(condition, rarely=True):
            self._listing.leave(self.index(status).text)
