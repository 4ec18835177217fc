"""Small kernels that run before or after a main one: copies of its operands, and split-K reductions."""
