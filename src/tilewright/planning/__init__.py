"""Chooses a kernel and its config: by a cost model, by timing, or as the caller says."""
