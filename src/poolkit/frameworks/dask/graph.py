"""Building task graphs that read any region of an array, whatever its chunks."""

from __future__ import annotations

import bisect
import itertools
import multiprocessing
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize
from numpy.typing import NDArray

from poolkit.backends.choice import chosen_backend, use_backend
from poolkit.backends.cpu.runtime import caller_limit
from poolkit.frameworks import host
from poolkit.spec.problem import Problem, Shape

Array = NDArray[Any]
Chunks = tuple[tuple[int, ...], ...]
Node = Any  # a task, or a reference to one

FAN_IN = 8  # partial results that one task merges


class Run(NamedTuple):
    """Positions along one axis. A step of 0 repeats the first."""

    start: int
    length: int
    step: int = 1


class Piece(NamedTuple):
    """What one chunk gives to a sequence of runs."""

    chunk: int
    inside: slice  # of the chunk
    place: slice  # in the runs, laid end to end; longer than `inside` if that is repeated


Region = Sequence[Sequence[Run]]  # runs for each axis


def runs_of(span: range) -> tuple[Run]:
    return (Run(span.start, len(span)),)


def spans(chunks: Sequence[int]) -> list[range]:
    """The positions in each chunk, leaving out empty ones unless there is nothing else."""
    ends = itertools.accumulate(chunks, initial=0)
    return [range(*pair) for pair in itertools.pairwise(ends) if pair[0] < pair[1]] or [range(0)]


def blocks(per_axis: Sequence[Sequence[Any]]) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """Each block's index, with its entry from every axis."""
    return zip(np.ndindex(*map(len, per_axis)), itertools.product(*per_axis), strict=True)


def chunk_ends(chunks: Chunks) -> list[list[int]]:
    """For each axis, 0 and then where each chunk stops."""
    return [list(itertools.accumulate(each, initial=0)) for each in chunks]


def pieces(runs: Sequence[Run], ends: Sequence[int]) -> list[Piece]:
    found, done = [], 0
    for position, left, step in runs:
        while left:
            chunk = bisect.bisect_right(ends, position) - 1
            first = position - ends[chunk]
            taken = min(left, {1: ends[chunk + 1] - position, -1: first + 1, 0: left}[step])
            stop = first + taken * step if step else first + 1
            inside = slice(first, None if stop < 0 else stop, step or 1)
            found.append(Piece(chunk, inside, slice(done, done + taken)))
            position, left, done = position + taken * step, left - taken, done + taken
    return found


def auto_chunks(shape: Shape, itemsize: int, fixed: Mapping[int, Any]) -> Chunks:
    """Dask's usual chunk size, with some axes decided already."""
    asked = tuple(fixed.get(axis, "auto" if all(shape) else -1) for axis in range(len(shape)))
    chunks: Chunks = da.core.normalize_chunks(asked, shape, dtype=np.dtype(f"V{itemsize}"))
    return chunks


def as_dask(array: Any) -> Any:
    if isinstance(array, da.Array):
        return array
    compact = array[(..., *(slice(None if stride else 1) for stride in array.strides))]
    chunked = da.from_array(compact, auto_chunks(compact.shape, array.itemsize, {}), name=False)
    if compact.shape == array.shape:
        return chunked
    kept = {axis: chunked.chunks[axis] for axis, size in enumerate(compact.shape) if size > 1}
    return da.broadcast_to(chunked, array.shape, auto_chunks(array.shape, array.itemsize, kept))


class Graph:
    """The tasks of one call. `known` has the inputs that came as NumPy arrays, and so can be read at once."""

    def __init__(
        self, problem: Problem, arrays: Iterable[Any], wish: Chunks | None, known: Mapping[str, Array]
    ) -> None:
        self.known = known
        self._sources: dict[str, Any] = {}
        self._ends: dict[str, list[list[int]]] = {}
        self._backend = chosen_backend.get() or "cpu"
        # The sizes that Dask picks shape the graph too.
        names = [array.name for array in arrays]
        self._token = tokenize(repr(problem), names, wish, self._backend, dask.config.get("array.chunk-size"))
        self._tasks: dict[Any, Task] = {}
        self._cuts: dict[Any, Node] = {}

    def add(self, function: Callable[..., Any], *arguments: Any) -> Node:
        """A task. Only nodes and `List`s of nodes are replaced by their values."""
        key = (f"{function.__name__.strip('_')}-{self._token}", len(self._tasks))
        self._tasks[key] = Task(key, _work, self._backend, function, *arguments)
        return TaskRef(key)

    def read(self, array: Any, region: Region) -> Node:
        """A region as one NumPy array. Chunks are cut where they lie, so that only the region travels."""
        if array.name not in self._sources:
            self._sources[array.name], self._ends[array.name] = array, chunk_ends(array.chunks)
        shape = tuple(sum(run.length for run in runs) for runs in region)
        parts = list(itertools.product(*map(pieces, region, self._ends[array.name])))
        nodes = [self._cut(array, part) for part in parts]
        places = tuple(tuple(piece.place for piece in part) for part in parts)
        return Task(None, _assemble, shape, array.dtype, places, List(*nodes))

    def merged(self, merge: Callable[..., Any], argument: Any, nodes: Sequence[Node]) -> Node:
        """A tree of `merge(argument, values)`, so that no worker holds many partial results at once."""
        while len(nodes) > 1:
            groups = (nodes[first : first + FAN_IN] for first in range(0, len(nodes), FAN_IN))
            nodes = [self.add(merge, argument, List(*group)) for group in groups]
        return nodes[0]

    def arrays(self, results: Mapping[Any, Node], layouts: Sequence[tuple[Chunks, Any]]) -> list[Any]:
        """An array for each pair of chunks and dtype. Each block's node gives a list with an entry for each.

        An array that has one block along an axis takes it from the first node along it.
        """
        work = f"poolkit-{self._token}"
        shared = HighLevelGraph.from_collections(work, self._tasks, list(self._sources.values()))
        arrays = []
        for number, (chunks, dtype) in enumerate(layouts):
            name = f"poolkit-output{number}-{self._token}"
            layer: dict[Any, Task] = {
                (name, *index): Task((name, *index), operator.getitem, results[index], number)
                for index in np.ndindex(*map(len, chunks))
            }
            graph = HighLevelGraph({**shared.layers, name: layer}, {**shared.dependencies, name: {work}})
            arrays.append(da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype)))
        return arrays

    def _cut(self, array: Any, part: Sequence[Piece]) -> Node:
        key = (array.name, *(piece.chunk for piece in part))
        inside = tuple(piece.inside for piece in part)
        sizes = (chunks[piece.chunk] for chunks, piece in zip(array.chunks, part, strict=True))
        if inside == tuple(slice(0, size, 1) for size in sizes):
            return TaskRef(key)
        name = (key, *((each.start, each.stop, each.step) for each in inside))
        if name not in self._cuts:
            self._cuts[name] = self.add(cut, TaskRef(key), inside)
        return self._cuts[name]


def solve(problem: Problem, inputs: Mapping[str, Array], out: Array | None = None) -> dict[str, Array]:
    """A problem's outputs by name. `inputs` may hold more than it needs."""
    outputs = host.solve(problem, [inputs[name] for name in problem.inputs], out)
    return dict(zip(problem.outputs, outputs, strict=True))


def named(nodes: Mapping[str, Node]) -> Node:
    """Nodes as a dict of their values."""
    return Task(None, _as_dict, tuple(nodes), List(*nodes.values()))


def check_chunk(chunk: Any, name: str = "a Dask array", *, is_meta: bool = False) -> None:
    """Refuse a chunk that is more than its numbers. Tasks ask too, since `meta` is only a claim."""
    kind = type(chunk)
    if kind is np.ndarray:
        return
    described = f"{name} has chunks of {kind.__module__.partition('.')[0]}.{kind.__name__}"
    unit = getattr(chunk, "unit", getattr(chunk, "units", None))
    if unit is not None and not isinstance(unit, str):
        raise TypeError(f"{described}, whose unit '{unit}' would be lost. Pass bare numbers in one unit.")
    if not isinstance(chunk, np.ndarray | np.generic | int | float):
        raise TypeError(f"{described}. Convert them to dense NumPy arrays, with map_blocks.")
    if hasattr(chunk, "mask") and (is_meta or np.any(chunk.mask)):
        raise TypeError(
            f"{described}, and the mask would be lost. Pass dask.array.ma.filled(array, value). "
            "To pool it, declare the mask, with dask.array.ma.masked_array(array)."
        )


def cut(block: Array, inside: tuple[slice, ...]) -> Array:
    check_chunk(block)
    view = block[inside]
    return view.copy("K") if 2 * view.size < block.size else view  # a view would keep the whole block alive


def _as_dict(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _assemble(shape: Shape, dtype: Any, places: Sequence[tuple[slice, ...]], parts: Sequence[Array]) -> Array:
    for part in parts:
        check_chunk(part)
    if len(parts) == 1 and np.shape(parts[0]) == shape:
        return np.asarray(parts[0], dtype)
    whole = np.empty_like(max(parts, key=np.size), dtype, shape=shape) if parts else np.empty(shape, dtype)
    for place, part in zip(places, parts, strict=True):
        whole[place] = part
    return whole


def _work(backend: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Dask gives every core a task of its own, so kernels take one thread, unless it runs tasks in turn."""
    with use_backend(backend):
        if threading.current_thread() is threading.main_thread() and not multiprocessing.parent_process():
            return function(*arguments)
        with caller_limit(1):
            return function(*arguments)
