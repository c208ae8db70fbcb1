"""Show the processor, threads, back ends and kernel cache."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
from typing import Any

import poolkit as pk
from poolkit.backends.cpu.target import current_target, host_targets
from poolkit.backends.gpu import describe_devices
from poolkit.system import host

_PACKAGES = ("numpy", "llvmlite", "pillow", "tifffile", "torch", "jax", "onnx", "dask", "zarr", "pyopencl")


def processor() -> str:
    return f"{host.processor_name() or platform.machine()} ({host_targets()[0].cpu})"


def machine(backend: str) -> dict[str, Any]:
    """What a benchmark ran on. Raises if `backend` has no device."""
    found = {"processor": processor(), "target": current_target().name, "backend": backend}
    if backend != "cpu":
        with pk.use_backend(backend):
            found["device"] = describe_devices()[backend][0]
    return found | {"poolkit": pk.__version__, "python": platform.python_version()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear-cache", action="store_true", help="first delete the compiled kernels on disk"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.clear_cache:
        pk.cache.clear()
    target, usage, directory = current_target(), pk.cache.usage(), pk.cache.directory()
    choices = ", ".join(choice.name for choice in host_targets())
    lines = {
        "poolkit": f"{pk.__version__} on Python {platform.python_version()}",
        "processor": processor(),
        "threads": str(pk.get_num_threads()),
        "cpu": f"{target.name}, {target.vector_bytes}-byte vectors (POOLKIT_TARGET may be {choices})",
    }
    for backend, devices in describe_devices().items():
        lines[backend] = f"not available: {devices}" if isinstance(devices, str) else "; ".join(devices)
    lines["reference"] = "plain NumPy, for checking"
    lines["cache"] = (
        f"{directory}: {usage.entries} files, {usage.bytes / 2**20:.1f} MiB" if directory else "off"
    )
    found = ((name, d.version) for name in _PACKAGES for d in importlib.metadata.distributions(name=name))
    lines["packages"] = ", ".join(f"{name} {version}" for name, version in dict(found).items())
    for name, value in lines.items():
        print(f"{name:10} {value}")
