"""The gradient of a gather-scatter's weights: a team of threads takes the inner product along each link."""

from __future__ import annotations

import math
from dataclasses import replace

from poolkit.backends.gpu.codegen.blocks import merge_team
from poolkit.backends.gpu.codegen.emitter import StateVariable
from poolkit.backends.gpu.program import MOST_LANES, GpuProgram, Setting
from poolkit.backends.gpu.table.check import link_check
from poolkit.backends.gpu.table.operands import TableOperands
from poolkit.formulas.convert import narrow
from poolkit.formulas.emitter import Value
from poolkit.formulas.table import Product
from poolkit.spec.sizes import ceil_div, power_of_two_at_most
from poolkit.spec.table import Dot

VECTORS_PER_THREAD = 4
PIECE_VECTORS = 256  # the most that a thread adds one after another


def _heads_as_batch(dot: Dot, setting: Setting) -> tuple[Dot, Setting]:
    """The same products in the same memory, with each head as an item that shares the ids."""
    index_map, count = dot.index_map, dot.index_map.head_axes
    strides = {}
    for name, (shape, _) in {**dot.inputs, **dot.outputs}.items():
        steps = [step * (size > 1) for size, step in zip(shape, setting.strides[name], strict=True)]
        first = len(steps) - (count if name == "out" else len(index_map.inner))
        heads = [0 if name in index_map.inputs else steps.pop(first) for _ in range(count)]
        strides[name] = (*heads, *steps)
    items = replace(
        index_map, batch=index_map.heads + index_map.batch, inner=index_map.inner[count:], head_axes=0
    )
    return replace(dot, index_map=items), replace(setting, strides=strides)


def inner_products(program: GpuProgram, dot: Dot, setting: Setting) -> None:
    table = TableOperands(dot, setting, "x")
    program.check = link_check(table)
    if dot.index_map.head_axes:
        table = TableOperands(*_heads_as_batch(dot, setting), "x")
    if not table.total:
        return
    table.number_bags(program, "source")
    table.number_bags(program, "target")
    lanes = table.lanes(["x", "y"], MOST_LANES)
    width, threads = math.prod(table.vectors(lanes)), setting.limits.threads
    team = min(power_of_two_at_most(width // VECTORS_PER_THREAD), threads)

    site = table.kernel("inner_product")  # "dot" is one of OpenCL's own functions
    k, product = site.k, Product.of(dot)
    arguments = k.arguments(product.arguments(dot), product.argument_types)
    member, total = k.thread & team - 1, k.size(table.total)
    item = k.block_number * (threads // team) + (k.thread >> team.bit_length() - 1).to(k.index)
    place = site.link(k.minimum(item, total - 1))  # spare threads must still reach the barriers
    source, exists = site.row("source", place, True)
    target, exists = site.row("target", place, exists)
    rows = {"source": source, "target": target}
    per_row = [each.name for each in dot.factors if each.per_row]
    factor = product.factor(k, arguments, site.read(per_row, place, rows, exists)[0].__getitem__)

    def inner_product(begin: Value, end: Value, span: int) -> Value:
        """Of every `team`-th vector, among at most `span`. A long row is added in pieces of pieces."""
        running, step = k.variable(k.constant(0, product.type)), team
        while step * PIECE_VECTORS < span:
            step *= PIECE_VECTORS
        with k.loop(begin, end, step, unroll=VECTORS_PER_THREAD if step == team else 1) as vector:
            if step == team:
                site.take_columns(vector, 1, lanes)
                loaded = site.read(dot.sides, place, rows, True)
                first, *others = (product.term(k, lane.__getitem__, place.number) for lane in loaded)
                part = sum(others, first)
            else:
                part = inner_product(vector, vector + k.minimum(end - vector, step), step)
            running.set(running.get() + part)
        return running.get()

    running = StateVariable(k, [k.constant(0, product.type)])
    with k.when(exists):
        running.set([inner_product(member.to(k.index), k.size(width), width)])
    merge_team(k, [running], lambda a, b: (a[0] + b[0],), member, team, 1)

    (value,) = running.get()
    value = k.where(exists, value if factor is None else value * factor, 0)
    site.view("out", writable=True)
    site.pointer("out", place, k.fixed(0)).store(
        narrow(k, value, dot.result), when=(item < total) & member.eq(0)
    )
    program.launches.append(k.launch(ceil_div(table.total, threads // team)))
    program.schedule = {"lanes": lanes, "team": team}
