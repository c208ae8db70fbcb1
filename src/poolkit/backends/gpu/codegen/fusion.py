"""Horizontal fusion: neighbouring launches that do not depend on each other share one grid, block by block.

A launch costs microseconds on the host and on the device, which is more than a small kernel runs for.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from poolkit.backends.gpu.codegen.builder import MOST_BLOCKS
from poolkit.backends.gpu.program import Argument, GpuProgram, GridLaunch
from poolkit.formulas.emitter import U32

SEPARATOR = "_and_"  # between the names of the parts


def fused(program: GpuProgram) -> GpuProgram:
    check, groups = program.check, list[list[GridLaunch]]()
    for launch in program.launches:
        if groups and _can_join(groups[-1], launch):
            groups[-1].append(launch)
        else:
            groups.append([launch])
    if check and groups and _can_join(groups[0], check.launch):
        # While the host wakes from its wait, the device should have a later launch to go on with.
        is_apart = check.waits and len(groups) == 1
        if not (is_apart or any(map(program.is_held, groups[0]))):
            check = replace(check, launch=_side_by_side([*groups.pop(0), check.launch]))
    return replace(program, check=check, launches=[*map(_side_by_side, groups)])


def _can_join(group: Sequence[GridLaunch], launch: GridLaunch) -> bool:
    return sum(each.blocks for each in (*group, launch)) <= MOST_BLOCKS and all(
        each.threads == launch.threads
        and not (each.shared and launch.shared)
        and each.written.isdisjoint(launch.buffers)
        and launch.written.isdisjoint(each.buffers)
        for each in group
    )


def _side_by_side(group: Sequence[GridLaunch]) -> GridLaunch:
    """Any part with shared memory gets the first blocks, and its barriers stay outside every branch."""
    whole, *others = sorted(group, key=lambda launch: not launch.shared)
    for part in others:
        whole = _followed_by(whole, part)
    return whole


def _followed_by(whole: GridLaunch, part: GridLaunch) -> GridLaunch:
    first, prefix = len(whole.arguments) + 1, f"p{len(whole.parameters)}_"
    names = {f"n{place}": f"n{first + place}" for place in range(len(part.arguments))}
    names |= {name: prefix + name for name, _ in part.parameters} | {"BLOCK": f"(BLOCK - n{first - 1})"}
    body = textwrap.indent(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), part.body), "    ")
    return replace(
        whole,
        name=f"{whole.name}{SEPARATOR}{part.name}",
        blocks=whole.blocks + part.blocks,
        buffers=whole.buffers + part.buffers,
        parameters=(*whole.parameters, *(each._replace(name=names[each.name]) for each in part.parameters)),
        arguments=(*whole.arguments, Argument(U32, whole.blocks), *part.arguments),
        body=f"    if (BLOCK >= n{first - 1}) {{\n{body}\n        return;\n    }}\n{whole.body}",
        roomy=whole.roomy or part.roomy,
    )
