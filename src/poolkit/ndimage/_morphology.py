"""SciPy's grey-scale morphology, for flat structuring elements."""

from __future__ import annotations

from typing import Any

import numpy as np

import poolkit as pk
from poolkit.ndimage._window import LeftToScipyError, Neighbourhood, pick, stand_in, stand_in_like


@stand_in
def grey_erosion(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The minimum under a structuring element."""
    element = _flat(input.ndim, axes, size, footprint, structure, origin)
    return pick(pk.min_pool, input, output, **element.placement(mode, cval))


@stand_in_like(grey_erosion)
def grey_dilation(input: Any, output: Any, mode: Any, cval: Any, **element: Any) -> Any:
    """The maximum under a structuring element, which is mirrored."""
    return pick(pk.max_pool, input, output, **_flat(input.ndim, **element).mirrored().placement(mode, cval))


@stand_in_like(grey_erosion)
def grey_opening(input: Any, output: Any, **options: Any) -> Any:
    """The dilation of the erosion, which removes bright features smaller than the element."""
    return grey_dilation(grey_erosion(input, **options), output=output, **options)


@stand_in_like(grey_erosion)
def grey_closing(input: Any, output: Any, **options: Any) -> Any:
    """The erosion of the dilation, which fills dark features smaller than the element."""
    return grey_erosion(grey_dilation(input, **options), output=output, **options)


@stand_in_like(grey_erosion)
def morphological_gradient(input: Any, output: Any, **options: Any) -> Any:
    """The dilation less the erosion."""
    return _difference(grey_dilation(input, **options), grey_erosion(input, **options), output)


@stand_in_like(grey_erosion)
def white_tophat(input: Any, output: Any, **options: Any) -> Any:
    """The input less its opening.

    >>> white_tophat([1, 1, 9, 1, 1], 3).tolist()
    [0, 0, 8, 0, 0]
    """
    return _difference(input, grey_opening(input, **options), output)


@stand_in_like(grey_erosion)
def black_tophat(input: Any, output: Any, **options: Any) -> Any:
    """The closing less the input."""
    return _difference(grey_closing(input, **options), input, output)


def _flat(ndim: int, axes: Any, size: Any, footprint: Any, structure: Any, origin: Any) -> Neighbourhood:
    if structure is None:
        return Neighbourhood.of(ndim, axes, size, footprint, origin)
    if np.any(structure) or not (footprint is None or np.shape(footprint) == np.shape(structure)):
        raise LeftToScipyError(
            "poolkit has kernels only for a structure of zeros, shaped like the footprint."
        )
    taps = np.ones(np.shape(structure), bool) if footprint is None else footprint
    return Neighbourhood.of(ndim, axes, None, taps, origin, is_whole=True)


def _difference(upper: Any, lower: Any, output: Any) -> Any:
    difference = upper ^ lower if upper.dtype == bool else upper - lower
    if not isinstance(output, np.ndarray):
        return difference if output is None else difference.astype(output, copy=False)
    np.copyto(output, difference, casting="unsafe")
    return output
