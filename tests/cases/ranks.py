"""Random medians, quantiles and modes, and how to hold any back end to the reference on them."""

import numpy as np

from cases.windows import (
    FEATURES,
    SHAPED,
    Case,
    as_floats,
    assert_close,
    assert_same_bits,
    on_reference,
    pick,
    random_case,
)
from poolkit.spec.dtypes import dtype_of

METHODS = ["linear", "lower", "higher", "nearest", "midpoint"]


class RankCase(Case):
    @property
    def selects(self):
        return self.op == "mode_pool" or self.options.get("method", "linear") in METHODS[1:4]

    def check_forward(self):
        if "post" in self.options:
            super().check_forward()
            return
        with np.errstate(all="ignore"):
            for found, expected in zip(self.forward(), on_reference(self.forward), strict=True):
                if dtype_of(found.dtype).is_float:
                    np.testing.assert_array_equal(as_floats(found), as_floats(expected))
                    is_number = ~np.isnan(as_floats(expected))
                    found, expected = found[is_number], expected[is_number]
                assert_same_bits(found, expected)

    def check_backward(self):
        with np.errstate(all="ignore"):
            found, expected = self.backward(), on_reference(self.backward)
            assert_close(found, expected, 0 if self.selects else 2.0**-18 * (self.taps + 8))


def random_rank_case(rng, features=None, *, differentiable=False):
    """Another reduction's random call, with its function and options exchanged."""
    if features is None:
        features = [
            name for name in FEATURES + SHAPED if rng.random() < (0.5 if name in FEATURES[:3] else 0.2)
        ]
    other = random_case(rng, set(features) - {"adaptive"}, differentiable=differentiable)
    x, window = other.x, other.window
    options = {k: v for k, v in other.options.items() if k not in ("divisor", "p", "ddof", "return_indices")}
    op = pick(rng, ["median_pool", "quantile_pool"])
    if not (dtype_of(x.dtype).is_float or differentiable) and rng.random() < 0.4:
        op = "mode_pool"
    else:
        options["method"] = pick(rng, ["linear", "linear", *METHODS])
    if op == "quantile_pool":
        options["q"] = pick(rng, [0, 1, 0.1, 0.25, 0.9, float(rng.random())])
    case = RankCase(op, x, window, options, other.taps)
    if case.selects and op != "mode_pool":
        options["return_indices"] = pick(rng, [False, False, False, True, "window"])
    if options.get("min_count", 1) > 1:
        options["fill"] = 1
    return case
