"""Flax's pooling and `jax.ops`' segment reductions, with their signatures, defaults, results and gradients.

They run on poolkit where a program is compiled for the CPU. On any other platform, and for whatever else
poolkit has no kernel for, they are JAX's own operations.
"""

from poolkit.jax._segments import segment_max, segment_min, segment_sum
from poolkit.jax._windows import avg_pool, max_pool, min_pool

__all__ = ["avg_pool", "max_pool", "min_pool", "segment_max", "segment_min", "segment_sum"]
