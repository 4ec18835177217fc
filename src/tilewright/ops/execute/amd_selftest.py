"""No card has run our AMD kernels, so each one must get a small product right before any result of its is given."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tilewright.ops.execute.kernel_call import KernelCall
from tilewright.planning.preferences import Preferences
from tilewright.problem import Problem, Tensor, row_major
from tilewright.runtime.arrays import ArrayKind
from tilewright.runtime.engines import GpuEngine

# No side is a whole number of tiles.
ROWS, COLUMNS, TERMS = 70, 90, 104


@functools.cache
def check(card: GpuEngine, kind: ArrayKind, device: Any) -> None:
    """The values are small integers, so the sums are exact."""
    random, torch = np.random.default_rng(0), kind.library
    a, b = (random.integers(-3, 4, (rows, TERMS)) for rows in (ROWS, COLUMNS))
    values = {"input": a, "weight": b, "output": np.full((ROWS, COLUMNS), np.nan)}
    arrays = [torch.tensor(each, dtype=torch.float16, device=device) for each in values.values()]
    input, weight, output = (Tensor.dense(name, "float16", each.shape, row_major(2)) for name, each in values.items())
    KernelCall(Problem(input, weight, output), kind, device, card, Preferences()).compute([*map(kind.address, arrays)])
    if not np.array_equal(arrays[-1].cpu().numpy(), a @ b.T):
        raise RuntimeError(f"{card.chip.name} got a small product wrong, so tilewright will not run on it")
