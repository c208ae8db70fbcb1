"""The `poolkit` command."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import poolkit
from poolkit.cli import bench, demo, export, info, pool

_COMMANDS = (demo, pool, bench, info, export)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="poolkit", description=poolkit.__doc__)
    parser.add_argument("--version", action="version", version=f"poolkit {poolkit.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


class _Terminated(BaseException):
    """Holds the number of the signal."""


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the command as Ctrl-C does, so that its files and workers go."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if is_main and hasattr(signal, name)]
    numbers = [each for each in numbers if signal.getsignal(each) == signal.SIG_DFL]  # as not under nohup

    def handle(handler: Any) -> None:
        for number in numbers:
            signal.signal(number, handler)

    def terminate(number: int, _: object) -> None:
        handle(signal.SIG_IGN)  # a second one must not cut the cleaning short
        raise _Terminated(number)

    handle(terminate)
    try:
        yield
    finally:
        handle(signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A failure prints one line and gives status 1; POOLKIT_DEBUG=1 shows its traceback."""
    argv = sys.argv[1:] if argv is None else argv
    arguments = _parser().parse_args(argv)
    arguments.argv = argv
    try:
        with _unwinding_on_signals():
            return int(arguments.run(arguments) or 0)
    except _Terminated as signalled:
        print("poolkit: terminated", file=sys.stderr)
        return 128 + int(signalled.args[0])
    except KeyboardInterrupt:
        print("poolkit: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("POOLKIT_DEBUG"):
            raise
        print("poolkit:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
        return 1
