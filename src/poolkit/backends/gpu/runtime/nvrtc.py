"""CUDA source to machine code through NVRTC, which needs neither nvcc, a driver nor a device."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from poolkit import cache
from poolkit.arrays.cuda.driver import INSTALL_HINT, CudaError
from poolkit.system.critical import critical_section

# Formulas ask for a fused multiply-add where they want one; any other would change their rounding.
OPTIONS = ("--std=c++17", "--fmad=false")

# Where both are installed the newer NVRTC is the one that loads, so installing the older is not enough.
OLDER_NVRTC_HINT = 'Run `pip uninstall nvidia-cuda-nvrtc`, then install poolkit\'s "cuda12" extra.'


class CudaBinary(NamedTuple):
    cubin: bytes  # empty for a virtual architecture
    ptx: bytes
    log: str


@functools.cache
@critical_section()
def _api() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise CudaError(
            f"The cuda back end needs NVIDIA's run-time compiler, NVRTC. {INSTALL_HINT}"
        ) from error
    return nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    if status:
        raise CudaError(f"{name} failed with {status.name}.")
    return results[0] if len(results) == 1 else results


def _fetch(program: object, what: str) -> bytes:
    size = _call(f"nvrtcGet{what}Size", program)
    content = bytearray(size)
    if size:
        _call(f"nvrtcGet{what}", program, content)
    return bytes(content)


def compile_source(source: str, architecture: str, *options: str) -> CudaBinary:
    program = _call("nvrtcCreateProgram", source.encode(), b"poolkit.cu", 0, [], [])
    try:
        flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *OPTIONS, *options)]
        (status,) = _api().nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CudaError(f"NVRTC could not compile a kernel for {architecture} ({status.name}):\n{log}")
        return CudaBinary(_fetch(program, "CUBIN"), _fetch(program, "PTX"), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def check_driver(version: int) -> None:
    """A driver loads the machine code of any NVRTC up to its own major version."""
    ours, theirs = _call("nvrtcVersion")[0], version // 1000
    if theirs < ours:
        raise CudaError(
            f"The NVIDIA driver supports CUDA {theirs}, but NVRTC is from CUDA {ours}. "
            f"Update the driver, or go back to CUDA 12: {OLDER_NVRTC_HINT}"
        )


def architecture_for(capability: int) -> str:
    """The device's own machine code; for one newer than this NVRTC, PTX that its driver can finish."""
    known = _call("nvrtcGetSupportedArchs")
    if capability < min(known):
        raise CudaError(
            f"This NVRTC compiles for sm_{min(known)} and later, but the device is sm_{capability}. "
            f"{OLDER_NVRTC_HINT}"
        )
    older = max(number for number in known if number <= capability)
    return f"sm_{capability}" if older == capability else f"compute_{older}"


def image(source: str, architecture: str) -> bytes:
    """What `cuModuleLoadData` takes, from the disk cache if it is there."""
    key = f"cuda {_call('nvrtcVersion')} {architecture} {OPTIONS}\n{source}"
    content = cache.read(key)
    if content is None:
        compiled = compile_source(source, architecture)
        content = compiled.cubin or compiled.ptx
        cache.write(key, content)
    return content
