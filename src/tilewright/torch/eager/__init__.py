"""`tw.enable()`: our kernels beneath PyTorch's eager convolutions and norms."""
