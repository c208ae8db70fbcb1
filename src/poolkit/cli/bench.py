"""Time poolkit beside the installed peers and the memory floor."""

from __future__ import annotations

import argparse
import importlib.util
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import poolkit as pk
from poolkit.cli import info
from poolkit.cli.values import names, positive

if TYPE_CHECKING:
    from poolkit.bench.results import Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="a section (see --list), default, extra or all")
    add("--rows", type=names, default=(), metavar="A,B", help="only rows whose names contain one of these")
    add("--peers", type=names, metavar="A,B", help="only these peers, such as floor,torch; or none")
    add("--layout", choices=("first", "last"), help="only channels-first or channels-last")
    add("--mode", choices=("infer", "train", "post"), help="only inference, or forward plus backward")
    add("--backend", choices=("cpu", "cuda", "opencl"), default="cpu")
    add("--threads", type=positive(int), help="for poolkit and every peer (default: poolkit's)")
    add("--scale", type=positive(float), default=1.0, help="multiply the data's size by this")
    add(
        "--seconds", type=positive(float), default=0.2, help="time spent on a row by each peer (default: 0.2)"
    )
    add("--rounds", type=positive(int), default=1, help="keep each peer's best of this many runs of a row")
    add("--patient", action="store_true", help="also run peers that need seconds for a large window")
    add("--list", action="store_true", help="show the chosen sections' rows and peers, and run nothing")
    add("--out", type=Path, default=Path("bench-results"), metavar="DIR", help="default: bench-results")
    add("--no-files", action="store_true", help="only print the tables")
    add("--redraw", type=Path, metavar="JSON", help="make the tables and charts of an earlier run")


def _save(results: Results, directory: Path) -> None:
    from poolkit.bench import report

    written = [directory / "results.json", directory / "results.md"]
    results.save(written[0])
    written[1].write_text(report.render(results, markdown=True), "utf-8")
    if importlib.util.find_spec("matplotlib"):
        from poolkit.bench import charts

        written += charts.draw(results, directory)
    else:
        print("No chart was drawn: install matplotlib, then use --redraw.", file=sys.stderr)
    print("\nWrote", ", ".join(map(str, written)))


def run(arguments: argparse.Namespace) -> int:
    from poolkit.bench import report, runner
    from poolkit.bench.peers import Options
    from poolkit.bench.results import Results, is_rival

    filters = arguments.sections, arguments.rows, arguments.peers, arguments.layout, arguments.mode
    chosen = runner.RowFilter(*filters, arguments.backend, arguments.scale).chosen()
    if arguments.list:
        for section in chosen:
            rows = dict.fromkeys(row.name for row in section.rows)
            print(f"{section.name}\n  peers: {' '.join(section.peers)}\n  rows: {' '.join(rows)}")
        return 0
    if not arguments.no_files:
        arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.redraw:
        results = Results.load(arguments.redraw)
    else:
        machine = info.machine(arguments.backend)
        machine |= {"command": shlex.join(["poolkit", *arguments.argv]), "scale": arguments.scale}
        options = Options(arguments.threads or pk.get_num_threads(), arguments.seconds, arguments.patient)
        results = runner.run(chosen, options, machine, arguments.rounds)
    print(report.render(results), end="")
    if not arguments.no_files:
        _save(results, arguments.out)
    return int(any(not is_rival(peer) for _, peer, _ in results.faults()))
