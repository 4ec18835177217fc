"""A call's options as JSON. Exported programs and saved reports hold this text, so it must go on being read."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tilewright.ops.describe import checks
from tilewright.ops.request import DEFAULTS, hashable
from tilewright.problem import activations
from tilewright.problem.activations import Activation


def _spelled(value: Any) -> Any:
    if isinstance(value, Activation):
        return {"steps": value.steps, "result": value.result}
    return value.tolist() if hasattr(value, "ndim") and not isinstance(value, type) else checks.dtype_name(value)


def as_text(options: Mapping[str, Any]) -> str:
    return json.dumps(options, default=_spelled)


def _option(value: Any) -> Any:
    return (
        activations.from_steps(hashable(value["steps"]), value["result"])
        if isinstance(value, dict)
        else hashable(value)
    )


@lru_cache(maxsize=1024)
def from_text(text: str) -> dict[str, Any]:
    return DEFAULTS | {name: _option(value) for name, value in json.loads(text).items()}
