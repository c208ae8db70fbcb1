"""What makes a public function of one that checks its arguments and describes the call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

from numpy import ndarray

from poolkit.api.coercion import as_out
from poolkit.api.other_types import call_other, kind_of, plain_arguments
from poolkit.dispatch.call import Call, dispatch
from poolkit.dispatch.frameworks import framework_of
from poolkit.frameworks import OPERATIONS
from poolkit.frameworks.labelled import call_labelled, library_of
from poolkit.spec.footprint import Footprint

P = ParamSpec("P")
Complete = Callable[[tuple[Any, ...], dict[str, Any]], None]

_descriptions: dict[Callable[..., Any], Callable[..., Call]] = {}


def public(describe: Callable[P, Call], complete: Complete | None = None) -> Callable[P, Any]:
    """`complete(args, kwargs)` runs before the key is built, and may add to the keywords."""
    name = describe.__name__
    first = describe.__code__.co_varnames[0]

    def checked(*args: Any, **kwargs: Any) -> Any:
        """The `Call`. Labelled arrays, complex numbers and times always come here, and are answered."""
        try:
            if library_of(data := args[0] if args else kwargs.get(first)):
                return call_labelled(operation, args, kwargs)
            if kind_of(data):
                return call_other(operation, args, kwargs)
            call = describe(*args, **kwargs)
            call.out = None if call.out is None else as_out(call.out)
            call.bind = call.bind or framework_of(call.arrays).bind
        except (ValueError, TypeError, IndexError) as error:
            if type(error) in (ValueError, TypeError, IndexError) and not str(error).startswith(name):
                error.args = (f"{name}: {error}",)
            raise
        return call

    @functools.wraps(describe)
    def operation(*args: Any, **kwargs: Any) -> Any:
        is_numpy = args and type(args[0]) is ndarray
        if not is_numpy and "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from poolkit.frameworks.torch.dynamo import record

            return record(name, args, kwargs)
        if "footprint" in kwargs:
            freeze_footprint(kwargs)
        if complete:
            complete(args, kwargs)
        return dispatch(checked, args, kwargs)

    _descriptions[operation], OPERATIONS[name] = checked, operation
    return operation


def freeze_footprint(kwargs: dict[str, Any]) -> None:
    """A key holds an array's layout and not its contents, which a footprint's must be."""
    mask = kwargs["footprint"]
    if type(mask) is ndarray and mask.dtype.char == "?":
        kwargs["footprint"] = Footprint.of(mask)


def describe_call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Call:
    if not isinstance(op, Hashable) or op not in _descriptions:
        raise TypeError(f"op must be one of poolkit's functions, such as poolkit.max_pool, not {op!r}.")
    if library := library_of(data := args[0] if args else kwargs.get("x", kwargs.get("table"))):
        raise TypeError(f"vjp and explain take bare arrays, not labelled ones. Pass {library.BARE}.")
    if kind_of(data):
        return _descriptions[op](**plain_arguments(op, args, kwargs))
    return _descriptions[op](*args, **kwargs)
