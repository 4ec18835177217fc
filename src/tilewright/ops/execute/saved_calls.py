"""Every distinct call that the process has planned, exactly as it was made. A saved report lists them for a bundle."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilewright.ops import options_text
from tilewright.ops.execute.precompile import Needed
from tilewright.ops.request import DEFAULTS, Structure
from tilewright.problem import Tensor
from tilewright.problem.norm import Norm
from tilewright.runtime.engines import GpuEngine

# A server may see new shapes for ever.
MOST_CALLS = 16_384


class SavedCall(NamedTuple):
    """`op` is an operation's name, "norm", or the name of a pass that a compiled graph launches by itself."""

    op: str
    arrays: tuple[Tensor, ...]
    options: str = "{}"

    def __str__(self) -> str:
        arrays = ", ".join(f"{each.name} {each.shape} {each.dtype}" for each in self.arrays if each.shape)
        return f"{self.op} of {arrays or 'weights'}" + (f" with {self.options}" if self.options != "{}" else "")

    def row(self) -> dict[str, object]:
        arrays = {each.name: [each.dtype, each.shape, each.strides, each.alignment_bytes] for each in self.arrays}
        return {"op": self.op, "arrays": options_text.as_text(arrays), "options": self.options}


def of_operation(structure: Structure, tensors: Mapping[str, Tensor], precision: str | None) -> SavedCall:
    """`numbers` has the types of a call's alpha and beta. Their values change no kernel."""
    operation, _, numbers, activation, *values = structure
    named = zip(operation.options, values, strict=True)
    options = {name: each for name, each in named if name not in DEFAULTS or each != DEFAULTS[name]}
    others = {"activation": activation, "precision": precision, "numbers": numbers}
    options |= {name: each for name, each in others.items() if each}
    return SavedCall(operation.name, tuple(tensors.values()), options_text.as_text(options))


def of_norm(norm: Norm) -> SavedCall:
    """The last arrays are its results."""
    options = {name: getattr(norm, name) for name in ("groups", "across_samples", "activation")}
    return SavedCall(
        "norm", (*norm.inputs, *norm.results), options_text.as_text(options | {"results": len(norm.results)})
    )


made: dict[SavedCall, None] = {}


def enter(call: SavedCall, needed: Iterable[Needed] = ()) -> None:
    """Lists a call. If a bundle lacks what it needs, this is where the call can be named."""
    if len(made) < MOST_CALLS:
        made[call] = None
    for engine, plan in needed:
        if isinstance(engine, GpuEngine) and engine.bundle:
            engine.check_bundle((launch.kernel for launch in plan.launches), call)
