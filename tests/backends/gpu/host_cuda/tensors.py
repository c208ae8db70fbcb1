"""CPU tensors play CUDA ones, since the stand-in's device memory is the host's.

poolkit takes its whole CUDA path. PyTorch's own operators run at once on the CPU, and no graph records them.
"""

import contextlib
import time
from unittest import mock

import torch
from backends.gpu.host_cuda import switched_on

from poolkit.arrays import device
from poolkit.arrays.cuda import driver, frameworks
from poolkit.dispatch.cache import forget_plans


class _Graph:
    def replay(self):
        driver.call("cuGraphLaunch", self.handle, self.stream)


class _Event:
    def __init__(self, enable_timing):
        pass

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


@contextlib.contextmanager
def cpu_tensors_as_cuda():
    """Gives the stream that they are on."""

    @contextlib.contextmanager
    def capture(graph):
        """Like PyTorch's private pool, a graph keeps the memory that its launches use."""
        graph.stream, graph.kept = stream, [mock.Mock(wraps=gpu.stream), []]

        def scratch(*arguments):
            graph.kept.append(frameworks.TorchDevice.scratch(gpu, *arguments))
            return graph.kept[-1]

        driver.call("cuStreamBeginCapture", stream, driver.api().CUstreamCaptureMode(0))
        try:
            with mock.patch.multiple(gpu, stream=graph.kept[0], scratch=scratch):
                yield
        finally:
            graph.handle = int(driver.call("cuStreamEndCapture", stream))

    guards = torch._C._dynamo.guards
    with driver.on_device(0), contextlib.ExitStack() as patches:
        stream = int(driver.call("cuStreamCreate", 1))
        with (
            mock.patch.object(torch._C, "_cuda_getCurrentRawStream", {0: stream}.get, create=True),
            mock.patch.object(guards, "_empty_strided_cuda", guards._empty_strided_cpu),
            mock.patch.object(torch.cuda, "device_count", lambda: 1),
        ):
            gpu = frameworks.TorchDevice(0)
        gpu._device = torch.device("cpu")
        for patch in (
            mock.patch.dict(
                device._finders, dict.fromkeys((torch.Tensor, torch.nn.Parameter), lambda _: gpu)
            ),
            mock.patch.object(torch.Tensor, "is_cuda", True),
            switched_on("is_eager"),
            mock.patch.multiple(
                torch.cuda,
                CUDAGraph=_Graph,
                Event=_Event,
                graph=capture,
                is_current_stream_capturing=lambda: driver.is_capturing(stream),
                synchronize=lambda: driver.call("cuCtxSynchronize"),
            ),
        ):
            patches.enter_context(patch)
        patches.callback(forget_plans)
        forget_plans()
        yield stream
