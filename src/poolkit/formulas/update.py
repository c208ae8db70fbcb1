"""The optimisers' rules, which `spec.update` states, for one element or vector of a row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import Emitter, Value
from poolkit.spec.dtypes import DType
from poolkit.spec.update import Rule

if TYPE_CHECKING:
    from poolkit.formulas.table import Arguments, Reader


@dataclass(frozen=True)
class RuleFormula:
    """`read` gives an operand at the row as it was stored. Results are ready to store, by operand."""

    k: Emitter
    rule: Rule
    table: DType
    arguments: Arguments

    def step(self, g: Value, read: Reader) -> dict[str, Value]:
        """Under a rule that treats each element by itself."""
        k, rule = self.k, self.rule
        state = {name: widen(k, read(name), rule.state, g.type) for name in rule.traits.state}
        if rule.name == "sgd":
            direction = g
        elif rule.name == "adagrad":
            state["sum"] += g * g
            direction = g / self._root(state["sum"])
        elif rule.name == "adam":
            state["exp_avg"] += (g - state["exp_avg"]) * self.arguments["decay1"]
            state["exp_avg_sq"] += (g * g - state["exp_avg_sq"]) * self.arguments["decay2"]
            direction = state["exp_avg"] / self._root(state["exp_avg_sq"])
        else:
            raise NotImplementedError(f"no formula takes {rule.name!r} an element at a time")
        stored = {name: narrow(k, value, rule.state) for name, value in state.items()}
        return stored | {"out": self.moved(direction, self._rate(g, read), read)}

    def row_step(self, mean_square: Value, read: Reader) -> tuple[Value, Value]:
        """Under row-wise Adagrad: the row's new "sum", and the rate at which it then moves along g."""
        total = widen(self.k, read("sum"), self.rule.state, mean_square.type) + mean_square
        return narrow(self.k, total, self.rule.state), self._rate(total, read) / self._root(total)

    def moved(self, direction: Value, rate: Value, read: Reader) -> Value:
        old = widen(self.k, read("out"), self.table, direction.type)
        return narrow(self.k, old - rate * direction, self.table)

    def _root(self, squares: Value) -> Value:
        return self.k.call("sqrt", squares) + self.arguments["eps"]

    def _rate(self, like: Value, read: Reader) -> Value:
        if self.rule.rate is None:
            return self.arguments["lr"]
        return widen(self.k, read("rate"), self.rule.rate, like.type)
