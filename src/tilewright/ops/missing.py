"""Names that the API reserves for what is not built yet. Each says so when it is called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


def _missing(name: str, what: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"tilewright.{name} is not available yet: there is no {what}")

    return refuse


enable = _missing("enable", "override of PyTorch's convolutions")
disable = _missing("disable", "override of PyTorch's convolutions")
report = _missing("report", "override of PyTorch's convolutions")
warmup = _missing("warmup", "compiling ahead of a call")
