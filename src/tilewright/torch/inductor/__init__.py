"""The passes with which the `torch.compile` backend rewrites a graph."""
