"""An optimiser's rule as the last step of a scatter's row, while the summed gradient is still at hand."""

from __future__ import annotations

import functools
from collections.abc import Callable

from poolkit.backends.cpu.table.frame import Columns, Frame
from poolkit.backends.cpu.table.rows import sum_of_lanes
from poolkit.formulas.emitter import Value
from poolkit.formulas.table import TableSignature
from poolkit.formulas.update import RuleFormula


def update_row(
    frame: Frame, formula: TableSignature, target: Value, gradient: Callable[[Columns], Value]
) -> None:
    assert formula.rule
    k, per_row = frame.k, formula.rule.traits.per_row
    rule = RuleFormula(k, formula.rule, formula.result, frame.arguments(formula.argument_types))
    if per_row:
        squares = k.variable(k.constant(0, formula.type), frame.signature.lanes)
        for columns in frame.columns():
            g = gradient(columns)
            squares.set(squares.get() + frame.unless_repeated(columns, g * g, k.constant(0, g.type)))
        mean = sum_of_lanes(frame, squares.get()) / frame.width.to(formula.type)
        total, rate = rule.row_step(mean, lambda name: frame.scalar(name, target))
        k.store(frame.row("sum", target), total)
    for columns in frame.columns():
        g, read = gradient(columns), functools.cache(frame.reader({"target": target}, columns))
        for name, new in ({"out": rule.moved(g, rate, read)} if per_row else rule.step(g, read)).items():
            frame.store(name, target, columns, frame.unless_repeated(columns, new, read(name)))
