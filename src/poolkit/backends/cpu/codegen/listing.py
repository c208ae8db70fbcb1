"""One LLVM function under construction: its blocks, value numbering, and loop-invariant code motion.

Generators can then ask for an address or a mask wherever they need it. Doing this here costs less compile
time than LLVM's passes for it, and shortens the text that LLVM must parse. Values here are their text:
`VectorEmitter` and the runtime's `ModuleBuilder` put types on them.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

ScopeKind = Literal["loop", "branch", "rare branch"]

_RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'
_NAME = re.compile(r"%v\d+")


@dataclass(eq=False)
class _Scope:
    kind: ScopeKind
    parent: _Scope | None
    depth: int
    lines: list[str] = field(default_factory=list)  # joined to the parent's when the scope ends
    known: dict[str, str] = field(default_factory=dict)  # names by instruction
    is_open: bool = True


class Listing:
    def __init__(self) -> None:
        self._entry: list[str] = []
        self._open = [_Scope("branch", None, 0)]
        self._homes: dict[str, _Scope] = {}
        self._exits: list[str] = []
        self._count = 0

    def text(self, head: str, result: object) -> str:
        body = (line if line.endswith(":") else f"  {line}" for line in (*self._entry, *self._open[0].lines))
        return "\n".join([f"define i64 {head} {{", "entry:", *body, f"  ret i64 {result}", "}"])

    def label(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def add(self, *lines: str) -> None:
        self._open[-1].lines += lines

    def define(self, instruction: str) -> str:
        """An instruction that must stay where it is, such as a load. Returns the name of its result."""
        return self._define(self._open[-1], instruction)

    def compute(self, instruction: str) -> str:
        """An instruction with no effect and no fault, which moves out of every loop that it can leave."""
        for scope in reversed(self._open):
            if instruction in scope.known:
                return scope.known[instruction]
        needed = max((self._depth(name) for name in _NAME.findall(instruction)), default=0)
        home = self._open[-1]
        for scope in reversed(self._open[needed + 1 :]):
            if scope.kind == "rare branch":
                break
            if scope.kind == "loop" and scope.parent:
                home = scope.parent
        home.known[instruction] = self._define(home, instruction)
        return home.known[instruction]

    @contextlib.contextmanager
    def scope(self, kind: ScopeKind) -> Iterator[None]:
        """Holds a loop or a branch, from the jump that enters it to the label that follows it."""
        scope = _Scope(kind, self._open[-1], len(self._open))
        self._open.append(scope)
        yield
        self._open.pop().is_open = False
        self._open[-1].lines += scope.lines

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Lines for the start of the function. They may use only constants and each other."""
        resumed, self._open = self._open, [_Scope("branch", None, 0, self._entry)]
        yield
        self._open = resumed

    def allocate(self, type_: str) -> str:
        with self.at_entry():
            return self.define(f"alloca {type_}")

    def jump(self, label: str, following: str) -> None:
        self.add(f"br label %{label}", f"{following}:")

    def fork(self, truth: object, yes: str, no: str, following: str, rarely: bool = False) -> None:
        self.add(f"br i1 {truth}, label %{yes}, label %{no}{_RARELY * rarely}", f"{following}:")

    @contextlib.contextmanager
    def when(self, truth: object, rarely: bool = False) -> Iterator[None]:
        then, done = map(self.label, ("then", "done"))
        with self.scope("rare branch" if rarely else "branch"):
            self.fork(truth, then, done, then, rarely)
            yield
            self.jump(done, done)

    @contextlib.contextmanager
    def forever(self) -> Iterator[None]:
        body, done = map(self.label, ("loop", "done"))
        self._exits.append(done)
        with self.scope("loop"):
            self.jump(body, body)
            yield
            self.jump(body, self._exits.pop())

    def break_if(self, truth: object) -> None:
        """Leave the innermost `forever`."""
        stay = self.label("stay")
        self.fork(truth, self._exits[-1], stay, stay)

    def leave(self, result: object) -> None:
        self.add(f"ret i64 {result}", f"{self.label('unreached')}:")

    def _define(self, scope: _Scope, instruction: str) -> str:
        name = self.label("%v")
        scope.lines.append(f"{name} = {instruction}")
        self._homes[name] = scope
        return name

    def _depth(self, name: str) -> int:
        scope = self._homes[name]
        while not scope.is_open and scope.parent:
            scope = scope.parent
        return scope.depth
