"""Cores, memory and threads: what the process has from the operating system.

All that differs between systems is in `host`, which is one of two modules with the same names.
"""

import sys

if sys.platform == "win32":
    from poolkit.system import windows as host
else:
    from poolkit.system import posix as host

__all__ = ["host"]
