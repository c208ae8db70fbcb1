"""SciPy's window filters and flat morphology, with its signatures. What is not covered goes to SciPy."""

from poolkit.ndimage._filters import (
    maximum_filter,
    maximum_filter1d,
    median_filter,
    minimum_filter,
    minimum_filter1d,
    percentile_filter,
    rank_filter,
    uniform_filter,
    uniform_filter1d,
)
from poolkit.ndimage._morphology import (
    black_tophat,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    morphological_gradient,
    white_tophat,
)

__all__ = [
    "black_tophat",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "percentile_filter",
    "rank_filter",
    "uniform_filter",
    "uniform_filter1d",
    "white_tophat",
]
