"""Fast, exact and repeatable pooling, gathers and scatters."""

from poolkit import cache, optim, post
from poolkit.api.explanation import explain
from poolkit.api.gradients import vjp
from poolkit.api.pool import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    lp_pool,
    max_pool,
    median_pool,
    min_pool,
    mode_pool,
    quantile_pool,
    std_pool,
    sum_pool,
    unpool,
    var_pool,
)
from poolkit.api.softmax import segment_softmax
from poolkit.api.table import gather, gather_pool, scatter, segment_pool
from poolkit.arrays.recycling import release_memory, set_recycling
from poolkit.backends.choice import use_backend
from poolkit.system.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "cache",
    "explain",
    "gather",
    "gather_pool",
    "get_num_threads",
    "lp_pool",
    "max_pool",
    "median_pool",
    "min_pool",
    "mode_pool",
    "optim",
    "post",
    "quantile_pool",
    "release_memory",
    "scatter",
    "segment_pool",
    "segment_softmax",
    "set_num_threads",
    "set_recycling",
    "std_pool",
    "sum_pool",
    "unpool",
    "use_backend",
    "var_pool",
    "vjp",
]
