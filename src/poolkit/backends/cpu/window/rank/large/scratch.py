"""The arrays that `RankTiling.parameters` lays out in a thread's scratch memory, as a kernel sees them."""

from __future__ import annotations

from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.formulas.emitter import I64, ScalarType, Value


@dataclass(frozen=True)
class Array:
    """Elements in scratch memory."""

    k: VectorEmitter
    address: Pointer
    type: ScalarType

    @classmethod
    def named(cls, k: VectorEmitter, name: str, ty: ScalarType) -> Array:
        return cls(k, k.scratch + k.parameter(f"{name}.at"), ty)

    def __add__(self, index: Index) -> Array:
        offset = index.to(I64) if isinstance(index, Value) else index
        return Array(self.k, self.address + offset * self.type.size, self.type)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Index, value: Value) -> None:
        self.k.store((self + index).address, value.to(self.type))

    def load(self, index: Index, lanes: int) -> Value:
        return self.k.load((self + index).address, self.type, lanes)

    def gather(self, indices: Value) -> Value:
        return self.k.join([self[self.k.lane(indices, lane)] for lane in range(indices.lanes)])

    def fill(self, count: Index, value: Value) -> None:
        lanes = self.k.target.vector_bytes // self.type.size
        with self.k.loop(0, count, lanes) as at:
            self[at] = self.k.splat(value, lanes)


@dataclass(frozen=True)
class Side:
    """The lower or the higher of the two order statistics that a quantile lies between."""

    k: VectorEmitter
    number: Index  # 0 or 1

    def array(self, name: str, ty: ScalarType) -> Array:
        """What is known of it, for each output of a row."""
        return Array.named(self.k, name, ty) + self.k.parameter("side") * self.number
