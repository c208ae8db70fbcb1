"""The one cache of prepared work: routes by a call's key, and plans by problem and strides."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Entry = TypeVar("Entry")

MOST_ENTRIES = 8192
entries: dict[Hashable, Any] = {}


def remember(key: Hashable, entry: Entry) -> Entry:
    # Starting afresh needs no lock and no bookkeeping on a hit; compiled code is cached apart, on disk too.
    if len(entries) >= MOST_ENTRIES:
        entries.clear()
    entries[key] = entry
    return entry


def cached(key: Any, make: Callable[[], Entry]) -> Entry:
    try:
        entry = entries.get(key)
    except TypeError:  # a tracer's symbolic sizes have no hash
        return make()
    return remember(key, make()) if entry is None else entry


def forget_plans() -> None:
    """Drop everything, after a change to a setting that plans were built on."""
    entries.clear()
