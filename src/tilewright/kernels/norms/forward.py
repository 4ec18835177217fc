"""A norm's forward pass: the moments of each part of the input, their merge for each group, and the output."""

from __future__ import annotations

from functools import reduce
from typing import Any

from tilewright import lang
from tilewright.kernels.norms.terms import Operands, Terms
from tilewright.kernels.norms.walks import Walk, block_threads
from tilewright.lang import Array, Int, Value, Variable, f32
from tilewright.problem.activations import Activation
from tilewright.problem.norm import MOMENTS
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.epilogue.epilogue import activated
from tilewright.tiles.epilogue.moments import Distances, Moments

PARTS_IN_FLIGHT = 4


def _median(a: Value, b: Value, c: Value) -> Value:
    return lang.maximum(lang.minimum(a, b), lang.minimum(lang.maximum(a, b), c))


def norm_moments(chip: Chip, kind: type[Walk], splits: Value, width: Value, input: Array, parts: Array) -> None:
    """Distances are summed from the median of three values, which one outlier does not move.

    The walk starts at the end, which the kernel before has left in L2, and leaves the start there for `normalise`.
    """
    walk = kind(chip, input, splits, width, from_end=True)
    sums, seen = [Distances(_median(*each)) for each in zip(*walk.probes(input), strict=True)], Variable("seen", 0.0)
    for _, (values,) in walk.vectors(input):
        seen += 1.0
        for own, value in zip(sums, values, strict=True):
            own.add(value - own.pivot)
    totals = walk.totals(*zip(*((each.pivot, seen, each.plain, each.squares) for each in sums), strict=True))
    parts.store_vector((*walk.part, 0), [*Moments.about(*totals), 0.0], walk.holds_part)


def _merged(parts: Array, threads: int) -> Moments:
    """The moments of this block's group of `parts`, which is (groups, parts, moments).

    Each thread merges its own parts by Chan's formula, and then the block merges its threads'.
    """
    count, mean, m2 = kept = [Variable(name, 0.0) for name in Moments._fields]
    for first in lang.loop(0, parts.shape[1], threads * PARTS_IN_FLIGHT):
        indices = [first + lang.thread_index() + each * threads for each in range(PARTS_IN_FLIGHT)]
        loaded = [parts.load_vector((lang.block_index(), each, 0), MOMENTS, each < parts.shape[1]) for each in indices]
        merged = reduce(Moments.merged, [Moments(*each[:3]) for each in loaded], Moments(*kept))
        for variable, value in zip(kept, merged, strict=True):
            variable.set(value)
    total = lang.block_sum(count)
    pivot = lang.block_sum(mean * (count / total))
    distances = count * (mean - pivot)
    return Moments.about(pivot, total, lang.block_sum(distances), lang.block_sum(m2 + distances * (mean - pivot)))


def start_merging(chip: Chip, is_long: bool, blocks: Int) -> int:
    """Sets a merging kernel's grid, and gives a block's threads: one warp, unless the merge `is_long`."""
    threads = block_threads(chip) if is_long else chip.lanes
    lang.grid(blocks, threads)
    follow_previous_kernel(chip)
    return threads


def merge_moments(chip: Chip, is_long: bool, parts: Array, moments: Array) -> None:
    count, mean, m2 = _merged(parts, start_merging(chip, is_long, parts.shape[0]))
    moments.store_vector((lang.block_index(), 0), [count, mean, m2, m2 / count], lang.thread_index() == 0)


def _store_terms(
    threads: int, mean: Value, rstd: Value, terms: Array, weight: Array | None, bias: Array | None
) -> None:
    """The scale and shift of each channel of this block's group. `terms` is (2, sets, groups, channels of a group)."""
    _, _, groups, size = terms.shape
    own_set, group = lang.block_index() // groups, lang.block_index() % groups
    for first in lang.loop(0, size, threads):
        with lang.when((index := first + lang.thread_index()) < size):
            scale = rstd * weight.load(group * size + index).to(f32) if weight else rstd
            shift = lang.multiply_add(-mean, scale, bias.load(group * size + index).to(f32) if bias else 0.0)
            for kind, term in enumerate((scale, shift)):
                terms.store((kind, own_set, group, index), term)


def norm_statistics(
    chip: Chip, is_long: bool, parts: Array, eps: Value, momentum: Value | None = None, **arrays: Array
) -> None:
    """The `arrays` have a value for each group: mean and rstd; copies of those in another type, as saved_mean and
    saved_rstd; and running_mean and running_variance, with where their new values go. There may also be `terms` to
    fill, from any weight and bias."""
    threads = start_merging(chip, is_long, parts.shape[0])
    group, leads = lang.block_index(), lang.thread_index() == 0
    running = {name: each.load(group, leads).to(f32) for name, each in arrays.items() if name.startswith("running")}
    count, mean, m2 = _merged(parts, threads)
    rstd = lang.rsqrt(m2 / count + eps)
    results = {"mean": mean, "rstd": rstd, "saved_mean": mean, "saved_rstd": rstd}
    if momentum is not None:
        for name, latest in (("running_mean", mean), ("running_variance", m2 / (count - 1))):
            results[f"new_{name}"] = (1 - momentum) * running[name] + momentum * latest
    for name in (each for each in results if each in arrays):
        arrays[name].store(group, results[name].to(arrays[name].dtype), leads)
    if "terms" in arrays:
        _store_terms(threads, mean, rstd, arrays["terms"], arrays.get("weight"), arrays.get("bias"))


def _save_running(chip: Chip, operands: Operands, saved_mean: Array, saved_rstd: Array) -> None:
    """PyTorch's frozen batch norm also returns the statistics that it used."""
    assert operands.variance
    assert operands.eps is not None
    threads, channels = block_threads(chip), saved_mean.shape[0]
    for first in lang.loop(lang.block_index() * threads, channels, lang.block_count() * threads):
        with lang.when((channel := first + lang.thread_index()) < channels):
            rstd = lang.rsqrt(operands.variance.load((0, channel)).to(f32) + operands.eps)
            saved_mean.store(channel, operands.mean.load((0, channel)).to(saved_mean.dtype))
            saved_rstd.store(channel, rstd.to(saved_rstd.dtype))


def normalise(
    chip: Chip,
    kind: type[Walk],
    splits: Value,
    width: Value,
    activation: Activation | None,
    input: Array,
    output: Array,
    residual: Array | None = None,
    saved_mean: Array | None = None,
    saved_rstd: Array | None = None,
    **operands: Any,
) -> None:
    """One pass of `activation(scale * input + shift + residual)`."""
    walk = kind(chip, input, splits, width, from_end=False)
    terms = Terms(walk, given := Operands(**operands))
    for place, (values, residuals) in walk.vectors(input, residual):
        walk.store(output, place, [activated(activation, each) for each in terms.applied(values, residuals)])
    if saved_mean and saved_rstd:
        _save_running(chip, given, saved_mean, saved_rstd)
