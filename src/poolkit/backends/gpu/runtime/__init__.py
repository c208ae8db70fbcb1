"""Compiling and launching GPU kernels, through CUDA or OpenCL."""
