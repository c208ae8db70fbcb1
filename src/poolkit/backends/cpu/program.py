"""Several jobs in a row, kept as data so that native callers (XLA) can run them without Python."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from poolkit.arrays import recycling

if TYPE_CHECKING:
    from poolkit.backends.cpu.runtime import Job

_BYTE = np.dtype(np.uint8)
FINISHED = 1 << 30  # the status of a step that has done all the work, so that the rest are left out


@dataclass(frozen=True)
class Temporary:
    """Uninitialised memory that lasts for one run. Steps that name the same one share it."""

    name: str
    bytes: int


@dataclass(frozen=True)
class ArgumentSlot:
    """An integer that a job receives in place of an address: the one at this position of
    `Program.arguments`.
    """

    position: int


@dataclass(frozen=True)
class JobStep:
    """One launch. A plain integer operand is a position among the problem's inputs and outputs."""

    job: Job
    operands: Sequence[int | Temporary | ArgumentSlot | None]


# Turns a non-zero status into an exception, given the status and the problem's arrays.
Report = Callable[..., NoReturn]


def _report_status(status: int, *arrays: Any) -> NoReturn:
    raise RuntimeError(f"a poolkit kernel stopped with status {status}")


class Program:
    """Steps that run in order and stop at the first non-zero status. Call it with the problem's arrays."""

    def __init__(
        self, *steps: JobStep, arguments: Sequence[int] = (), report: Report = _report_status
    ) -> None:
        self.steps, self.arguments, self.report = steps, arguments, report
        operands = (operand for step in steps for operand in step.operands)
        self.temporaries = tuple(dict.fromkeys(each for each in operands if isinstance(each, Temporary)))
        # Negative positions, so that a run needs only one list: the arrays, then everything else.
        others = (None, *map(ArgumentSlot, range(len(arguments))), *self.temporaries)
        places = {each: place - len(others) for place, each in enumerate(others)}
        self._launches = []
        waiting = dict.fromkeys(self.temporaries, True)  # each is made for the first step that names it
        for step in steps:
            pick = _picker([each if isinstance(each, int) else places[each] for each in step.operands])
            named = (
                each for each in step.operands if isinstance(each, Temporary) and waiting.pop(each, False)
            )
            self._launches.append((step.job.launch, pick, [(places[each], each.bytes) for each in named]))

    def given(self, arguments: Sequence[int], report: Report = _report_status) -> Program:
        """The same steps, with other values for the runtime arguments."""
        program = object.__new__(Program)
        vars(program).update(vars(self), arguments=arguments, report=report)
        return program

    def __call__(self, *arrays: Any) -> None:
        if status := self.attempt(*arrays):
            self.report(status, *arrays)

    def attempt(self, *arrays: Any) -> int:
        """Run, and return the status. Addresses will do for the arrays."""
        values = [*arrays, None, *self.arguments, *self.temporaries]
        for launch, pick, new_temporaries in self._launches:
            for place, size in new_temporaries:
                values[place] = recycling.empty((size,), _BYTE)
            if status := launch(*pick(values)):
                return 0 if status == FINISHED else status
        return 0


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A loop in Python would take longer than a tiny kernel does."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[position] for position in positions]
