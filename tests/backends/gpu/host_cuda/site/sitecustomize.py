"""With this folder on PYTHONPATH, the benchmark and all its workers run on the stand-in driver."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[4]))

import torch
from backends.gpu import host_cuda
from backends.gpu.host_cuda.tensors import cpu_tensors_as_cuda

from poolkit.bench.peers import cuda

host_cuda.install()
torch.set_num_threads(1)
pretence = cpu_tensors_as_cuda()
pretence.__enter__()
cuda.DEVICE, cuda.MOST_SETS = "cpu", 8
cuda.host_clock = host_cuda.switched_on("is_dry")(cuda.host_clock)  # a device would run them meanwhile
