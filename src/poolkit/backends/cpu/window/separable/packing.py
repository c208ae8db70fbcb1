"""Vector compress (left-packing): the chosen lanes move to the front, where the processor makes it cheap."""

from __future__ import annotations

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter, mangled, typed
from poolkit.formulas.emitter import I32, U32, Value

LEAST_PACKED_BYTES = 32  # a shorter vector has too few lanes to be worth it; so only AVX2 and AVX-512 pack


class Packer:
    """For lanes of 32 or 64 bits, in one register."""

    def __init__(self, k: VectorEmitter) -> None:
        self.k = k
        self._orders = self._tabulate_orders() if k.target.name == "avx2" else None

    def count(self, chosen: Value) -> Value:
        return self.k.index(self.k.intrinsic("ctpop.i32", U32, 1, self._bits(chosen)))

    def pack(self, chosen: Value, vector: Value) -> Value:
        k, ty, lanes = self.k, vector.type, vector.lanes
        if self._orders is None:
            compress = f"x86.avx512.mask.compress.{mangled(ty, lanes)}"
            return k.intrinsic(compress, ty, lanes, vector, vector, chosen)
        words = vector.view(I32)
        chosen = k.shuffle(chosen, [word * lanes // words.lanes for word in range(words.lanes)])
        digits = k.load(self._orders + k.index(self._bits(chosen)) * I32.size, I32)
        register = k.shuffle(words, [word % words.lanes for word in range(8)])
        moved = k.intrinsic("x86.avx2.permd", I32, 8, register, digits >> k.vector(range(0, 24, 3), I32))
        return k.shuffle(moved, range(words.lanes)).view(ty)

    def _bits(self, truths: Value) -> Value:
        packed = self.k.emit(U32, 1, f"bitcast {typed(truths)} to i{truths.lanes}")
        return self.k.emit(U32, 1, f"zext i{truths.lanes} {packed.text} to i32")

    def _tabulate_orders(self) -> Pointer:
        """For each choice among eight lanes, the numbers of those chosen, as octal digits."""
        choices = ([lane for lane in range(8) if choice >> lane & 1] for choice in range(256))
        orders = [sum(lane << 3 * place for place, lane in enumerate(lanes)) for lanes in choices]
        table = self.k.stack(len(orders) * I32.size)
        self.k.store(table, self.k.vector(orders, I32))
        return table
