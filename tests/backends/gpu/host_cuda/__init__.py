"""Runs poolkit's CUDA text on the host, behind the real cuda-bindings and poolkit's own launch code.

Only two things are replaced: libcuda by driver.cpp, and NVRTC by the host's C++ compiler with kernel.h.
A driver cannot be unloaded, so `install` belongs in a process of its own.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-x", "c++", "-"]
# A misaligned access or an overflowing index traps, as the first would on a GPU.
CHECKS = ["-fsanitize=alignment,signed-integer-overflow", "-fsanitize-undefined-trap-on-error"]


@functools.cache
def _folder() -> Path:
    if "POOLKIT_TEST_BUILDS" in os.environ:
        return Path(os.environ["POOLKIT_TEST_BUILDS"])
    _folder.owner = tempfile.TemporaryDirectory()
    return Path(_folder.owner.name)


def _build(source: str, *flags: str) -> Path:
    library = _folder() / f"{hashlib.sha256(source.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        subprocess.run([*COMPILER, "-o", draft, *flags], input=source.encode(), check=True)
        draft.rename(library)
    return library


def _as_call(asm: re.Match) -> str:
    """An instruction of inline PTX, as a call to its stand-in in kernel.h."""
    operands = re.findall(r"\((\w+)\)", asm[2])
    return f"ptx_{asm[1].replace('.', '_')}({', '.join(operands)});"


def _host_image(source: str, architecture: str) -> bytes:
    threads, name = re.search(r"^\w*KERNEL\((\d+)\) (\w+)\(", source, re.MULTILINE).groups()
    source = re.sub(r'asm\("(\S+) [^;]*;"([^;]*)\);', _as_call, source)
    export = f"EXPORT({name}, {threads}, {int('BARRIER' in source)})"
    text = "\n".join([(HERE / "kernel.h").read_text(), source, export])
    return bytes(_build(text, "-ffp-contract=off", "-nodefaultlibs", *CHECKS)) + b"\0"


@functools.cache
def install() -> ctypes.CDLL:
    """Make "cuda" mean the stand-in for the rest of this process. Returns it, for its counters."""
    from poolkit.backends.gpu.runtime import nvrtc

    library = _build((HERE / "driver.cpp").read_text(), "-Wl,-soname,libcuda.so.1,--no-as-needed", "-lgcc_s")
    nvrtc.image = _host_image
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def counter(name: str) -> ctypes.c_long:
    """One of the words at the top of driver.cpp."""
    return ctypes.c_long.in_dll(install(), f"fake_{name}")


@contextlib.contextmanager
def switched_on(name: str):
    counter(name).value = 1
    try:
        yield
    finally:
        counter(name).value = 0


def pytest_configure(config):
    """`pytest -p backends.gpu.host_cuda` runs every test of the cuda back end on the stand-in."""
    config.host_cuda = install()
