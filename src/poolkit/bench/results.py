"""What a run measured, and its JSON form."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FLOORS = ("floor", "copy-cuda", "copy-opencl")


@dataclass(frozen=True)
class Timing:
    """One peer on one row. `status` is "ok", "skipped", "wrong" or "failed"; only "ok" has a time."""

    status: str
    # The fastest way that the peer has, or why there is no time.
    note: str = ""
    seconds: float | None = None
    least_seconds: float | None = None
    samples: int = 0
    peak_bytes: int | None = None
    moved_bytes: int | None = None
    launches: int | None = None  # of kernels on a device
    waits: int | None = None  # for the device


@dataclass
class Line:
    """One row in one layout and mode, with every peer's timing. The first peer is the one being judged."""

    section: str
    row: str
    layout: str
    mode: str
    timings: dict[str, Timing]

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.row, self.layout, self.mode if self.mode != "infer" else "")))

    @property
    def ours(self) -> float | None:
        return self.seconds(next(iter(self.timings)))

    @property
    def floor(self) -> float | None:
        return next(filter(None, map(self.seconds, FLOORS)), None)

    def seconds(self, peer: str) -> float | None:
        return self.timings[peer].seconds if peer in self.timings else None


@dataclass
class Results:
    machine: dict[str, Any]
    lines: list[Line] = field(default_factory=list)

    @property
    def sections(self) -> list[str]:
        return list(dict.fromkeys(line.section for line in self.lines))

    def section(self, *names: str) -> list[Line]:
        return [line for line in self.lines if line.section in names]

    def best_peer(self, line: Line) -> tuple[str, float] | None:
        """The fastest other library on this row, in any layout."""
        rivals = [
            (peer, timing.seconds)
            for other in self.section(line.section)
            if (other.row, other.mode) == (line.row, line.mode)
            for peer, timing in other.timings.items()
            if timing.seconds and is_rival(peer)
        ]
        return min(rivals, key=lambda rival: rival[1], default=None)

    def lead(self, line: Line) -> float | None:
        best = self.best_peer(line)
        return ratio(best[1], line.ours) if best else None

    def faults(self) -> list[tuple[Line, str, Timing]]:
        return [
            (line, peer, timing)
            for line in self.lines
            for peer, timing in line.timings.items()
            if timing.status in ("wrong", "failed")
        ]

    def save(self, path: Path) -> None:
        lines = ",\n".join(json.dumps(asdict(line)) for line in self.lines)
        path.write_text(f'{{"machine": {json.dumps(self.machine)},\n"lines": [\n{lines}\n]}}\n', "utf-8")

    @classmethod
    def load(cls, path: Path) -> Results:
        try:
            saved = json.loads(path.read_text("utf-8"))
            lines = [
                Line(**{**line, "timings": {peer: Timing(**t) for peer, t in line["timings"].items()}})
                for line in saved["lines"]
            ]
            return cls(saved["machine"], lines)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a results.json written by `poolkit bench` ({error})") from None


def is_rival(peer: str) -> bool:
    return not peer.startswith("poolkit") and peer not in FLOORS


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None
