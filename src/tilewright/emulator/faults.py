"""How a kernel's faults are reported."""

from __future__ import annotations

import itertools
import linecache

from tilewright.lang.machine import FaultKind
from tilewright.lang.tree import Site


class KernelFault(RuntimeError):
    """A kernel did something that would fail, hang or give changing results on the chip."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def located(what: str, site: Site) -> str:
    """`what`, followed by the Python lines that did it, the kernel function's first."""
    # Before Python 3.12 a comprehension has a frame of its own, on the same line.
    places = (place for place, _ in itertools.groupby(site[::-1]))
    lines = (f'\n    File "{file}", line {line}: {linecache.getline(file, line).strip()}' for file, line in places)
    return f"\n  {what}" + "".join(lines)
