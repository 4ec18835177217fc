"""Importing this registers `torch.ops.tilewright`, which loading an exported program needs."""

import tilewright.autograd.norms
import tilewright.torch.attention  # noqa: F401
