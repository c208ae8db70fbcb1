"""The kernels with an output in each lane, across the seams of their tasks and the classes of their sizes."""

import numpy as np
import pytest
from cases.ranks import RankCase
from cases.windows import random_values

import poolkit as pk

SAME = {"stride": 1, "padding": "same"}
DISK = np.hypot(*np.mgrid[-2:3, -2:3]) < 2.3
CASES = {
    "segments and bands": ("selection network", "uint8", (37, 4300), (3, 3), SAME | {"dtype": "uint8"}),
    "pairs of columns": ("selection network", "uint16", (12, 70), (5, 5), SAME | {"edge": "wrap"}),
    "fours of columns": ("selection network", "int16", (12, 40), (9, 9), SAME),
    "even": ("selection network", "float32", (9, 50), (4, 6), SAME | {"q": 0.3}),
    "volume": ("selection network", "float16", (4, 9, 40), (3, 3, 3), SAME | {"skipna": True}),
    "colour": ("selection network", "uint8", (9, 30, 3), (3, 3), SAME | {"axes": (0, 1), "edge": "mirror"}),
    "disk": ("selection network", "float64", (9, 21), None, SAME | {"footprint": DISK, "dilation": 2}),
    "series": ("sorted runs", "float32", (2, 700), (13,), SAME),
    "series of winners": (
        "sorted runs",
        "int32",
        (300,),
        8,
        SAME | {"method": "higher", "return_indices": True},
    ),
    "halved": ("sorted taps", "uint32", (4, 6, 150), (2, 2, 2), {"op": "mode_pool"}),
    "long mode": ("sorted taps", "int8", (12, 50), (7, 7), SAME | {"op": "mode_pool"}),
    "gaps": ("bisected taps", "float32", (3, 4000), (100,), {"stride": 130, "q": 0.9, "skipna": True}),
    "whole": ("radix selection", "float64", (2, 90_000), None, {"axes": 1, "skipna": True}),
    "whole labels": ("radix selection", "int64", (2, 5000), None, {"axes": 1, "op": "mode_pool"}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_the_reference(name):
    kernel, dtype, shape, window, options = CASES[name]
    options = dict(options)
    op = options.pop("op", "quantile_pool" if "q" in options else "median_pool")
    rng = np.random.default_rng(0)
    for plain in (True, False, False):
        x = random_values(rng, shape, dtype, plain=plain)
        assert pk.explain(getattr(pk, op), x, window, **options).kernel == kernel
        RankCase(op, x, window, options).check_forward()


@pytest.mark.parametrize(("op", "longest"), [("median_pool", 66), ("mode_pool", 35)])
def test_every_length_of_window(op, longest):
    x = np.random.default_rng(1).integers(0, 12, 150, np.uint8)
    for window in range(1, longest + 1):
        RankCase(op, x, window, SAME).check_forward()
