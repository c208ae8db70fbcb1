"""SciPy's way of placing a window, as arguments for poolkit's functions."""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from poolkit.api.coercion import as_maskable
from poolkit.frameworks.labelled import library_of
from poolkit.system.critical import import_module

Function = TypeVar("Function", bound=Callable[..., Any])

_EDGES = {"grid-mirror": "reflect", "grid-wrap": "wrap", "grid-constant": "constant"} | {
    name: name for name in ("reflect", "constant", "nearest", "mirror", "wrap")
}


class LeftToScipyError(ValueError):
    """Arguments for which SciPy's result, or its exception, is the one that callers expect."""


def stand_in(function: Function, signature: inspect.Signature | None = None) -> Function:
    """Hand the calls that `function` or poolkit refuses to its namesake in SciPy."""
    # Where SciPy defines it, since a program may have put this function in its public place.
    home, signature = (
        function.__module__.replace("poolkit", "scipy"),
        signature or inspect.signature(function),
    )

    @functools.wraps(function)
    def call(input: Any, *args: Any, **kwargs: Any) -> Any:
        # As in SciPy, a labelled array gives a bare one.
        array = as_maskable(library.bare(input) if (library := library_of(input)) else input, "input")
        try:
            (bound := signature.bind(array, *args, **kwargs)).apply_defaults()
            return function(**bound.arguments)
        except (ValueError, TypeError) as refusal:
            if type(array) is not np.ndarray:  # SciPy would drop a mask, a device or a gradient
                raise
            try:
                original = getattr(import_module(home), function.__name__)
            except ImportError:
                raise NotImplementedError(f"{function.__name__}: this call needs SciPy. {refusal}") from None
        return original(array, *args, **kwargs)

    vars(call)["__signature__"] = signature
    return cast(Function, call)


def stand_in_like(model: Function) -> Callable[[Callable[..., Any]], Function]:
    """A stand-in with the signature of `model`. It gets every argument by name."""
    return lambda function: cast(Function, stand_in(function, inspect.signature(model)))


class Neighbourhood(NamedTuple):
    """The elements around each position. SciPy filters a box one axis at a time, by looser rules."""

    axes: list[int]
    sizes: list[int]
    origins: list[int]
    footprint: Any = None
    is_separable: bool = True

    @classmethod
    def of(
        cls, ndim: int, axes: Any, size: Any, footprint: Any, origin: Any, *, is_whole: bool = False
    ) -> Neighbourhood:
        """`is_whole` says that SciPy takes even a box all at once."""
        numbers = range(ndim) if axes is None else axes if np.iterable(axes) else [axes]
        numbers = [n + ndim if (n := operator.index(axis)) < 0 else n for axis in numbers]
        ignores_size = size is not None and footprint is not None
        if footprint is not None:
            footprint = np.asarray(footprint, bool)
            sizes, footprint = per_axis(footprint.shape, numbers), None if footprint.all() else footprint
        else:
            sizes = [operator.index(each) for each in per_axis(size, numbers)]
        is_separable = footprint is None and not is_whole
        if min((*sizes, *(n + 1 for n in numbers)), default=0) < 1 or not (
            is_separable or numbers == sorted(numbers)
        ):
            raise LeftToScipyError("Give positive sizes, and axes of the input in rising order.")
        if ignores_size:
            warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=4)
        origins = [operator.index(each) for each in per_axis(origin, numbers)]
        return cls(numbers, sizes, origins, footprint, is_separable)

    @classmethod
    def line(cls, ndim: int, axis: Any, size: Any, origin: Any) -> Neighbourhood:
        return cls.of(ndim, [axis], [size], None, [origin])

    @property
    def taps(self) -> int:
        return int(np.prod(self.sizes) if self.footprint is None else self.footprint.sum())

    def mirrored(self) -> Neighbourhood:
        """About its centre, as a dilation takes it."""
        origins = [-origin - (size % 2 == 0) for origin, size in zip(self.origins, self.sizes, strict=True)]
        return self._replace(
            origins=origins, footprint=None if self.footprint is None else np.flip(self.footprint)
        )

    def placement(self, mode: Any, cval: Any) -> dict[str, Any]:
        modes = per_axis(mode, self.axes)
        before = [size // 2 + origin for size, origin in zip(self.sizes, self.origins, strict=True)]
        padding = [(width, size - 1 - width) for width, size in zip(before, self.sizes, strict=True)]
        if not all(each in _EDGES for each in modes) or not (self.is_separable or isinstance(mode, str)):
            raise LeftToScipyError(
                f"mode is {mode!r}. Choose from {list(_EDGES)}; one for each axis needs a box."
            )
        shape = {"window": self.sizes} if self.footprint is None else {"footprint": self.footprint}
        edge = [_EDGES[each] for each in modes]
        return shape | {"axes": self.axes, "stride": 1, "padding": padding, "edge": edge, "cval": cval}


def per_axis(value: Any, axes: Any) -> list[Any]:
    entries = list(value) if np.iterable(value) and not isinstance(value, str) else [value] * len(axes)
    if len(entries) != len(axes):
        raise LeftToScipyError(f"{value!r} has {len(entries)} entries for {len(axes)} axes.")
    return entries


def pick(pool: Callable[..., Any], input: Any, output: Any, **options: Any) -> Any:
    """Run a function that picks an element. SciPy casts that to another type as C does, without rounding."""
    if output is None or (isinstance(output, np.ndarray) and output.dtype == input.dtype):
        return pool(input, out=output, **options)
    if not isinstance(output, np.ndarray):
        return pool(input, **options).astype(np.dtype(output), copy=False)
    if output.shape != input.shape:
        raise LeftToScipyError(f"output has shape {output.shape}; it must have the input's, {input.shape}.")
    np.copyto(output, pool(input, **options), casting="unsafe")
    return output
