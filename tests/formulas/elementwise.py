"""Runs a formula over arrays on the CPU, and measures floats in units in the last place."""

import numpy as np
import pytest
from backends.cpu.runtime.probes import launch

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.runtime import Job, compile_kernel
from poolkit.backends.cpu.target import host_targets
from poolkit.formulas.emitter import storage
from poolkit.spec.dtypes import dtype_of

LANES = 8
# The widest has fused multiply-add and half-precision instructions; on x86-64 the narrowest has neither.
TARGETS = {target.name: target for target in (host_targets()[0], host_targets()[-1])}


def evaluate(target, formula, arrays, results):
    """`formula(k, *stored)` gives one value for each of the element types in `results`."""
    size = len(arrays[0])
    padded = [np.resize(array, -(-size // LANES) * LANES) for array in arrays]
    outputs = [np.empty(len(padded[0]), dtype.numpy) for dtype in results]
    k = VectorEmitter(TARGETS[target])
    with k.loop(k.begin, k.end) as task:
        addresses = [k.operand(n) + task * (LANES * a.itemsize) for n, a in enumerate(padded + outputs)]
        stored = [
            k.load(at, storage(dtype_of(a.dtype)), LANES) for at, a in zip(addresses, padded, strict=False)
        ]
        for address, value in zip(addresses[len(padded) :], formula(k, *stored), strict=True):
            k.store(address, value)
    source = k.text()
    compiled = compile_kernel(source, lambda: source, TARGETS[target])
    launch(Job(compiled, [], len(padded[0]) // LANES, cost=size * 64), *padded, *outputs)
    return [output[:size] for output in outputs]


def extended(x):
    """`x` in a wider type. On Windows and Apple silicon float64 has none, and the test is skipped."""
    if np.finfo(np.longdouble).nmant <= np.finfo(x.dtype).nmant:
        pytest.skip("long double is no wider than float64")
    return x.astype(np.longdouble)


def ulps(found, expected):
    """The error against a more precise result; infinite where only one side is NaN or infinite."""
    with np.errstate(all="ignore"):
        nearest = expected.astype(found.dtype)
        error = np.abs(found - expected) / np.spacing(
            np.minimum(np.abs(nearest), np.finfo(found.dtype).max / 2)
        )
        agrees = (found == nearest) | (np.isnan(found) & np.isnan(nearest))
        return np.where(np.isfinite(found) & np.isfinite(nearest), error, np.where(agrees, 0, np.inf))
