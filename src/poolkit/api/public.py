"""What makes a public function of one that checks its arguments and describes the call."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

from numpy import ndarray

from poolkit.api.coercion import as_out
from poolkit.api.other_types import call_other, kind_of, plain_arguments
from poolkit.dispatch.call import Call, dispatch
from poolkit.dispatch.entry import Function, with_vectorcall
from poolkit.dispatch.frameworks import framework_of
from poolkit.frameworks import OPERATIONS
from poolkit.frameworks.labelled import call_labelled, library_of
from poolkit.spec.footprint import Footprint

P = ParamSpec("P")
Complete = Callable[[tuple[Any, ...], dict[str, Any]], None]


class Operation(Function):
    """A public function. `complete(args, kwargs)` runs before the key is built, and may add keywords."""

    __name__: str
    describe: Callable[..., Call]
    __wrapped__: Callable[..., Call]

    def __init__(self, describe: Callable[..., Call], complete: Complete | None) -> None:
        super().__init__(self._checked)
        functools.update_wrapper(self, describe)
        self._complete, self._first = complete, describe.__code__.co_varnames[0]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)  # `getfullargspec` would not look there

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is ndarray:
            if not self.is_native:
                self.go_native()
        elif "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from poolkit.frameworks.torch.dynamo import record

            return record(self.__name__, args, kwargs)
        if "footprint" in kwargs:
            freeze_footprint(kwargs)
        if self._complete:
            self._complete(args, kwargs)
        return dispatch(self.describe, args, kwargs)

    def _checked(self, /, *args: Any, **kwargs: Any) -> Any:
        """The `Call`. Labelled arrays, complex numbers and times always come here, and are answered."""
        try:
            if library_of(data := args[0] if args else kwargs.get(self._first)):
                return call_labelled(self, args, kwargs)
            if kind_of(data):
                return call_other(self, args, kwargs)
            call = self.__wrapped__(*args, **kwargs)
            call.out = None if call.out is None else as_out(call.out)
            call.bind = call.bind or framework_of(call.arrays).bind
        except (ValueError, TypeError, IndexError) as error:
            if type(error) in (ValueError, TypeError, IndexError) and not str(error).startswith(
                self.__name__
            ):
                error.args = (f"{self.__name__}: {error}",)
            raise
        return call


_Entered = with_vectorcall(Operation)


def public(describe: Callable[P, Call], complete: Complete | None = None) -> Callable[P, Any]:
    OPERATIONS[describe.__name__] = operation = _Entered(describe, complete)
    return operation  # type: ignore[no-any-return]


def freeze_footprint(kwargs: dict[str, Any]) -> None:
    """A key holds an array's layout and not its contents, which a footprint's must be."""
    mask = kwargs["footprint"]
    if type(mask) is ndarray and mask.dtype.char == "?":
        kwargs["footprint"] = Footprint.of(mask)


def describe_call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Call:
    if not isinstance(op, Operation):
        raise TypeError(f"op must be one of poolkit's functions, such as poolkit.max_pool, not {op!r}.")
    if library := library_of(data := args[0] if args else kwargs.get("x", kwargs.get("table"))):
        raise TypeError(f"vjp and explain take bare arrays, not labelled ones. Pass {library.BARE}.")
    if kind_of(data):
        return op.describe(**plain_arguments(op, args, kwargs))
    return op.describe(*args, **kwargs)
