"""Running tests on a narrower instruction set than the host's widest."""

import contextlib
import os
from unittest import mock

from poolkit.backends.cpu.target import current_target
from poolkit.dispatch.cache import forget_plans


@contextlib.contextmanager
def use_target(name):
    with mock.patch.dict(os.environ, POOLKIT_TARGET=name):
        forget_plans()
        try:
            yield current_target()
        finally:
            forget_plans()
