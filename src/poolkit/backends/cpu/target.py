"""The instruction sets that kernels are generated for, and which one this process uses."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, replace

from poolkit.system import host
from poolkit.system.critical import critical_section


@dataclass(frozen=True)
class Target:
    """An instruction set in LLVM's terms. `cpu` tunes the code; `features` alone says what it may use."""

    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def registers(self) -> int:
        return 32 if self.name in ("avx512", "neon") else 16


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "+sse2,+ssse3,+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"

# Widest first. Each entry is the least that its name promises, so that any of them can be cross-compiled.
TARGETS = {
    "avx512": Target("avx512", _X86, "x86-64", _AVX512, 64),
    "avx2": Target("avx2", _X86, "x86-64", _AVX2, 32),
    "sse": Target("sse", _X86, "x86-64", "+sse2", 16),
    "neon": Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", 16),
}


@functools.cache
@critical_section()
def host_targets() -> tuple[Target, ...]:
    """The targets that this processor runs, widest first. The widest uses all that the processor has."""
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple() + host.OBJECT_FORMAT
    if triple.startswith(("aarch64", "arm64")):
        return (replace(TARGETS["neon"], triple=triple),)
    if not triple.startswith("x86_64"):
        raise RuntimeError(
            f"poolkit generates kernels for x86-64 and AArch64, not for {triple}. "
            'use_backend("reference") runs anywhere, slowly.'
        )
    features = llvm.get_host_cpu_features()
    widest, *narrower = (
        replace(target, triple=triple)
        for target in TARGETS.values()
        if target.is_x86 and all(features.get(name[1:]) for name in target.features.split(","))
    )
    return replace(widest, cpu=llvm.get_host_cpu_name(), features=features.flatten()), *narrower


def has_fast_streaming_stores() -> bool:
    """Intel's first mesh servers stream from one core more slowly than they store behind a prefetch."""
    return host_targets()[0].cpu not in ("skylake-avx512", "cascadelake", "cooperlake")


def _host_target(name: str) -> Target:
    for target in host_targets():
        if target.name == name:
            return target
    choices = ", ".join(target.name for target in host_targets())
    raise ValueError(f"this processor cannot run the vector target {name!r}. Choose from: {choices}.")


def current_target() -> Target:
    """The widest target of the host, unless POOLKIT_TARGET names another."""
    name = os.environ.get("POOLKIT_TARGET")
    return _host_target(name) if name else host_targets()[0]
