"""Kernels of a user's own: `jit`, `autotune` and `launch`."""
