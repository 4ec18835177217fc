"""What becomes of a problem's input before it is multiplied."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.problem.activations import Activation
from tilewright.problem.tensor import Tensor


class PrologueSpec(NamedTuple):
    """`activation(scale * input + shift)`, rounded to the input's type. The terms are (samples or 1, channels).

    Padding comes after it, so zeros stay zeros.
    """

    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: Activation | None = None

    @property
    def terms(self) -> dict[str, Tensor]:
        """In the order in which a call passes them."""
        return {name: each for name, each in (("scale", self.scale), ("shift", self.shift)) if each}

    def tuning_key(self) -> dict[str, Any]:
        return {"terms": [*self.terms], "activation": self.activation and [name for name, *_ in self.activation.steps]}
