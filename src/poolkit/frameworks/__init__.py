"""How a problem runs on each kind of array. `dispatch.frameworks` says what each module here offers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# The public functions by name, for a tracer that records a call whole and replays it later.
OPERATIONS: dict[str, Callable[..., Any]] = {}
