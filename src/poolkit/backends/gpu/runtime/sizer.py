"""Turns a program's symbolic sizes and named constants into one Python function, which each launch calls."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

from poolkit.backends.gpu.codegen.emitter import bits_of
from poolkit.backends.gpu.codegen.symbolic import Symbolic, expression, identifier, magic_number
from poolkit.backends.gpu.program import Argument, GpuProgram

Grid = tuple[int, bytes]  # the blocks, and the kernel's arguments in a little-endian word of 8 bytes each
Sizes = tuple[Sequence[int], Sequence[Grid]]  # of a program's `temporaries` and of its `kernels`


def sizer(program: GpuProgram, names: Sequence[str]) -> Callable[..., Sizes]:
    """It takes the values of the problem's arguments, which have these names."""
    scope: dict[str, object] = {"bits_of": bits_of, "magic_number": magic_number}

    def held(value: object) -> str:
        scope[name := f"_{len(scope)}"] = value
        return name

    found: dict[str, str] = {}

    def once(text: str) -> str:
        """Kernels have most of their sizes in common. The source is written in the order that it runs."""
        if text in found:
            return found[text]
        return f"({found.setdefault(text, f'_size{len(found)}')} := {text})"

    def words(arguments: Sequence[Argument]) -> str:
        """Neighbours that never vary are packed now."""
        layout, parts, still = "<", list[str](), b""
        for ty, number, name in arguments:
            if isinstance(number, Symbolic):
                varying = number.expression
            elif name in names:
                varying = f"bits_of({identifier(name)}, {held(ty)})"
            else:
                still += bits_of(number, ty).to_bytes(8, "little")
                continue
            layout, parts, still = f"{layout}{len(still)}sQ", [*parts, held(still), once(varying)], b""
        pack = held(struct.Struct(f"{layout}{len(still)}s").pack)
        return f"{pack}({', '.join(parts)}, {held(still)})" if parts else held(still)

    temporaries = ", ".join(map(expression, program.temporaries.values()))
    grids = ", ".join(
        f"({once(expression(each.blocks))}, {words(each.arguments)})" for each in program.kernels
    )
    source = f"lambda {', '.join(map(identifier, names))}: ([{temporaries}], [{grids}])"
    return eval(source, scope)  # type: ignore[no-any-return]
