"""Cutting a problem into tiles, one for each task, and laying out the scratch memory that a tile uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from poolkit.backends.base import Declined
from poolkit.backends.cpu.window.nest import Nest, NestSignature
from poolkit.formulas.signature import WindowSignature
from poolkit.spec.nest import Spacing
from poolkit.spec.sizes import CACHE_LINE, ceil_div, round_up
from poolkit.spec.window import WindowProblem

# Fewer channels than fill this many bytes are too short a loop, so they join the pooled axis outside them.
FOLDED_BYTES = 128
# Rows shorter than this are taken several at a time, from different planes.
BUNDLED_BYTES = 512
LEAST_AHEAD = 8192  # bytes along a row: short tiles pass before memory answers
MOST_SCRATCH = 1 << 30  # scratch grows with the span of a window, and with nothing else
SCRATCH_PER_BYTE = 16  # or this many times the operands, since the direct kernels would take for ever


def with_channels(nest: Nest) -> Nest:
    """The nest with vectors running along its last two axes: the *row* of cells, and each cell's channels."""
    *outer, last = nest.dims
    is_short = last.rank is None and last.axis.size * nest.pool.source.size < FOLDED_BYTES
    return nest if is_short and outer and outer[-1].rank is not None else nest.with_unit_dim()


def bundle_of(nest: Nest) -> int | None:
    """The unpooled axis, if any, from which short rows are taken several at a time."""
    *outer, row, channels = nest.dims
    if row.axis.size * channels.axis.size * nest.pool.source.size >= BUNDLED_BYTES:
        return None
    return max((number for number, dim in enumerate(outer) if dim.rank is None), default=None)


def lanes_for(run: int, register: int, unroll: int) -> int:
    """Lanes for runs of `run` elements, which end by moving the last vector back."""
    lanes = register * unroll
    while lanes > run or (lanes > register and round_up(run, lanes) > 1.2 * run):
        lanes //= 2
    return lanes


@dataclass(frozen=True)
class TileSignature:
    """What every kernel of this family is specialised on."""

    nest: NestSignature
    pooling: WindowSignature
    lanes: int
    folded: bool  # cells have more than one channel
    bundle: int | None
    spacings: tuple[Spacing, ...]
    prefetched: tuple[str, ...] = ()  # each access to these also asks for the bytes `<name>.ahead` further on
    streamed: str | None = None  # a result that is stored past the caches, wherever it is aligned

    @classmethod
    def of(cls, nest: Nest, signature: WindowSignature, lanes: int, bundle: int | None) -> TileSignature:
        spacings = tuple(nest.spacing(name, len(nest.dims) - 2) for name in nest.dtypes)
        return cls(
            nest.signature(largest_known=1), signature, lanes, nest.dims[-1].axis.size > 1, bundle, spacings
        )

    def spacing(self, name: str) -> Spacing:
        return self.spacings[list(dict(self.nest.operands)).index(name)]

    def reads_edge(self, name: str) -> bool:
        """Whether an operand's runs reach into padding that holds data."""
        is_pooling = "dx" not in dict(self.nest.operands)
        return is_pooling and self.nest.axes[-2].repeats and not WindowProblem.is_pooled(name)

    def is_staged(self, name: str) -> bool:
        """Whether an operand's runs pass through a dense copy in scratch."""
        return self.spacing(name) == "strided" or (self.spacing(name) == "dense" and self.reads_edge(name))


@dataclass(frozen=True)
class Tiling:
    """Tiles over every axis but the channels. A last piece of row below `least` joins its neighbour."""

    lengths: tuple[int, ...]
    sizes: tuple[int, ...]
    least: int

    @property
    def counts(self) -> list[int]:
        *counts, _ = map(ceil_div, self.lengths, self.sizes)
        return [*counts, (self.lengths[-1] - self.least) // self.sizes[-1] + 1]

    @property
    def tasks(self) -> int:
        return math.prod(self.counts)

    @property
    def longest_row(self) -> int:
        return max(self.sizes[-1], self.lengths[-1] - (self.counts[-1] - 1) * self.sizes[-1])

    def parameters(self, nest: Nest) -> dict[str, int]:
        arguments = {"longest row": self.longest_row, "least0": self.least if len(self.sizes) == 1 else 1}
        for number, (length, size, count) in enumerate(
            zip(self.lengths, self.sizes, self.counts, strict=True)
        ):
            arguments |= {f"length{number}": length, f"tile{number}": size, f"tiles{number}": count}
        return arguments | {"length0": nest.with_batch(self.lengths[0])}


def cheapest_tiling(largest: Tiling, grains: Sequence[int], cost: Callable[[Tiling], float]) -> Tiling:
    """Halve one side after another, in multiples of its grain, for as long as that lowers the cost."""
    best, lowest = largest, cost(largest)
    while True:
        candidates = []
        for number, (size, grain) in enumerate(zip(best.sizes, grains, strict=True)):
            half = round_up(ceil_div(size, 2), grain)
            if half < size:
                sizes = (*best.sizes[:number], half, *best.sizes[number + 1 :])
                tiling = Tiling(best.lengths, sizes, best.least)
                candidates.append((cost(tiling), number, tiling))
        if not candidates or min(candidates)[0] >= lowest:
            return best
        lowest, _, best = min(candidates)


def spill_factor(held: float, cache: int, penalty: float) -> float:
    """How much slower work gets as its data outgrow a cache. It never levels off, to keep scratch small."""
    return 1 + penalty * math.log2(max(held / cache, 1))


def imbalance_factor(cycles: float, tasks: int, threads: int) -> float:
    """How much longer than a perfect split the work takes: threads end about half a task apart."""
    useful = min(threads, cycles / 50_000)
    too_long: float = max(cycles / tasks / 2e7, 1) ** 0.1  # a long task would have to poll for Ctrl-C
    return (1 + max(useful - 1, 0) / tasks) * too_long


def prefetch_distances(nest: Nest, signature: TileSignature, tiling: Tiling) -> dict[str, int]:
    """For each operand that vectors reach in place, the bytes from a run to one that is soon to be needed."""
    outer = [number for number, dim in enumerate(nest.dims[:-2]) if dim.rank is not None]
    distances = {}
    for name, dtype in nest.dtypes.items():
        if signature.spacing(name) != "dense" or signature.is_staged(name):
            continue
        run = tiling.sizes[-1] * nest.dims[-1].axis.size * dtype.size
        if signature.bundle is not None and all(tiling.counts[number] == 1 for number in outer):
            distances[name] = nest.dims[signature.bundle].strides[name] * tiling.sizes[signature.bundle]
        elif outer:
            distances[name] = nest.dims[outer[-2:][0]].strides[name] * ceil_div(4 * CACHE_LINE, run)
        else:
            distances[name] = max(run, LEAST_AHEAD)
    return distances


def check_scratch(size: int, bytes_moved: int = 0) -> None:
    if size > max(MOST_SCRATCH, SCRATCH_PER_BYTE * bytes_moved):
        raise Declined("one window's span would not fit in scratch memory")


class ScratchLayout:
    """Named regions of a thread's scratch. The kernel finds each through the parameter `<name>.at`."""

    def __init__(self) -> None:
        self.bytes = 0
        self.parameters: dict[str, int] = {}

    def add(self, name: str, size: int, margin: int = 0) -> None:
        """The region starts on a cache line, and `margin` bytes on either side of it may be overrun."""
        start = self.bytes + round_up(margin, CACHE_LINE)
        self.parameters[f"{name}.at"] = start
        self.bytes = round_up(start + size + margin, CACHE_LINE)

    def add_stages(self, nest: Nest, names: Sequence[str], elements: int, rows: int) -> None:
        """Room for dense copies of `rows` runs of each named operand."""
        for name in names:
            pitch = elements * nest.dtypes[name].size
            self.parameters[f"{name}.pitch"] = pitch
            self.add(name, pitch * rows)
