"""A norm's backward pass: two sums for each part, their merge, and the input's gradient.

With g the gradient before the activation, and n = (input - mean) * rstd, the sums are of g and of g * n. Added up for a
channel, they are the gradients of the bias and the weight. Times the weight and averaged over a group, they are A and
B, and the input's gradient is rstd * (weight * g - A - B * n).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.norms.forward import PARTS_IN_FLIGHT, start_merging
from tilewright.kernels.norms.terms import Operands, Terms
from tilewright.kernels.norms.walks import Walk
from tilewright.lang import Array, Int, Value, Variable, f32
from tilewright.problem.activations import Activation
from tilewright.problem.norm import SUMS
from tilewright.targets import Chip
from tilewright.tiles.epilogue.epilogue import activated


def _before_activation(derivative: Activation | None, gradients: list[Value], arguments: list[Value]) -> list[Value]:
    pairs = zip(arguments, gradients, strict=True)
    return [activated(derivative, *each) for each in pairs] if derivative else gradients


def norm_sums(
    chip: Chip,
    kind: type[Walk],
    splits: Value,
    width: Value,
    derivative: Activation | None,
    gradient: Array,
    input: Array,
    parts: Array,
    residual: Array | None = None,
    residual_gradient: Array | None = None,
    **operands: Any,
) -> None:
    """The activation's argument is worked out again from the input. A residual's gradient is g."""
    walk = kind(chip, input, splits, width, from_end=True)
    terms = Terms(walk, Operands(**operands))
    plain, weighted = ([Variable(name, 0.0) for _ in terms.mean] for name in ("plain", "weighted"))
    for place, (gradients, values, residuals) in walk.vectors(gradient, input, residual):
        gradients = _before_activation(derivative, gradients, terms.applied(values, residuals))
        if residual_gradient:
            walk.store(residual_gradient, place, gradients)
        for index, each in enumerate(gradients):
            plain[index] += each
            weighted[index] += each * (values[index] - terms.mean[index])
    rstd, plain_total, weighted_total = walk.totals(terms.rstd, plain, weighted)
    parts.store_vector((*walk.part, 0), [plain_total, weighted_total * rstd], walk.holds_part)


def _block_sums(count: Int, threads: int, sums_of: Callable[[Value, Value], Sequence[Value]]) -> list[Value]:
    """Adds up `sums_of(index, mask)` over so many indices."""
    totals = [Variable("total", 0.0) for _ in range(SUMS)]
    for first in lang.loop(0, count, threads * PARTS_IN_FLIGHT):
        indices = [first + lang.thread_index() + each * threads for each in range(PARTS_IN_FLIGHT)]
        for sums in [sums_of(index, index < count) for index in indices]:
            for total, each in zip(totals, sums, strict=True):
                total += each
    return [*map(lang.block_sum, totals)]


def merge_sums(
    chip: Chip,
    is_long: bool,
    parts: Array,
    group_sums: Array,
    weight: Array | None = None,
    weight_gradient: Array | None = None,
    bias_gradient: Array | None = None,
) -> None:
    """`parts` is (sets, channels, parts, sums), and `group_sums` is (sums, sets, groups).

    There is a block for each channel, and then one for each group of each set. Unless they are long, each is one warp.
    """
    (sets, channels, each_parts, _), groups = parts.shape, group_sums.shape[2]
    threads = start_merging(chip, is_long, channels + sets * groups)
    block, leads = lang.block_index(), lang.thread_index() == 0

    with lang.when(block < channels):

        def of_channel(index: Value, mask: Value) -> list[Value]:
            return parts.load_vector((index // each_parts, block, index % each_parts, 0), SUMS, mask)

        totals = _block_sums(sets * each_parts, threads, of_channel)
        for result, total in zip((bias_gradient, weight_gradient), totals, strict=True):
            if result:
                result.store(block, total.to(result.dtype), leads)
    with lang.otherwise():
        own_set, group, size = (block - channels) // groups, (block - channels) % groups, channels // groups

        def of_group(index: Value, mask: Value) -> list[Value]:
            channel = group * size + index // each_parts
            sums = parts.load_vector((own_set, channel, index % each_parts, 0), SUMS, mask)
            return [each * weight.load((0, channel), mask).to(f32) for each in sums] if weight else sums

        for index, total in enumerate(_block_sums(size * each_parts, threads, of_group)):
            group_sums.store((index, own_set, group), total, leads)


def merge_channel_sums(chip: Chip, is_long: bool, parts: Array, moments: Array) -> None:
    """Adds up what a convolution has left: `parts` is (sets times channels, parts, sums or more)."""
    threads, block = start_merging(chip, is_long, parts.shape[0]), lang.block_index()
    totals = _block_sums(parts.shape[1], threads, lambda index, mask: parts.load_vector((block, index, 0), SUMS, mask))
    moments.store_vector((block, 0), totals * 2, lang.thread_index() == 0)


def norm_input_gradient(
    chip: Chip,
    kind: type[Walk],
    splits: Value,
    width: Value,
    derivative: Activation | None,
    gradient: Array,
    input: Array,
    input_gradient: Array,
    plain_sums: Array | None = None,
    weighted_sums: Array | None = None,
    **operands: Any,
) -> None:
    """One pass of `scale * g + slope * input + offset`. A frozen norm has no sums, and only the first term."""
    walk = kind(chip, input, splits, width, from_end=False)
    terms, slopes, offsets = Terms(walk, Operands(**operands)), [], []
    if plain_sums and weighted_sums:
        samples, rows, columns, sets, groups = (
            lang.constant(each, lang.i32).to(f32) for each in (*input.shape, *plain_sums.shape)
        )
        share = sets * groups / (samples * rows * columns)
        for mean, rstd, a, b in zip(terms.mean, terms.rstd, *map(walk.terms, (plain_sums, weighted_sums)), strict=True):
            slopes.append(-share * b * rstd * rstd)
            offsets.append(-share * a * rstd - slopes[-1] * mean)
    for place, (gradients, values) in walk.vectors(gradient, input):
        gradients = _before_activation(derivative, gradients, terms.applied(values, []))
        results = [each * scale for each, scale in zip(gradients, terms.scale, strict=True)]
        if slopes:
            results = [
                own + lang.multiply_add(*each) for own, *each in zip(results, values, slopes, offsets, strict=True)
            ]
        walk.store(input_gradient, place, results)
