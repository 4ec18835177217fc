"""NVIDIA GPUs. Each instruction has its PTX and its meaning side by side, and cites the PTX ISA manual by section.

Only `compiler` and `driver` need a CUDA package, and they are imported on first use.
"""
