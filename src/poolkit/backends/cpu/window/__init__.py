"""Window kernels: `direct` visits every tap, and `separable` takes one axis at a time."""
