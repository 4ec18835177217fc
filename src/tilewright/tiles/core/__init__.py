"""What every family of kernels shares: the compiled-in structure, addressing, tilings and the tile scheduler."""
