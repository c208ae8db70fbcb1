"""Runs kernels with all their memory against inaccessible pages, so that one stray byte ends the process.

This works at the launch, so it covers every kernel and every operand: results, temporaries, parameters and
scratch as well as the caller's arrays.
"""

import contextlib
import ctypes
import itertools
import mmap
import random
from unittest import mock

import numpy as np

from poolkit.arrays import recycling
from poolkit.backends.cpu import program
from poolkit.backends.cpu.runtime.records import JobField
from poolkit.dispatch.cache import forget_plans

try:
    from numpy.lib.array_utils import byte_bounds
except ImportError:  # NumPy 1
    from numpy import byte_bounds

_GUARD_BYTES = 1 << 24  # so that a stray row or plane lands on it too
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)
_libc = ctypes.CDLL(None)


class Fenced:
    """Memory between two guards."""

    def __init__(self, size):
        self.size = -(-max(size, 1 << 20) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._mapping = mmap.mmap(-1, self.size + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping)) + _GUARD_BYTES
        for guard in (self.start - _GUARD_BYTES, self.start + self.size):
            assert _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(_GUARD_BYTES), 0) == 0


class Guards:
    """`side` is "front", "back", or None for ordinary launches."""

    def __init__(self):
        self.side = None
        self.launches = 0
        self.temporaries = {}  # of the last program
        self._poison = 0x7B
        self._fences = {}
        self._cuts = random.Random(0)

    @contextlib.contextmanager
    def installed(self):
        assemble, allocate = program.link, recycling.empty

        def guarded(arguments, arrays, *steps):
            plain = assemble(arguments, arrays, *steps)
            return plain._replace(
                launch=lambda *operands: (
                    self._interpret(arguments, steps, operands) if self.side else plain.launch(*operands)
                )
            )

        def poisoned(*layout):
            result = allocate(*layout)
            ctypes.memset(result.ctypes.data, self._poison, result.nbytes)
            return result

        forget_plans()
        with (
            mock.patch.object(program, "link", guarded),
            mock.patch.multiple(recycling, empty=poisoned, ALIGNED_FROM=1),  # or tiny results bypass it
        ):
            yield self
        forget_plans()

    def use(self, side):
        """Each side has its own poison, so a byte that no kernel writes differs between them."""
        self.side, self._poison = side, {"front": 0x5A, "back": 0xC3, None: 0x7B}[side]

    def _place(self, slot, size, alignment=1):
        if slot not in self._fences or self._fences[slot].size < size:
            self._fences[slot] = Fenced(size)
        fence = self._fences[slot]
        return (
            fence.start
            if self.side == "front"
            else (fence.start + fence.size - size) // alignment * alignment
        )

    def _copy_in(self, slot, content):
        address = self._place(slot, len(content))
        ctypes.memmove(address, content, len(content))
        return address

    def _interpret(self, planned, steps, operands):
        """As the native interpreter does, but with each temporary apart."""
        given, arrays, temporaries = dict(zip(planned, operands, strict=False)), operands[len(planned) :], {}

        self.temporaries = temporaries

        def current(word):
            if not isinstance(word, program.Varying):
                return word
            change = program.as_word(given[word.argument]) - program.as_word(planned[word.argument])
            return program.as_word(word + word.slope * change)

        def operand(each):
            if isinstance(each, program.Constant):
                return np.frombuffer(each.data, np.uint8)
            if isinstance(each, program.Temporary) and each not in temporaries:
                temporaries[each] = recycling.empty((each.bytes,), np.uint8)
            return arrays[each] if isinstance(each, int) else temporaries.get(each)

        for step in steps:
            record = np.array([*map(current, step.job.record())], np.int64)
            if status := self._launch(record, [*map(operand, step.operands)]):
                return status
        return 0

    def _launch(self, record, operands):
        self.launches += 1
        arrays = {i: operand for i, operand in enumerate(operands) if isinstance(operand, np.ndarray)}
        words = [0 if i in arrays or operand is None else int(operand) for i, operand in enumerate(operands)]
        moved = []
        for slot, (low, high, members) in enumerate(_spans(arrays)):
            before = ctypes.string_at(low, high - low)
            address = self._copy_in(slot, before)
            moved.append((low, address, before, any(arrays[i].flags.writeable for i in members)))
            for i in members:
                words[i] = arrays[i].ctypes.data - low + address

        status = self._run(record, np.array([word % 2**64 for word in words], np.uint64))
        for home, address, before, is_writable in moved:
            if (after := ctypes.string_at(address, len(before))) != before:
                assert is_writable, "a kernel wrote to a read-only operand"
                ctypes.memmove(home, after, len(after))
        return status

    def _run(self, record, words):
        """The tasks in random ranges and random order, as some number of threads might take them."""
        operands = self._copy_in("operands", words.tobytes())
        parameters = self._copy_in("parameters", record[JobField.PARAMETERS :].tobytes())
        kernel, tasks, scratch_bytes = record[
            [JobField.KERNEL, JobField.TASKS, JobField.SCRATCH_BYTES]
        ].tolist()
        scratch = self._place("scratch", scratch_bytes, alignment=64)
        cuts = sorted({0, tasks, *(self._cuts.randint(0, tasks) for _ in range(self._cuts.randrange(4)))})
        ranges = list(itertools.pairwise(cuts))
        self._cuts.shuffle(ranges)
        statuses = []
        for begin, end in ranges:
            ctypes.memset(scratch, self._poison, scratch_bytes)
            statuses.append(_KERNEL(kernel)(operands, parameters, begin, end, scratch))
        return min(filter(None, statuses), default=0)


def _spans(arrays):
    """The stretches of memory that the arrays cover, each with its arrays; overlapping ones share one."""
    spans = []
    for (low, high), i in sorted(
        (byte_bounds(a) if a.size else (a.ctypes.data,) * 2, i) for i, a in arrays.items()
    ):
        if spans and low < spans[-1][1] and low < high:
            spans[-1] = (spans[-1][0], max(high, spans[-1][1]), [*spans[-1][2], i])
        else:
            spans.append((low, high, [i]))
    return spans
