"""Small elementwise jobs, such as a batch norm's scale or a channels-last copy of a filter, that share one launch."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tilewright.problem.tensor import Ints, Tensor, itemsize


class Formula(NamedTuple):
    """A function of one element from each source. It works in fp32, and its last step is stored as a `dtype`.

    A step is ("load", dtype) for the next source, ("constant", number), ("round", step, dtype), or else the name
    of one of NumPy's functions with the earlier steps that are its arguments.
    """

    steps: tuple[tuple[Any, ...], ...]
    dtype: str

    @property
    def source_dtypes(self) -> list[str]:
        return [first for name, first, *_ in self.steps if name == "load"]


class Job(NamedTuple):
    """A formula over three dimensions, with each source's `strides`. Its dense result starts at `offset_bytes`."""

    formula: Formula
    shape: Ints
    strides: tuple[Ints, ...]
    offset_bytes: int = 0

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.formula.dtype)

    def sources(self, name: str) -> list[Tensor]:
        pairs = enumerate(zip(self.formula.source_dtypes, self.strides, strict=True))
        return [Tensor(f"{name}_{index}", dtype, self.shape, strides) for index, (dtype, strides) in pairs]
