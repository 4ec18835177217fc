"""Kernels for weight gradients that work by boxes of pixels (see tiles/box_sums.py). The main loops take the rest."""
