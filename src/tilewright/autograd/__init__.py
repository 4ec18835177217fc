"""Calls that PyTorch differentiates, casts or traces. Only such a call imports this package, and PyTorch."""
