"""One JAX primitive for every problem. Its rules only ask the problem for further problems.

The operands are the problem's inputs, and then the old result if it `updates`. An input may have length 1
along any axis and is then broadcast without a copy, which is how `vmap` shares a table or a mask.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, primal_dtype_to_tangent_dtype
from jax.interpreters import ad, batching, mlir

from poolkit.frameworks.jax.lowering import lower_for_cpu, refuse_device
from poolkit.frameworks.jax.sharding import Partition, operand_names, resharded
from poolkit.frameworks.jax.shared_table import as_one_lookup
from poolkit.frameworks.weighted_mean import Operations, is_weighted_mean, weighted_mean
from poolkit.spec.dtypes import dtype_of
from poolkit.spec.problem import SEED, Problem, Step
from poolkit.spec.table import GatherScatter
from poolkit.spec.window import Pool

poolkit_p = Primitive("poolkit")
poolkit_p.multiple_results = True


def bind(problem: Problem, backend: str, operands: Sequence[Any]) -> list[Any]:
    # Inside shard_map, the result varies along every mesh axis that any operand does.
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset[str]().union(*varying)
    operands = [
        jax.lax.pcast(operand, tuple(union - own), to="varying") if own != union else operand
        for operand, own in zip(operands, varying, strict=True)
    ]
    return list(poolkit_p.bind(*operands, problem=problem, backend=backend))


def _abstract_eval(*operands: Any, problem: Problem, backend: str) -> list[Any]:
    shardings = Partition(problem, operands).result_shardings
    return [
        operands[0].update(
            shape=shape,
            dtype=jax.dtypes.canonicalize_dtype(dtype.numpy),
            weak_type=False,
            sharding=sharding,
        )
        for (shape, dtype), sharding in zip(problem.outputs.values(), shardings, strict=True)
    ]


@functools.partial(jax.jit, static_argnames=("problem", "backend"))
def _compiled(*operands: Any, problem: Problem, backend: str) -> Any:
    return poolkit_p.bind(*operands, problem=problem, backend=backend)


def _run_concrete(*operands: Any, problem: Problem, backend: str) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, problem=problem, backend=backend)


def _take(step: Step, backend: str, seed: Any, saved: Mapping[str, Any]) -> Any:
    return bind(step.problem, backend, [seed if name == SEED else saved[name] for name in step.sources])[0]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, problem: Problem, backend: str) -> Any:
    if is_weighted_mean(problem):
        return _jvp_of_quotient(problem, backend, primals, tangents)
    names = operand_names(problem)
    is_smooth = next(iter(problem.outputs.values())).dtype.is_float
    seeds = {
        name: tangent
        for name, tangent in zip(names, tangents, strict=True)
        if is_smooth and name in problem.differentiable and type(tangent) is not ad.Zero
    }
    recording = problem.recording(seeds) if seeds else problem
    made = dict(zip(recording.outputs, bind(recording, backend, primals), strict=True))
    saved = dict(zip(names, primals, strict=True)) | made
    shardings = Partition(problem, [*map(jax.typeof, primals)]).result_shardings
    outputs = [resharded(made[name], each) for name, each in zip(problem.outputs, shardings, strict=True)]
    output_tangents = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    if seeds:
        terms = [
            _take(recording.tangent(name, dtype_of(seed.dtype)), backend, seed, saved)
            for name, seed in seeds.items()
        ]
        terms = [resharded(term, shardings[0]) for term in terms]
        output_tangents[0] = functools.reduce(operator.add, terms).astype(outputs[0].dtype)
    return outputs, output_tangents


def _jvp_of_quotient(
    fold: GatherScatter | Pool, backend: str, primals: Sequence[Any], tangents: Sequence[Any]
) -> Any:
    operations = Operations(
        solve=lambda part, inputs: bind(part, backend, inputs)[0],
        where=jnp.where,
        cast=lambda array, dtype: array.astype(dtype.numpy),
        detach=jax.lax.stop_gradient,
        trues=lambda shape: jnp.ones((1,) * len(shape), bool),
    )
    moving = {number: each for number, each in enumerate(tangents) if type(each) is not ad.Zero}

    def mean(changed: Mapping[int, Any]) -> list[Any]:
        return [weighted_mean(operations, fold, [changed.get(*each) for each in enumerate(primals)])]

    return jax.jvp(mean, ({number: primals[number] for number in moving},), (moving,))


def _transpose(cotangents: Sequence[Any], *operands: Any, problem: Problem, backend: str) -> list[Any]:
    named = dict(zip(operand_names(problem), operands, strict=True))
    linear = {name: operand.aval for name, operand in named.items() if ad.is_undefined_primal(operand)}
    seed = cotangents[0]
    if type(seed) is ad.Zero:
        return [None] * len(operands)
    recording = problem.recording(linear)
    steps = {name: recording.gradient(name, dtype_of(seed.dtype)) for name in linear}
    saved = {name: operand for name, operand in named.items() if name not in linear}
    if any(name != SEED and name not in saved for step in steps.values() for name in step.sources):
        # A mean needs its counts. In a linear map they do not depend on the data, so one zero serves.
        zeros = {name: jnp.zeros((1,) * aval.ndim, aval.dtype) for name, aval in linear.items()}
        saved |= zip(recording.outputs, bind(recording, backend, [*(named | zeros).values()]), strict=True)
    return [
        _summed_to(_take(steps[name], backend, seed, saved), linear[name]) if name in linear else None
        for name in named
    ]


def _summed_to(gradient: Any, aval: Any) -> Any:
    shared = tuple(axis for axis in range(aval.ndim) if aval.shape[axis] != gradient.shape[axis])
    gradient = gradient.sum(shared, keepdims=True) if shared else gradient
    return resharded(gradient.astype(primal_dtype_to_tangent_dtype(aval.dtype)), aval.sharding)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, problem: Problem, backend: str) -> Any:
    mapped = list(zip(operands, axes, strict=True))
    count = next(operand.shape[axis] for operand, axis in mapped if axis is not None)
    leading = [operand[None] if axis is None else jnp.moveaxis(operand, axis, 0) for operand, axis in mapped]
    if axes[0] is None and (lookup := as_one_lookup(problem, count, leading)):
        outputs = bind(lookup.problem, backend, lookup.operands)
        return [output.reshape(lookup.result_shape) for output in outputs], [lookup.axis] * len(outputs)
    if problem.updates:
        leading[-1] = jnp.broadcast_to(leading[-1], (count, *leading[-1].shape[1:]))
    outputs = bind(problem.batched(count), backend, leading)
    return outputs, [0] * len(outputs)


poolkit_p.def_abstract_eval(_abstract_eval)
poolkit_p.def_impl(_run_concrete)
ad.primitive_jvps[poolkit_p] = _jvp
ad.primitive_transposes[poolkit_p] = _transpose
batching.primitive_batchers[poolkit_p] = _batch
mlir.register_lowering(poolkit_p, lower_for_cpu, platform="cpu")
mlir.register_lowering(poolkit_p, refuse_device)
