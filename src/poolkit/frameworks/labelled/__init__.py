"""Labelled arrays. A call runs on their bare arrays, and the labels are put back on its results."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from poolkit.system.critical import import_module

_KINDS = {
    ("xarray", "DataArray"): "xarray",
    ("xarray", "Dataset"): "xarray",
    ("pandas", "Series"): "pandas",
    ("pandas", "DataFrame"): "pandas",
}
_signature = functools.cache(inspect.signature)


def library_of(array: object) -> Any:
    """The module here that serves a labelled array, or None for anything else."""
    return _library_of_type(type(array))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _library_of_type(kind: type) -> Any:
    for base in kind.__mro__:
        if name := _KINDS.get((base.__module__.partition(".")[0], base.__name__)):
            return import_module(f"{__name__}.{name}")
    return None


def call_labelled(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a public function whose first argument is labelled. Its parameters say what kind it is."""
    signature = _signature(op)
    arguments = signature.bind(*args, **kwargs).arguments
    first = next(iter(signature.parameters))
    array = arguments.pop(first)
    library = library_of(array)
    if first == "x" and signature.parameters.keys() & {"window", "size"}:
        return library.pooled(op, array, arguments)
    if "axis" in signature.parameters and "rows" not in signature.parameters:
        return library.looked_up(op, array, arguments)
    raise TypeError(f"{first} is a labelled array, and its labels would be lost. Pass {library.BARE}.")


def each_result(function: Callable[..., Any], *results: Any) -> Any:
    """Apply a function to results alike, or to their values and then to their indices."""
    return tuple(map(function, *results)) if results and type(results[0]) is tuple else function(*results)
