"""Importing this registers `torch.ops.tilewright`, which loading an exported program needs."""

import tilewright.autograd.front  # noqa: F401
