"""What a whole model's layers may give up of their accuracy."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.ops.describe import checks
from tilewright.ops.request import DEFAULTS


class Permissions(NamedTuple):
    """Each is the keyword of `conv2d` that has its name."""

    winograd: bool = False
    accumulate: str = "fp32"

    @classmethod
    def checked(cls, winograd: Any = False, accumulate: Any = "fp32") -> Permissions:
        checks.allowances(accumulate, "ieee", winograd)
        return cls(bool(winograd), accumulate)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value != DEFAULTS[name]}
