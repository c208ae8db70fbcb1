"""Keys that are equal for two calls only if their argument checks must come out the same.

Python's own equality will not do: 2 equals 2.0, which is no window, and 0.0 equals -0.0, which is another
fill. `marshal` tells them apart, takes lists, and is as quick as hashing the same values.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from marshal import dumps
from typing import Any

import numpy as np

from poolkit.dispatch.plan import chosen_backend
from poolkit.frameworks import LAYOUT_KEYS, framework_of_type

MARSHAL_VERSION = 2  # the last that writes equal values alike whether or not they are one object
_SCALARS = frozenset({int, float, bool, str, type(None)})
_PLAIN = _SCALARS | {tuple, list}
_LONGEST = 32  # a longer list is data, not a setting


def split_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Hashable | None]:
    """The arrays among the arguments, and a key; None if some argument is neither an array nor plain."""
    arrays: list[Any] = []
    settings: list[Any] = [*kwargs]
    key: list[Any] = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if (kind := type(value)) in _PLAIN:
            settings.append(value)
            continue
        settings.append(...)  # marshal would copy an array
        if _is_array_type(kind):  # type: ignore[arg-type]
            arrays.append(value)
            key += kind, value.shape, value.dtype
        elif isinstance(value, type) or kind.__name__.lower().endswith("dtype"):
            key += kind, value
        else:
            return arrays, None
    try:
        return arrays, (dumps(settings, MARSHAL_VERSION), *key)
    except ValueError:
        return arrays, None


def split_by_layout(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Hashable | None]:
    """As `split_arguments`, with a key that settles the kernel too; None if some array has no shortcuts."""
    arrays, layouts = [], []
    settings: list[Any] = [*kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        if (kind := type(value)) in _PLAIN:
            settings.append(value)
        elif kind in LAYOUT_KEYS and (layout := LAYOUT_KEYS[kind](value)):
            settings.append(...)
            arrays.append(value)
            layouts.append(layout)
        else:
            return arrays, None
    try:
        return arrays, (dumps(settings, MARSHAL_VERSION), chosen_backend.get(), *layouts)
    except ValueError:
        return arrays, None


def is_exact(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a key says all about these arguments. Of a NumPy number in a list, marshal keeps no type."""
    return all(is_plain(value) for value in (*args, *kwargs.values()) if type(value) in _PLAIN)


def is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= _LONGEST and all(map(is_plain, value))
    return type(value) in _SCALARS


@functools.lru_cache(maxsize=256)
def _is_array_type(kind: type) -> bool:
    if hasattr(kind, "__dask_graph__"):  # its type does not say whether its chunks are masked
        return False
    return kind is np.ndarray or (framework_of_type(kind) is not None and hasattr(kind, "ndim"))
