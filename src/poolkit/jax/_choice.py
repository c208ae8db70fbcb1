"""Between poolkit's kernels and JAX's own operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from poolkit.frameworks.jax.sharding import is_sharded

_FLOATS = (jnp.float64, jnp.float32, jnp.float16, jnp.bfloat16)


def ours_on_cpu(ours: Callable[..., Any], theirs: Callable[..., Any], data: Any, *others: Any) -> Any:
    """The platform is known only when a program is lowered, so both are traced.

    JAX keeps integers, whose sums wrap around in it; sharded arrays, whose results it places by rules of its
    own; and empty or symbolic shapes.
    """
    result = jax.eval_shape(theirs, data, *others)
    sizes = (*data.shape, *result.shape)
    is_plain = all(isinstance(size, int) and size for size in sizes)
    if not is_plain or data.dtype not in _FLOATS or any(is_sharded(jax.typeof(x)) for x in (data, *others)):
        return theirs(data, *others)
    return jax.lax.platform_dependent(
        data, *others, cpu=lambda *arrays: ours(*arrays).astype(result.dtype), default=theirs
    )
