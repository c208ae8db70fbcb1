"""One call of each kind, as a function of its float tensors, for the tests of PyTorch's transforms."""

import torch

import poolkit as pk

IDS = torch.tensor([3, 0, 3, 1, 4])
OFFSETS = torch.tensor([0, 2, 2, 5])
MASK = torch.tensor([True, False, True, True, False, False])
PLACES = torch.tensor([[4, 0, 4], [1, -1, 2]])
IMAGE, TABLE, ROWS = (2, 5, 6), (5, 3), (5, 3)

# name: (function, the shapes of its arguments)
CASES = {
    "max": (lambda x: pk.max_pool(x, (3, 3), stride=2, padding=1), [IMAGE]),
    "min_with_indices": (lambda x: pk.min_pool(x, (2, 2), return_indices=True)[0], [IMAGE]),
    "avg": (lambda x: pk.avg_pool(x, (3, 2), stride=1, padding=1, edge=("omit", "wrap")), [IMAGE]),
    "masked_mean": (lambda x: pk.avg_pool(x, axes=-1, keepdims=False, where=MASK), [IMAGE]),
    "sum_skipna": (lambda x: pk.sum_pool(x, 2, axes=1, stride=1, skipna=True), [IMAGE]),
    "lp": (lambda x: pk.lp_pool(x, (2, 2), p=3), [IMAGE]),
    "std": (lambda x: pk.std_pool(x, (2, 3), stride=1, ddof=1), [IMAGE]),
    "quantile": (lambda x: pk.quantile_pool(x, (2, 3), q=0.3, stride=1), [IMAGE]),
    "lower_median": (lambda x: pk.median_pool(x, (2, 2), method="lower"), [IMAGE]),
    "adaptive_max": (lambda x: pk.adaptive_max_pool(x, (3, 4)), [IMAGE]),
    "adaptive_avg": (lambda x: pk.adaptive_avg_pool(x, (3, 4)), [IMAGE]),
    "unpool": (lambda x: pk.unpool(x, PLACES, (5,)), [(2, 3)]),
    "gather": (lambda table: pk.gather(table, IDS), [TABLE]),
    "gather_into": (lambda table, old: pk.gather(table, IDS, out=old * 1, accumulate=True), [TABLE, ROWS]),
    "scatter_sum": (lambda table, rows, w: pk.scatter(table * 1, IDS, rows, weights=w), [TABLE, ROWS, (5,)]),
    "scatter_max": (lambda table, rows: pk.scatter(table * 1, IDS, rows, "max"), [TABLE, ROWS]),
    "bag_mean": (lambda table, w: pk.gather_pool(table, IDS, OFFSETS, "mean", weights=w), [TABLE, (5,)]),
    "bag_max": (lambda table: pk.gather_pool(table, IDS, OFFSETS, "max"), [TABLE]),
    "segments": (lambda x: pk.segment_pool(x, IDS, "mean", count=6), [ROWS]),
}


def case(name, *, batch=(), seed=0, requires_grad=False):
    function, shapes = CASES[name]
    generator = torch.Generator().manual_seed(seed)
    return function, tuple(
        torch.randn(*batch, *shape, dtype=torch.float64, generator=generator, requires_grad=requires_grad)
        for shape in shapes
    )


def poolkit_events(call):
    """What the profiler saw of poolkit's stand-ins during a call."""
    with torch.autograd.profiler.profile() as profile:
        call()
    return [event for event in profile.function_events if event.name.startswith("poolkit::")]
