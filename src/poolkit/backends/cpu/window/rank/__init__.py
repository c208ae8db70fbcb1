"""Kernels for medians, quantiles and modes."""
