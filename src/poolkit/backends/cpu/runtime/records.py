"""What Python and the native runtime agree on. Records are arrays of 64-bit words."""

from __future__ import annotations

from enum import IntEnum

MAX_OPERANDS = 96
MAX_FRAME_WORDS = 2048

# The runtime's own statuses are the smallest there are, so they win over any kernel's.
INTERRUPTED = -(2**63)
OUT_OF_MEMORY = INTERRUPTED + 1


class JobField(IntEnum):
    """A job's record. Its parameters follow the last field."""

    KERNEL = 0
    TASKS = 1
    SCRATCH_BYTES = 2
    THREADS = 3  # as many as the work is worth
    MIN_CHUNK = 4  # tasks in one call of the kernel
    MAX_CHUNK = 5
    WAKES_WORKERS = 6
    PARAMETERS = 7


class ProgramField(IntEnum):
    """A program's record. Each step is a job's word count, a count of moves, the job's record, and the moves.

    A move (to, operand, slope, intercept) sets one word in a copy of the job's record, or among the kernel's
    operands, which follow it, to a linear function of one operand of the launch.
    """

    OPERANDS = 0  # that Python passes
    STACK_WORDS = 1  # of a block on the launcher's stack, which is the next operand
    RELEASES_GIL = 2
    STEPS = 3
    FIRST_STEP = 4


class SettingField(IntEnum):
    """The words of `@settings`, which Python fills in."""

    MAIN_THREAD = 0  # the only one that handles signals
    OPENMP_PARALLEL = 1  # the borrowed runtime's GOMP_parallel, or 0
    OPENMP_THREAD_NUMBER = 2
