"""From a public function's arguments to a problem, and from the problem to a result."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from marshal import dumps
from typing import Any, ParamSpec, cast

from numpy import ndarray

from poolkit.api.coercion import as_out
from poolkit.backends.base import plan_cache, remember
from poolkit.dispatch.key import MARSHAL_VERSION, is_exact, is_plain, split_arguments, split_by_layout
from poolkit.dispatch.plan import chosen_backend
from poolkit.dispatch.table_shortcuts import TableShortcuts
from poolkit.frameworks import HOST, LAYOUT_KEYS, OPERATIONS, Framework, framework_of, framework_of_type
from poolkit.spec.problem import Problem

P = ParamSpec("P")
_FIRST = operator.itemgetter(0)
_ABSENT = object()


@dataclass(slots=True)
class Call:
    """A checked call that has not run yet."""

    problem: Problem
    inputs: Sequence[Any]  # in the order of `problem.inputs`
    out: Any = None  # the array for the first output; required if `problem.updates`
    # From the outputs to what the caller gets. It is kept for later calls, so it must hold no array.
    present: Callable[[Sequence[Any]], Any] = _FIRST
    # For `vjp`: the operand behind each differentiable argument, by the argument's name. The first leads.
    operands: Mapping[str, str] = field(default_factory=dict)
    read_values: bool = False  # the problem depends on what an array holds, beyond its shape and type
    framework: Framework = HOST  # filled in from the arrays


class _Checks:
    """A function's argument checks. They cost more than a small kernel does, so checked calls are kept."""

    def __init__(self, describe: Callable[..., Call]) -> None:
        self._describe = describe
        self._checked_calls: dict[Hashable, tuple[Call, list[int], int | None]] = plan_cache()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        arrays, key = split_arguments(args, kwargs)
        try:
            checked = self._checked_calls.get(key)
        except TypeError:  # symbolic sizes have no hash
            key = checked = None
        if checked is not None:
            known, places, out_place = checked
            inputs, out = (
                [arrays[place] for place in places],
                None if out_place is None else arrays[out_place],
            )
            return Call(known.problem, inputs, out, known.present, known.operands, False, known.framework)
        call = self._check(args, kwargs)
        if key is not None and is_exact(args, kwargs) and (roles := _roles(call, arrays)):
            count = len(call.inputs)
            known = replace(call, inputs=(), out=None)
            remember(
                self._checked_calls, key, (known, roles[:count], None if call.out is None else roles[count])
            )
        return call

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        try:
            call = self._describe(*args, **kwargs)
            call.out = None if call.out is None else as_out(call.out)
            call.framework = framework_of((*call.inputs, call.out))
        except (ValueError, TypeError, IndexError) as error:
            name = self._describe.__name__
            if type(error) in (ValueError, TypeError, IndexError) and not str(error).startswith(name):
                error.args = (f"{name}: {error}",)
            raise
        return call


def _roles(call: Call, arrays: Sequence[Any]) -> list[int] | None:
    """Where each input and any `out` stand among the arrays that were passed, if later calls can rely on it.

    Each array must be used as it came, in one role that is beyond doubt.
    """
    places = {id(array): place for place, array in enumerate(arrays)}
    used = [*map(id, call.inputs), *([] if call.out is None else [id(call.out)])]
    if call.read_values or len(places) < len(arrays) or set(used) != set(places):
        return None
    return [places[each] for each in used]


def shortcut_for(call: Call, arrays: Sequence[Any]) -> Callable[..., Any] | None:
    """After a call on arrays with layout keys has succeeded: a function from such arrays to the result."""
    roles, kinds = _roles(call, arrays), {framework_of_type(type(array)) for array in arrays}  # type: ignore[arg-type]
    if not roles or len(kinds) > 1 or chosen_backend.get() not in (None, "cpu"):
        return None
    solve: Callable[..., Any] = cast(Any, call.framework).shortcut(call.problem, call.inputs, call.out)
    if roles == [*range(len(arrays))]:
        return solve
    arrange = operator.itemgetter(*roles)
    return lambda *arrays: solve(*arrange(arrays))


def _is_bare(result: Any, outputs: Sequence[Any]) -> bool:
    """Whether a result is what a shortcut gives: the only output, or a tuple of them all."""
    if len(outputs) == 1:
        return result is outputs[0]
    return type(result) is tuple and [*map(id, result)] == [*map(id, outputs)]


_checks: dict[Callable[..., Any], _Checks] = {}


def public(describe: Callable[P, Call]) -> Callable[P, Any]:
    """Make a public function from one that checks its arguments and describes the call."""
    name, checks, backend = describe.__name__, _Checks(describe), chosen_backend.get
    pools_windows = "where" in inspect.signature(describe).parameters
    shortcuts: dict[Hashable, Callable[..., Any]] = plan_cache()
    other_counts = TableShortcuts()

    @functools.wraps(describe)
    def operation(x: Any = _ABSENT, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(x)
        key: Hashable = None
        if (
            kind is not ndarray
            and "torch" in sys.modules
            and sys.modules["torch"].compiler.is_dynamo_compiling()
        ):
            from poolkit.frameworks.torch.dynamo import record

            return record(name, () if x is _ABSENT else (x, *args), kwargs)
        if pools_windows and (not kwargs or kwargs.get("where") is kwargs.get("out") is None):
            # One array, so in line: each further Python call would add a tenth to a tiny pooling.
            try:
                if layout := LAYOUT_KEYS[kind](x):
                    key = layout, backend(), dumps((args, kwargs), MARSHAL_VERSION)
            except (KeyError, ValueError):
                pass
            if shortcut := shortcuts.get(key):
                return shortcut(x)
            arrays, is_known = [x], key and all(map(is_plain, (*args, *kwargs.values())))
        else:
            arrays, key = split_by_layout((x, *args), kwargs)
            if shortcut := shortcuts.get(key):
                return shortcut(*arrays)
            if kind is ndarray and (result := other_counts.run((x, *args), kwargs)) is not None:
                return result
            is_known = key and is_exact(args, kwargs)
        call = checks(() if x is _ABSENT else (x, *args), kwargs)
        outputs = call.framework.run(call.problem, call.inputs, call.out)
        if kind is ndarray:
            other_counts.learn(call, (x, *args), kwargs)
        result = call.present(outputs)
        if is_known and _is_bare(result, outputs) and (shortcut := shortcut_for(call, arrays)):
            remember(shortcuts, key, shortcut)
        return result

    _checks[operation], OPERATIONS[name] = checks, operation
    return operation


def describe_call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Call:
    if not isinstance(op, Hashable) or op not in _checks:
        raise TypeError(f"op must be one of poolkit's functions, such as poolkit.max_pool, not {op!r}.")
    return _checks[op](args, kwargs)
