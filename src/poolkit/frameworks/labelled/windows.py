"""A call's windows by the names of dimensions, and the labels of their outputs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.frameworks import OPERATIONS
from poolkit.spec.arguments import adaptive_geometry, is_sequence, per_axis, pooled_axes, sliding_geometry
from poolkit.spec.axis import Axis

_DEFAULTS = {"dilation": 1, "padding": 0, "edge": "omit"}


class NamedWindows:
    """Takes the geometry out of `arguments`. Arrays that have only some of the dimensions share it."""

    def __init__(self, sizes: Mapping[Hashable, int], arguments: dict[str, Any], is_ordered: bool = True):
        self._is_adaptive = "size" in arguments
        self._lengths = "size" if self._is_adaptive else "window"
        lengths, footprint = arguments.pop(self._lengths, None), arguments.pop("footprint", None)
        self._flags = {name: arguments.pop(name) for name in ("ceil_mode", "keepdims") if name in arguments}
        self._footprint = None if footprint is None else np.asarray(footprint)
        if self._footprint is not None:
            if lengths is not None:
                raise ValueError("footprint takes the place of window. Give one of them.")
            shape = self._footprint.shape
            lengths = dict(footprint.sizes) if hasattr(footprint, "dims") else shape
        self.dims = _pooled_dims(sizes, arguments.pop("axes", None), lengths, self._lengths, is_ordered)
        if self._footprint is not None and isinstance(lengths, Mapping):
            self._footprint = self._footprint.transpose([list(lengths).index(dim) for dim in self.dims])

        self._entries = {self._lengths: self._by_dim(lengths, self._lengths, {})}
        for name in ("stride", *_DEFAULTS):
            if (value := arguments.pop(name, None)) is not None:
                defaults = dict.fromkeys(self.dims, _DEFAULTS.get(name))
                self._entries[name] = self._by_dim(
                    value, name, self._entries[self._lengths] if name == "stride" else defaults
                )
        self.axes = {dim: self._axis(dim, sizes[dim]) for dim in self.dims}
        self.keepdims = bool(self._flags.get("keepdims", True))

    @property
    def moved(self) -> list[Hashable]:
        """The dimensions whose labels do not stay as they are."""
        return [
            d for d, a in self.axes.items() if not (self.keepdims and a.stride == 1 and a.outputs == a.size)
        ]

    def keywords(self, dims: Sequence[Hashable]) -> dict[str, Any]:
        """The geometry for a bare array with these dimensions."""
        own = [dim for dim in self.dims if dim in dims]
        found = self._along(own) | {"axes": tuple(map(dims.index, own))}
        if self._footprint is not None:
            del found["window"]
            lacking = tuple(n for n, dim in enumerate(self.dims) if dim not in own)
            found["footprint"] = self._footprint.any(lacking) if lacking else self._footprint
        return found

    def means(self, labels: Any, dims: Sequence[Hashable]) -> Any:
        """The mean of each window's labels, or None if they have none. Padding holds no labels."""
        if labels.dtype.kind in "mM":
            ticks = self._averaged(
                labels.view(np.int64), dims, where=~np.isnat(labels), dtype=np.int64, fill=_NAT
            )
            return ticks.view(labels.dtype)
        if labels.dtype.kind in "iub":
            return self._averaged(labels, dims, dtype=np.float64, fill=np.nan)
        if labels.dtype.kind == "f":
            return self._averaged(labels, dims, skipna=True)
        if labels.dtype == object and labels.size and hasattr(origin := labels.flat[0], "timetuple"):
            # Dates as objects, as in the calendars of climate models.
            return origin + self.means((labels - origin).astype("m8[us]"), dims).astype(object)
        return None

    def firsts(self, dim: Hashable) -> NDArray[np.int64]:
        """The position of each window's first element, or of the nearest one if it has none."""
        axis = self.axes[dim]
        starts = axis.start(np.arange(axis.outputs))  # type: ignore[arg-type]
        return np.minimum(np.maximum(starts, starts % axis.dilation), axis.size - 1)  # type: ignore[no-any-return]

    def _averaged(self, labels: Any, dims: Sequence[Hashable], **options: Any) -> Any:
        own = [dim for dim in self.moved if dim in dims]
        geometry = self._along(own) | {"axes": tuple(map(dims.index, own))}
        geometry.pop("edge", None)
        return OPERATIONS["adaptive_avg_pool" if self._is_adaptive else "avg_pool"](
            labels, **geometry, **options
        )

    def _along(self, dims: Sequence[Hashable]) -> dict[str, Any]:
        found: dict[str, Any] = {name: tuple(each[d] for d in dims) for name, each in self._entries.items()}
        if all(length is None for length in found[self._lengths]):
            found[self._lengths] = None
        pads = found.get("padding", ())
        if any(isinstance(pad, str) for pad in pads):
            if all(isinstance(pad, str) and pad == pads[0] for pad in pads):
                found["padding"] = pads[0]
            else:
                found["padding"] = tuple((self.axes[dim].before, self.axes[dim].after) for dim in dims)
        return found | self._flags

    def _axis(self, dim: Hashable, size: int) -> Axis:
        geometry = adaptive_geometry if self._is_adaptive else sliding_geometry
        placement = self._along([dim])
        placement.pop("edge", None)
        try:
            return geometry((size,), axes=0, **placement).windows[0]
        except ValueError as error:
            raise ValueError(f"along {dim!r}, {error}") from None

    def _by_dim(self, value: Any, argument: str, defaults: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        if not isinstance(value, Mapping):
            if argument == "padding" and len(self.dims) == 1 and is_sequence(value) and len(value) == 2:
                value = [value]
            return dict(zip(self.dims, per_axis(value, argument, len(self.dims)), strict=True))
        found = {**defaults, **value}
        if found.keys() != set(self.dims):
            raise ValueError(f"{argument} names {list(value)}, but the pooled dimensions are {self.dims}.")
        return found


_NAT = np.iinfo(np.int64).min


def _pooled_dims(
    sizes: Mapping[Hashable, int], axes: Any, lengths: Any, argument: str, is_ordered: bool
) -> list[Hashable]:
    dims = list(sizes)
    if axes is None and isinstance(lengths, Mapping):
        axes = list(lengths)
    names = [] if axes is None else list(axes) if is_sequence(axes) else [axes]
    for name in names:
        if name not in dims and not (is_ordered and hasattr(name, "__index__")):
            raise ValueError(f"there is no dimension {name!r}. Choose from {dims}.")
    if axes is None and not is_ordered and len(dims) > 1:
        raise ValueError(
            f"a Dataset's dimensions have no order. Give {argument} as a dict, or name the axes."
        )
    numbers = None if axes is None else [dims.index(name) if name in dims else name for name in names]
    return [dims[number] for number in pooled_axes(numbers, lengths, argument, tuple(sizes.values()))]
