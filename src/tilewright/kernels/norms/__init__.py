"""Batch, group and instance norm, forward and backward, for every target. The kernels use only the public language."""
