"""From the primitive to a call of the FFI handler."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from poolkit.arrays.layout import dense_strides
from poolkit.arrays.memory import HOST
from poolkit.backends.choice import use_backend
from poolkit.dispatch.plan import plan_for
from poolkit.frameworks import host
from poolkit.frameworks.jax import registry
from poolkit.frameworks.jax.sharding import Partition, is_sharded
from poolkit.spec.problem import ArraySpec, Problem, Shape, Strides


def refuse_device(context: Any, *operands: Any, problem: Problem, backend: str) -> NoReturn:
    platforms = ", ".join(context.platforms or context.module_context.platforms)
    raise NotImplementedError(
        f"poolkit has an XLA handler for the CPU only, and this call is compiled for {platforms}. Move its "
        'arrays with jax.device_put(x, jax.devices("cpu")[0]), or use JAX operations there.'
    )


def _call(*operands: Any, problem: Problem, backend: str) -> list[Any]:
    types = [jax.typeof(operand) for operand in operands]
    if any(map(is_sharded, types)):
        return Partition(problem, types).solve(functools.partial(_call, backend=backend), operands)
    specs = list(problem.outputs.values())
    results = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(e.numpy)) for shape, e in specs]
    if not math.prod(specs[0].shape):
        return [jnp.zeros(result.shape, result.dtype) for result in results]
    if backend != "cpu":
        # The other back ends are driven from Python.
        return list(
            jax.pure_callback(functools.partial(_solve, problem, backend, results), results, *operands)
        )

    shapes = [operand.shape for operand in operands[: len(problem.inputs)]]
    strides = [_broadcast_strides(*pair) for pair in zip(shapes, problem.inputs.values(), strict=True)]
    plan = plan_for(problem, backend, HOST, strides, None, tuple(range(len(specs[0].shape))))
    filed = registry.FiledPlan(problem, shapes, plan.load())
    registry.file(filed)
    buffers = [jax.ShapeDtypeStruct(shape, dtype.numpy) for shape, dtype in specs]
    if filed.program.temporary_bytes:
        buffers.append(jax.ShapeDtypeStruct((filed.program.temporary_bytes,), np.uint8))
    aliases = {len(operands) - 1: 0} if problem.updates else None
    call = jax.ffi.ffi_call(registry.TARGET_NAME, buffers, input_output_aliases=aliases)
    outputs = call(*operands, key=np.int64(filed.key))
    return [output.astype(result.dtype) for output, result in zip(outputs, results, strict=False)]


def _broadcast_strides(shape: Shape, wanted: ArraySpec) -> Strides:
    strides = dense_strides(shape, wanted.dtype.size)
    return tuple(step * (size == full) for step, size, full in zip(strides, shape, wanted.shape, strict=True))


def _solve(problem: Problem, backend: str, results: Sequence[Any], *operands: Any) -> list[Any]:
    inputs = [
        np.broadcast_to(x, spec.shape) for x, spec in zip(operands, problem.inputs.values(), strict=False)
    ]
    with use_backend(backend):
        outputs = host.solve(problem, inputs, np.array(operands[-1]) if problem.updates else None)
    return [output.astype(result.dtype, copy=False) for output, result in zip(outputs, results, strict=True)]


lower_for_cpu = mlir.lower_fun(_call, multiple_results=True)
