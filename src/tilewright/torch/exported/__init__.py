"""Programs from `torch.export`: the backend's rewrites on one, and its weights prepared once."""
