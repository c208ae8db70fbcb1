"""Who is timed: each form of poolkit, the floor, and other libraries. Each is imported only when asked."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from poolkit.backends.cpu.target import TARGETS
from poolkit.bench.trial import Trial
from poolkit.bench.workloads.base import Arrays


@dataclass(frozen=True)
class Options:
    threads: int
    seconds: float = 0.2  # spent timing one peer on one row
    patient: bool = False  # also run the calls that would take many seconds each


Trials = Callable[[Any, Arrays, Options], Iterable[Trial]]


@dataclass(frozen=True)
class Peer:
    """`trials` names a function in this package that yields each good way to do a workload."""

    trials: str
    packages: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    has_own_layout: bool = False

    def is_installed(self) -> bool:
        return all(importlib.util.find_spec(package) for package in self.packages)

    def versions(self) -> dict[str, str]:
        found = {}
        for package in self.packages:
            for name in _DISTRIBUTIONS.get(package, (package,)):
                for distribution in importlib.metadata.distributions(name=name):
                    found[name] = distribution.version
        return found

    def load(self) -> Trials:
        module, function = self.trials.split(":")
        trials: Trials = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        return trials


_DISTRIBUTIONS = {
    "cv2": ("opencv-python-headless", "opencv-python"),
    "skimage": ("scikit-image",),
    "fbgemm_gpu": ("fbgemm-gpu-cpu",),
    "cupy": ("cupy", "cupy-cuda12x", "cupy-cuda13x"),
}
_ON_CPU = {"JAX_PLATFORMS": "cpu"}

PEERS = {
    "poolkit": Peer("ours:on_numpy"),
    "poolkit-unrecycled": Peer("ours:on_numpy", environment={"POOLKIT_RECYCLE_MB": "0"}),
    **{f"poolkit-{name}": Peer("ours:on_numpy", environment={"POOLKIT_TARGET": name}) for name in TARGETS},
    "poolkit-torch": Peer("pytorch:through_poolkit", ("torch",)),
    "poolkit-jax": Peer("xla:through_poolkit", ("jax",), _ON_CPU),
    "poolkit-pyg": Peer("graphs:converted", ("torch", "torch_geometric")),
    "poolkit-dask": Peer("chunked:through_poolkit", ("dask",)),
    "poolkit-xarray": Peer("labelled:through_poolkit", ("xarray", "dask")),
    "poolkit-command": Peer("pyramids:command", ("zarr",)),
    "floor": Peer("floor:trials", has_own_layout=True),
    "torch": Peer("pytorch:trials", ("torch",)),
    "pyg": Peer("graphs:on_edge_list", ("torch", "torch_geometric")),
    "pyg-csr": Peer("graphs:on_csr", ("torch", "torch_geometric")),
    "onednn": Peer("pytorch:blocked", ("torch",), has_own_layout=True),
    "fbgemm": Peer("recommenders:fbgemm", ("fbgemm_gpu", "torch")),
    "onnxruntime": Peer("onnx_runtime:trials", ("onnxruntime", "onnx"), {"ORT_DISABLE_TELEMETRY": "1"}),
    "openvino": Peer("open_vino:trials", ("openvino",)),
    "jax": Peer("xla:trials", ("jax",), _ON_CPU),
    "numpy": Peer("plain_numpy:trials", ("numpy",)),
    "opencv": Peer("imaging:opencv", ("cv2",)),
    "scipy": Peer("imaging:scipy", ("scipy",)),
    "skimage": Peer("imaging:skimage", ("skimage",)),
    "bottleneck": Peer("imaging:bottleneck", ("bottleneck",)),
    "diplib": Peer("rank:diplib", ("diplib",)),
    "polars": Peer("rank:polars", ("polars",)),
    "numbagg": Peer("rank:numbagg", ("numbagg",)),
    "tinybrain": Peer("rank:tinybrain", ("tinybrain",)),
    "dask": Peer("chunked:trials", ("dask",)),
    "xarray": Peer("labelled:trials", ("xarray", "dask")),
    "ngff-zarr": Peer("pyramids:ngff_zarr", ("ngff_zarr", "zarr")),
    "numba": Peer("startup:numba", ("numba",)),
    "poolkit-cuda": Peer("cuda:through_poolkit", ("torch",)),
    "poolkit-cuda-host": Peer("cuda:host_poolkit", ("torch",)),
    "torch-cuda-host": Peer("cuda:host_pytorch", ("torch",)),
    "copy-cuda": Peer("cuda:copy", ("torch",), has_own_layout=True),
    "torch-cuda": Peer("cuda:pytorch", ("torch",)),
    "torch-cuda-deterministic": Peer("cuda:deterministic_pytorch", ("torch",)),
    "cudnn": Peer("cudnn:trials", ("torch",)),
    "cupy": Peer("cuda:cupy", ("cupy", "torch")),
    "poolkit-opencl": Peer("opencl:through_poolkit", ("pyopencl",)),
    "copy-opencl": Peer("opencl:copy", ("pyopencl",), has_own_layout=True),
}
