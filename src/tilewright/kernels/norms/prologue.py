"""A convolution's prologue as one pass: `activation(scale * input + shift)`, into a dense copy in the workspace."""

from __future__ import annotations

from tilewright.kernels.norms.walks import Walk
from tilewright.lang import Array, Value
from tilewright.problem.activations import Activation
from tilewright.targets import Chip
from tilewright.tiles.epilogue.epilogue import through_prologue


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
    scales, shifts = (walk.terms(each) if each else None for each in (scale, shift))
    for place, (values,) in walk.vectors(input):
        walk.store(output, place, through_prologue(activation, values, scales, shifts))
