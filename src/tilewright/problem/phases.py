"""A transposed convolution as forward ones, so that no inserted zero is multiplied. No value moves.

Input i reaches output i * stride - padding + tap * dilation. So along each axis the outputs fall into `stride` phases,
each of which is a convolution with stride 1 over its own few taps, in reverse. Neighbouring phases that see the same
inputs become one convolution with more filters, if the output's strides allow.

Along a channels-first row the phases alternate in memory, so a launch that wrote only some would cost a read and a
write of them all. There even phases that see different inputs become one, with zeros for the taps that each lacks.

The phases of a layer with groups cannot be joined so, and those of a wide layer are better off sharing copies of its
operands. For those there is `upsampled`, which some kernels take whole.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.problem import Axis, Interleaving, Problem, Tensor, Unsummed, ceil_div, collapsed

# Stands for the filters, in a list of spatial axes.
_FILTERS = -1

# Memory moves in sectors of this size.
SECTOR_BYTES = 32

# Up to so many zeros in each sum take the tensor cores less time than partly written sectors take the memory.
MOST_ZERO_TERMS = 1024
MOST_ZERO_WEIGHTS = 1 << 22

# The outputs that stay in L2 from one phase to the next, and the most runs of samples that are worth their launches.
L2_OUTPUT_BYTES, MOST_RUNS = 28 << 20, 8

# Longer sums hide their stores. On an H200, runs took 19% off sums of 256 terms, and added 16% to those of 2,048.
MOST_STORE_BOUND_TERMS = 512


@dataclass(frozen=True)
class Phases:
    """Along one axis, `width` neighbouring phases with `count` outputs each.

    Each has so many `taps`, the first phase's from `first_tap` on. Its first output sees the inputs from `start` on.
    """

    first: int
    width: int
    count: int
    taps: int = 0
    first_tap: int = 0
    start: int = 0
    # If the phases differ in their taps, this deals out the whole row of them instead.
    interleaving: Interleaving | None = None

    def continues(self, earlier: Phases) -> bool:
        shift = earlier.width
        return self == replace(earlier, first=earlier.first + shift, first_tap=earlier.first_tap + shift, width=1)

    def singly(self) -> list[Phases]:
        return [replace(self, first=self.first + i, first_tap=self.first_tap + i, width=1) for i in range(self.width)]


def _steps(problem: Problem, axis: int) -> tuple[int, int]:
    """From one of a phase's taps to the next: in the filter, and in the input."""
    common = math.gcd(problem.stride[axis], problem.dilation[axis])
    return problem.stride[axis] // common, problem.dilation[axis] // common


def _is_channels_first(output: Tensor) -> bool:
    return not output.block and abs(output.strides[1]) > abs(output.strides[-1])


def _whole_row(problem: Problem) -> Phases | None:
    """All the phases of the last axis as one, where that pays."""
    output, stride, padding = problem.output, problem.stride[-1], problem.padding_before[-1]
    *_, size = problem.output_size
    alternate = _is_channels_first(output) and output.strides[-1] == 1 and stride * output.itemsize <= SECTOR_BYTES
    if not alternate or problem.groups > 1 or problem.dilation[-1] > 1 or size % stride:
        return None
    if problem.epilogue.sums_channels:
        return None
    interleaving, (*others, stored) = Interleaving(stride, lead=-padding % stride), problem.taps
    taps = interleaving.taps(problem.taps)[-1]
    zeros = (taps * stride - stored) * problem.channels * math.prod(map(ceil_div, others, problem.stride))
    if not 0 < zeros <= min(MOST_ZERO_TERMS * stride, MOST_ZERO_WEIGHTS // problem.filters):
        return None
    start = ceil_div(padding, stride) + 1 - taps
    return Phases(0, stride, size // stride, taps, start=start, interleaving=interleaving)


def _runs(problem: Problem, axis: int) -> list[Phases]:
    """The phases that have any input, with neighbours that see the same inputs as one."""
    stride, (tap_step, input_step) = problem.stride[axis], _steps(problem, axis)
    found: list[Phases] = []
    for tap in range(min(problem.taps[axis], tap_step) if problem.input_size[axis] else 0):
        shift, first = divmod(tap * problem.dilation[axis] - problem.padding_before[axis], stride)
        count, taps = ceil_div(problem.output_size[axis] - first, stride), ceil_div(problem.taps[axis] - tap, tap_step)
        phases = Phases(first, 1, count, taps, tap, -shift - (taps - 1) * input_step)
        if count > 0 and shift < count and phases.start < problem.input_size[axis]:
            joins = found and phases.continues(found[-1])
            found.append(replace(earlier := found.pop(), width=earlier.width + 1) if joins else phases)
    return found


def _reached(problem: Problem, axis: int) -> list[Phases]:
    found = _runs(problem, axis)
    whole = _whole_row(problem) if found and axis == problem.rank - 1 else None
    return [whole] if whole else found


def _unreached(problem: Problem, axis: int) -> Iterator[Phases]:
    stride, size, reached = problem.stride[axis], problem.output_size[axis], _reached(problem, axis)
    starts = {phases.first for phases in reached}
    edges = {0, size % stride, min(stride, size), *starts, *(phases.first + phases.width for phases in reached)}
    for first, stop in itertools.pairwise(sorted(edges)):
        if first not in starts:
            yield Phases(first, stop - first, ceil_div(size - first, stride))


def _with_outputs(problem: Problem, view: Callable[[Tensor], Tensor]) -> Problem:
    return replace(problem, output=view(problem.output), epilogue=problem.epilogue.with_images(view))


def _outputs_of(problem: Problem, tensor: Tensor, chosen: Sequence[Phases]) -> Tensor:
    """Those of the first phase of each."""
    for axis, phases in enumerate(chosen):
        tensor = tensor.sliced(2 + axis, phases.first, phases.count, problem.stride[axis])
    return tensor


def _bare_epilogue(problem: Problem, chosen: Sequence[Phases]) -> Problem:
    """For outputs that no tap reaches: sums with no term. The phases of each axis become a batch."""
    widths, ones = [(2 + axis, each.width) for axis, each in enumerate(chosen) if each.width > 1], (1,) * problem.rank

    def view(tensor: Tensor) -> Tensor:
        batch = tuple((width, tensor.strides[dimension]) for dimension, width in widths)
        return replace(_outputs_of(problem, tensor, chosen), batch=batch)

    def empty(tensor: Tensor, rows: int, sizes: Sequence[int]) -> Tensor:
        batch = tuple((width, 0) for _, width in widths)
        return Tensor(tensor.name, tensor.dtype, (rows, 0, *sizes), (0, 1, *[0] * len(sizes)), batch=batch)

    piece = _with_outputs(problem, view)
    input, weight = empty(piece.input, piece.samples, piece.output_size), empty(piece.weight, piece.filters, ones)
    return replace(piece, input=input, weight=weight, stride=ones, padding=((0, 0),) * piece.rank, groups=1)


def _nested(tensor: Tensor, order: Sequence[int], chosen: Sequence[Phases]) -> tuple[Axis, ...]:
    """An output's channels, once it has one for each filter of each phase."""
    return collapsed(
        tensor.axes[1] if axis == _FILTERS else (chosen[axis].width, tensor.strides[2 + axis]) for axis in order
    )


def _stacking(problem: Problem, chosen: Sequence[Phases]) -> list[int]:
    """The most axes whose phases can become filters, the fastest first. Channels may lie in blocks, but no deeper."""
    axes, outputs = range(problem.rank - 1, -1, -1), problem.output_images
    if problem.groups > 1 or problem.output.block or problem.epilogue.sums_channels:
        return [_FILTERS]
    stacks = (axes[:count] for count in range(problem.rank, 0, -1))
    orders = ([*each, _FILTERS] if _is_channels_first(problem.output) else [_FILTERS, *each] for each in stacks)
    return next(order for order in orders if all(len(_nested(each, order, chosen)) <= 2 for each in outputs))


def _unsummed(problem: Problem, chosen: Sequence[Phases], order: Sequence[int]) -> Unsummed | None:
    if not (given := problem.unsummed):
        return None
    each_axis = zip(chosen, given.weight.shape[2:], problem.padding_before, given.factors, strict=True)
    leads = tuple(each.first - (taps - 1 - cropped) - each.start * factor for each, taps, cropped, factor in each_axis)
    return replace(given, leads=leads, phases=tuple(each.width for each in chosen), phases_first=order[0] != _FILTERS)


def _convolution(problem: Problem, chosen: Sequence[Phases], order: Sequence[int]) -> Problem:
    input, weight, padding, steps = problem.input, problem.weight, [], []
    for axis, phases in enumerate(chosen):
        (tap_step, input_step), size = _steps(problem, axis), problem.input_size[axis]
        start, stop = phases.start, phases.start + phases.count + (phases.taps - 1) * input_step
        input = input.sliced(2 + axis, max(start, 0), min(stop, size) - max(start, 0))
        weight = weight if phases.interleaving else weight.sliced(2 + axis, phases.first_tap, phases.taps, tap_step)
        padding.append((max(-start, 0), max(stop - size, 0)))
        steps.append(input_step if phases.taps > 1 else 1)
    interleaving = chosen[-1].interleaving
    piece = replace(
        _with_outputs(problem, lambda tensor: _outputs_of(problem, tensor, chosen)),
        input=input,
        weight=weight,
        stride=(1,) * problem.rank,
        padding=tuple(padding),
        dilation=tuple(steps),
        flipped=math.prod(weight.shape[2:]) > 1 or interleaving is not None,
        interleaving=interleaving,
        structural_padding=any(map(any, padding)),
        unsummed=_unsummed(problem, chosen, order),
    )
    return _stacked(problem, piece, chosen, order) if any(phases.width > 1 for phases in chosen) else piece


def _stacked(problem: Problem, piece: Problem, chosen: Sequence[Phases], order: Sequence[int]) -> Problem:
    def by_filter(tensor: Tensor, tap_strides: Sequence[int]) -> Tensor:
        return tensor.with_rows(
            tensor.axes[0] if axis == _FILTERS else (chosen[axis].width, tap_strides[axis]) for axis in order
        )

    def by_pixel(whole: Tensor) -> Tensor:
        tensor, ((size, stride), *outer) = _outputs_of(problem, whole, chosen), _nested(whole, order, chosen)
        channels = math.prod(count for count, _ in outer) * size, stride
        block = (size, outer[0][1]) if outer else None
        return replace(tensor.with_axes(tensor.axes[0], channels, *tensor.axes[2:]), block=block)

    outputs = _with_outputs(problem, by_pixel)
    epilogue = outputs.epilogue.with_filter_terms(lambda term: by_filter(term, [0] * problem.rank))
    *_, along_row = tap_strides = problem.weight.strides[2:]
    weight = by_filter(piece.weight, (*tap_strides[:-1], 0 if piece.interleaving else along_row))
    return replace(piece, weight=weight, output=outputs.output, epilogue=epilogue)


def _samples_at_once(problem: Problem) -> int:
    """Short channels-first rows share sectors with those of other phases, which must come while L2 still has them."""
    output, row_bytes = problem.output, problem.output_size[-1] * problem.output.itemsize
    shares_sectors = _is_channels_first(output) and row_bytes % SECTOR_BYTES and row_bytes < 4 * SECTOR_BYTES
    runs = ceil_div(output.bytes, L2_OUTPUT_BYTES) if shares_sectors and problem.groups == 1 else 1
    return ceil_div(problem.samples, runs) if runs <= MOST_RUNS else problem.samples


def _of_samples(piece: Problem, first: int, count: int) -> Problem:
    def view(tensor: Tensor) -> Tensor:
        return tensor.sliced(0, first, min(count, piece.samples - first))

    return replace(_with_outputs(piece, view), input=view(piece.input))


def phases(problem: Problem) -> list[Problem]:
    """`problem` has a transposed convolution's stride, padding and dilation, and a weight of (K, C / groups, ...).

    The results write each output once, and the one with the most taps comes first.
    """
    pieces, reached = [], [_reached(problem, axis) for axis in range(problem.rank)]
    for chosen in itertools.product(*reached):
        order = _stacking(problem, chosen)
        apart = ([each] if axis in order else each.singly() for axis, each in enumerate(chosen))
        pieces += [_convolution(problem, each, order) for each in itertools.product(*apart)]
    for axis in range(problem.rank):
        for chosen in itertools.product(*reached[:axis], _unreached(problem, axis)):
            pieces.append(_bare_epilogue(problem, chosen))
    pieces.sort(key=lambda piece: -piece.terms)
    is_bound_by_stores = len(pieces) > 1 and pieces[0].terms <= MOST_STORE_BOUND_TERMS
    if not is_bound_by_stores or (count := _samples_at_once(problem)) == problem.samples:
        return pieces
    return [_of_samples(piece, first, count) for first in range(0, problem.samples, count) for piece in pieces]


def upsampled(problem: Problem) -> Problem | None:
    """All the phases of a strided layer, as one convolution over an input with places between its values.

    None unless the layer has groups or is wide, each output has a term, and each window begins in the input or its
    padding.
    """
    is_wide = max(problem.stride) == 2 and problem.terms > MOST_STORE_BOUND_TERMS * math.prod(problem.stride)
    if problem.groups == 1 and (not is_wide or problem.epilogue.has_two_stages):
        return None
    before = [reach - pad for reach, pad in zip(problem.reach, problem.padding_before, strict=True)]
    skips_outputs = any(taps < stride for taps, stride in zip(problem.taps, problem.stride, strict=True))
    if max(problem.stride) == 1 or max(problem.dilation) > 1 or skips_outputs or min(before) < 0:
        return None
    each_axis = zip(problem.output_size, problem.padding_before, problem.input_size, problem.stride, strict=True)
    after = [max(outputs + pad - (inputs - 1) * stride - 1, 0) for outputs, pad, inputs, stride in each_axis]
    forward = replace(problem, stride=(1,) * problem.rank, padding=tuple(zip(before, after, strict=True)), flipped=True)
    return replace(forward, upsampling=problem.stride, structural_padding=True)


def single_phases(whole: Problem) -> list[Problem]:
    """An `upsampled` layer's phases with none joined, the one with the most taps first. Empty if any has no input."""
    padding = tuple((reach - before, 0) for reach, before in zip(whole.reach, whole.padding_before, strict=True))
    problem = replace(whole, stride=whole.upsampling, padding=padding, upsampling=())
    each_axis = ([each for run in _runs(problem, axis) for each in run.singly()] for axis in range(problem.rank))
    pieces = [_convolution(problem, chosen, [_FILTERS]) for chosen in itertools.product(*each_axis)]
    return sorted(pieces, key=lambda piece: -piece.terms) if len(pieces) == math.prod(problem.stride) else []
