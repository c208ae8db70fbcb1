"""Names the extra that has a missing library."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{what} needs {error.name}. Install poolkit with its `{extra}` extra.") from None
