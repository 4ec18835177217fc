"""A convolution's prologue as one pass: `activation(scale * input + shift)`, into a dense copy in the workspace."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import lang
from tilewright.kernels.norms.walks import Walk
from tilewright.lang import Array, Number, Value
from tilewright.problem.activations import Activation
from tilewright.targets import Chip
from tilewright.tiles.epilogue.epilogue import activated


def prologue(
    chip: Chip,
    kind: type[Walk],
    splits: Value,
    width: Value,
    activation: Activation | None,
    input: Array,
    output: Array,
    scale: Array | None = None,
    shift: Array | None = None,
) -> None:
    walk = kind(chip, input, splits, width, from_end=False)
    scales: Sequence[Number] = walk.terms(scale) if scale else [1.0] * walk.vector
    # Adding -0.0 changes nothing, not even a zero's sign.
    shifts: Sequence[Number] = walk.terms(shift) if shift else [-0.0] * walk.vector
    for place, (values,) in walk.vectors(input):
        arguments = (lang.multiply_add(*each) for each in zip(values, scales, shifts, strict=True))
        walk.store(output, place, [activated(activation, each) for each in arguments])
