"""Who is timed: each form of poolkit, the floor, and other libraries. Each is imported only when asked."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from poolkit.backends.cpu.target import TARGETS
from poolkit.bench.trial import Skipped, Trial
from poolkit.bench.workloads.base import Arrays, Workload
from poolkit.bench.workloads.filters import Filter


@dataclass(frozen=True)
class Options:
    threads: int
    seconds: float = 0.2  # spent timing one peer on one row
    patient: bool = False  # also run the calls that would take many seconds each

    def require_patience(self, taps: int, most: float) -> None:
        if taps > most and not self.patient:
            raise Skipped(f"would visit {taps:.1e} taps a call; --patient runs it")


@dataclass(frozen=True)
class Peer:
    """`ways` is "module:function", which yields each good way to do a workload.

    Further modules follow the first. In each, the same function takes the workloads of `_MODULES`.
    """

    ways: str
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

    def trials(self, work: Workload, arrays: Arrays, options: Options) -> Iterable[Trial]:
        modules, function = self.ways.split(":")
        first, *others = modules.split()
        own = "rank" if isinstance(work, Filter) and work.is_ranked else _MODULES.get(type(work).__name__)
        if own == "small" and not ((own in others or first == "cuda") and PEERS["torch"].is_installed()):
            return ()  # they are timed beside PyTorch's own alone
        for package in _THREAD_SETTERS.keys() & self.packages:
            getattr(importlib.import_module(package), _THREAD_SETTERS[package])(options.threads)
        module = importlib.import_module(f"{__name__}.{own if own in others else first}")
        return getattr(module, function)(work, arrays, options)  # type: ignore[no-any-return]


_MODULES = {"Filter": "shapes", "Everyday": "everyday", "SmallCall": "small", "Model": "models"}
_MODULES |= {"Recommender": "recommenders", "FirstResult": "startup", "ColdCalls": "startup"}
_THREAD_SETTERS = {"torch": "set_num_threads", "cv2": "setNumThreads", "diplib": "SetNumberOfThreads"}
_DISTRIBUTIONS = {
    "cv2": ("opencv-python-headless", "opencv-python"),
    "skimage": ("scikit-image",),
    "fbgemm_gpu": ("fbgemm-gpu-cpu",),
    "cupy": ("cupy", "cupy-cuda12x", "cupy-cuda13x"),
}
_ON_CPU = {"JAX_PLATFORMS": "cpu"}

PEERS = {
    "poolkit": Peer("ours everyday small startup:poolkit"),
    "poolkit-unrecycled": Peer("ours:poolkit", environment={"POOLKIT_RECYCLE_MB": "0"}),
    **{f"poolkit-{name}": Peer("ours:poolkit", environment={"POOLKIT_TARGET": name}) for name in TARGETS},
    "poolkit-torch": Peer("pytorch models recommenders:through_poolkit", ("torch",)),
    "poolkit-jax": Peer("xla:through_poolkit", ("jax",), _ON_CPU),
    "poolkit-pyg": Peer("graphs:converted", ("torch", "torch_geometric")),
    "poolkit-dask": Peer("chunked:through_poolkit", ("dask",)),
    "poolkit-xarray": Peer("labelled:through_poolkit", ("xarray", "dask")),
    "poolkit-command": Peer("pyramids:command", ("zarr",)),
    "floor": Peer("floor:trials", has_own_layout=True),
    "torch": Peer("pytorch everyday small models recommenders startup:pytorch", ("torch",)),
    "pyg": Peer("graphs:on_edge_list", ("torch", "torch_geometric")),
    "pyg-csr": Peer("graphs:on_csr", ("torch", "torch_geometric")),
    "onednn": Peer("pytorch:blocked", ("torch",), has_own_layout=True),
    "fbgemm": Peer("recommenders:fbgemm", ("fbgemm_gpu", "torch")),
    "onnxruntime": Peer("onnx_runtime:trials", ("onnxruntime", "onnx"), {"ORT_DISABLE_TELEMETRY": "1"}),
    "openvino": Peer("open_vino:trials", ("openvino",)),
    "jax": Peer("xla:trials", ("jax",), _ON_CPU),
    "numpy": Peer("plain_numpy everyday:numpy", ("numpy",)),
    "opencv": Peer("imaging rank shapes everyday:opencv", ("cv2",)),
    "scipy": Peer("imaging rank shapes:scipy", ("scipy",)),
    "skimage": Peer("imaging:skimage", ("skimage",)),
    "bottleneck": Peer("imaging rank shapes everyday:bottleneck", ("bottleneck",)),
    "diplib": Peer("rank shapes:diplib", ("diplib",)),
    "polars": Peer("rank shapes:polars", ("polars",)),
    "numbagg": Peer("rank shapes:numbagg", ("numbagg",)),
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
