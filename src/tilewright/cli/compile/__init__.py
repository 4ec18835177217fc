"""`tilewright compile`: kernels for a program that is not Python."""
