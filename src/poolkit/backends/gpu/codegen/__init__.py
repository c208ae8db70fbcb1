"""Writing one C-like source for CUDA and OpenCL."""
