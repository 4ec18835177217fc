"""The Vortex RISC-V GPU with a tensor core: hansungk/vortex at 874a3bf1. Upstream Vortex encodes wmma differently.

Its kernels have been emulated, and their binaries run on a model. Neither a chip nor the RTL has run them.
"""
