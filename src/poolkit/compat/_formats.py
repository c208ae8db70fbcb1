"""oneDNN's memory formats, as arrays whose axes are in the order of memory."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.api.coercion import spec_of
from poolkit.api.table import gather
from poolkit.dispatch.frameworks import framework_of, solve_with
from poolkit.spec.arguments import is_sequence, lengths
from poolkit.spec.axis import Axis
from poolkit.spec.geometry import Geometry
from poolkit.spec.problem import Shape
from poolkit.spec.sizes import ceil_div, round_up
from poolkit.spec.window import Pool

_SPACE = "(?:x|c|cd|cde)"
_NAMED_SPACE = "(?:w|hw|dhw)"


@dataclass(frozen=True)
class Format:
    """The logical axes are (N, C, *space). A blocked axis is split, and its inner part moves to the end."""

    name: str
    channels_last: bool = False
    blocks: tuple[tuple[int, int], ...] = ()  # each blocked logical axis, and its block's length

    @classmethod
    def named(cls, name: str, argument: str) -> Format:
        text = str(name)
        if re.fullmatch(f"ab{_SPACE}|nc{_NAMED_SPACE}", text):
            return cls(name)
        if re.fullmatch(f"a{_SPACE}b|n{_NAMED_SPACE}c", text):
            return cls(name, channels_last=True)
        if found := re.fullmatch(f"aB{_SPACE}(8|16|32)b|nC{_NAMED_SPACE}(8|16|32)c", text):
            return cls(name, blocks=((1, int(found[1] or found[2])),))
        if found := re.fullmatch(rf"AB{_SPACE}(16|32)a\1b|NC{_NAMED_SPACE}(16|32)n\2c", text):
            return cls(name, blocks=tuple((axis, int(found[1] or found[2])) for axis in (0, 1)))
        raise ValueError(
            f"{argument}={name!r} is unknown. Choose from abx, axb, aBx8b, aBx16b, aBx32b, ABx16a16b and "
            "ABx32a32b, or their spellings such as nchw, nhwc, nChw16c and NChw16n16c."
        )

    def space_axes(self, count: int) -> tuple[int, ...]:
        return tuple(range(1, 1 + count) if self.channels_last else range(2, 2 + count))

    def shape(self, dims: Shape) -> Shape:
        if self.channels_last:
            return (dims[0], *dims[2:], dims[1])
        blocks = dict(self.blocks)
        return (*(ceil_div(size, blocks.get(axis, 1)) for axis, size in enumerate(dims)), *blocks.values())

    def dims(self, shape: Shape, dims: Sequence[int] | None, argument: str) -> Shape:
        """The logical sizes of an array in this format. Without `dims`, every block is taken to be full."""
        rank, blocks = len(shape) - len(self.blocks), dict(self.blocks)
        if not 3 <= rank <= 5:
            raise ValueError(
                f"{argument} has shape {shape}; in format {self.name} it needs 1 to 3 space axes."
            )
        if dims is not None:
            logical = checked_dims(dims)
        elif self.channels_last:
            logical = (shape[0], shape[-1], *shape[1:-1])
        else:
            logical = tuple(size * blocks.get(axis, 1) for axis, size in enumerate(shape[:rank]))
        if self.shape(logical) != shape:
            raise ValueError(
                f"{argument} has shape {shape}, but dims {logical} in format {self.name} make "
                f"{self.shape(logical)}. Correct format or dims, or call reorder."
            )
        return logical

    def real_slots(self, dims: Shape) -> NDArray[np.bool_] | None:
        """A mask that is false where a slot only pads a block; None if none does."""
        if all(dims[axis] % block == 0 for axis, block in self.blocks):
            return None
        sizes = [size if axis in dict(self.blocks) else 1 for axis, size in enumerate(dims)]
        return np.ascontiguousarray(self.from_logical(np.ones(sizes, bool)))

    def from_logical(self, x: Any, *, broadcasts: bool = False) -> Any:
        """`x` in this format, with any strides. If it `broadcasts`, its axes of length 1 stay so."""
        rank = len(x.shape)
        if self.channels_last:
            return _permuted(x, (0, *range(2, rank), 1))
        for axis, block in reversed(self.blocks):
            length = 1 if broadcasts and x.shape[axis] == 1 else block
            slots = np.arange(round_up(x.shape[axis], length)).reshape(-1, length)
            x = gather(x, slots, axis=axis, invalid="skip")  # which leaves zeros in the padding
        return _permuted(x, self._blocks_last(rank))

    def to_logical(self, x: Any, dims: Shape) -> Any:
        rank = len(dims)
        if self.channels_last:
            return _permuted(x, (0, rank - 1, *range(1, rank - 1)))
        if not self.blocks:
            return x
        padded = self.dims(tuple(x.shape), None, "x")
        joined = dense(_permuted(x, np.argsort(self._blocks_last(rank)).tolist())).reshape(padded)
        return joined[: dims[0], : dims[1]]

    def _blocks_last(self, rank: int) -> tuple[int, ...]:
        """From axes in which each block follows its own axis, the order of this format."""
        inner = [axis + 1 + number for number, (axis, _) in enumerate(self.blocks)]
        return (*(axis for axis in range(rank + len(inner)) if axis not in inner), *inner)


def checked_dims(dims: Sequence[int]) -> Shape:
    if not is_sequence(dims) or not 3 <= len(dims) <= 5:
        raise ValueError(f"dims={dims!r} must be (N, C, *space), with 1 to 3 space axes.")
    return tuple(lengths(dims, "dims", len(dims), least=0))


def dense(x: Any) -> Any:
    """A row-major copy in any framework: the maximum of windows of one element."""
    shape, dtype = spec_of(x, "x")
    geometry = Geometry(shape, (len(shape) - 1,), (Axis.sliding(shape[-1], 1, 1),))
    problem = Pool(geometry, "max", dtype, dtype)
    return solve_with(framework_of([x]).bind, problem, [x], None, tuple(range(len(shape))))[0]


def _permuted(x: Any, order: Sequence[int]) -> Any:
    return x.permute(*order) if hasattr(x, "permute") else x.transpose(tuple(order))
