"""The host path: one matrix product for each tap, in fp32 through NumPy's BLAS, a tile of the output at a time."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.lang.types import converted, element_type
from tilewright.problem import AnyProblem, Axis, Interleaving, Ints, Problem, Tensor, WeightGradient, ceil_div
from tilewright.problem.activations import REDUCTIONS
from tilewright.problem.epilogue import NormGradient
from tilewright.problem.prologue import PrologueSpec
from tilewright.tiles.core.spec import IEEE_PROMOTION_TERMS

TILE_ELEMENTS = 1 << 20


def memory_of(tensor: Tensor, address: int, axes: Sequence[Axis] = ()) -> NDArray[Any]:
    """The tensor's memory, along its own axes or along these."""
    span, axes = tensor.span_bytes, axes or tensor.axes
    shape, strides = [size for size, _ in axes], [stride * tensor.itemsize for _, stride in axes]
    memory = np.asarray((ctypes.c_uint8 * len(span)).from_address(address + span.start)) if span else None
    return np.ndarray(shape, tensor.dtype, memory, -span.start, strides if span else None)


def _view(tensor: Tensor, address: int) -> NDArray[Any]:
    """The tensor's memory, with the batch axes first, and last the blocks of channels and the channels in each."""
    first, *rest = tensor.axes
    size, stride = tensor.block or (max(rest[0][0], 1), 0)
    channels = (ceil_div(rest[0][0], size), stride), (size, rest[0][1])
    axes = (*tensor.batch, *(tensor.rows[::-1] or [first]), *rest[1:], *channels)
    view = memory_of(tensor, address, axes)
    # Only tensors that are read have such rows, so a copy will do.
    return view.reshape(first[0], *view.shape[len(tensor.rows) :]) if tensor.rows else view


def _channels(blocks: NDArray[Any], count: int) -> NDArray[Any]:
    return blocks.reshape(*blocks.shape[:-2], math.prod(blocks.shape[-2:]))[..., :count]


def _tiles(problem: Problem) -> Iterator[tuple[slice, ...]]:
    """Boxes of (*batch, samples, *positions), grown from the last dimension until they are full."""
    room = max(TILE_ELEMENTS // max(problem.filters, problem.groups * min(problem.channels, IEEE_PROMOTION_TERMS)), 1)
    cuts = []
    for extent in reversed((*(size for size, _ in problem.output.batch), problem.samples, *problem.output_size)):
        size = min(extent, room)
        cuts.append([slice(start, min(start + size, extent)) for start in range(0, extent, size)])
        room //= size
    return itertools.product(*reversed(cuts))


def _seen(problem: Problem, axis: int, wanted: slice, tap: int) -> tuple[slice, slice | NDArray[np.intp]]:
    """Along one axis: the part of a tile for which a tap sees any input, and the inputs that it sees."""
    size, stride = problem.input_size[axis], problem.stride[axis]
    shift = tap * problem.dilation[axis] - problem.padding_before[axis]
    if problem.padding_mode == "zeros":
        start = max(wanted.start, ceil_div(-shift, stride))
        count = max(min(wanted.stop, ceil_div(size - shift, stride)) - start, 0)
        first = start * stride + shift
        return slice(start - wanted.start, start - wanted.start + count), slice(first, first + count * stride, stride)
    at = np.arange(wanted.start, wanted.stop) * stride + shift
    reflected, wrapped, nearest = size - 1 - abs(size - 1 - abs(at)), at % size, at.clip(0, size - 1)
    return slice(None), {"reflect": reflected, "circular": wrapped, "replicate": nearest}[problem.padding_mode]


def _meeting(
    problem: Problem, outputs: NDArray[Any], input: NDArray[Any], tile: Sequence[slice], tap: Ints
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The outputs of a tile for which a tap is a term, and the inputs that it sees from them."""
    for axis, wanted in enumerate(tile):
        before = (slice(None),) * (input.ndim - 2 - problem.rank + axis)
        reached, seen = _seen(problem, axis, wanted, tap[axis])
        input, count = input[*before, seen], wanted.stop - wanted.start
        if problem.structural_padding and not problem.unsummed:
            outputs = outputs[*before, reached]
        elif input.shape[len(before)] < count:
            # These zeros are terms: they make a NaN of a factor that is not finite.
            padded = np.zeros((*input.shape[: len(before)], count, *input.shape[len(before) + 1 :]), input.dtype)
            padded[*before, reached] = input
            input = padded
    return outputs, input


def _add_tap(
    problem: Problem, sums: NDArray[Any], input: NDArray[Any], filters: NDArray[Any], tile: Sequence[slice], tap: Ints
) -> None:
    """`filters` is (*batch, K, C), and `input` holds only this tile's batch and samples."""
    sums, input = _meeting(problem, sums, input, tile, tap)
    if not sums.size:
        return
    batch, groups, input = filters.shape[:-2], problem.groups, _channels(input, problem.input.shape[1])
    input = input.reshape(*input.shape[:-1], groups, problem.channels)
    filters = filters.reshape(*batch, groups, sums.shape[-1] // groups, problem.channels)
    if problem.channels == 1 and not batch:
        sums += (input.astype(sums.dtype) * filters[..., 0].astype(sums.dtype)).reshape(sums.shape)
        return
    for first in range(0, problem.channels, IEEE_PROMOTION_TERMS):
        rows, columns = (
            each[..., first : first + IEEE_PROMOTION_TERMS].astype(sums.dtype, order="C") for each in (input, filters)
        )
        rows = rows.reshape(*batch, -1, *rows.shape[-2:]).swapaxes(-2, -3)
        sums += (rows @ columns.swapaxes(-1, -2)).swapaxes(-2, -3).reshape(sums.shape)


def _preactivation(
    problem: Problem, sums: NDArray[Any], terms: Mapping[str, Any], tile: tuple[slice, ...]
) -> NDArray[Any]:
    type: Any = np.int32 if problem.output.dtype == "int32" else np.float32
    # int8 sums wrap at 32 bits, as the tensor cores' do.
    value = (sums.astype(np.int64).astype(np.int32) if problem.input.dtype == "int8" else sums).astype(type, copy=False)
    bias, alpha, beta, residual, shift, *_, norm = problem.epilogue
    if shift:
        value = value + terms["shift"].astype(type)
    if alpha:
        value = value * np.asarray(terms["alpha"], type)
    if bias:
        value = value + terms["bias"].astype(type)
    if residual and beta and terms["beta"] and not norm:
        value = value + type(terms["beta"]) * _channels(terms["residual"][tile], problem.filters).astype(type)
    return value


def _function_named(shape: Ints, name: str) -> Any:
    def over_channels(value: Any) -> Any:
        return getattr(np, name)(np.broadcast_to(value, shape), axis=-1, keepdims=True)

    return over_channels if name in REDUCTIONS else getattr(np, name)


def _store(problem: Problem, value: NDArray[Any], terms: Mapping[str, Any], tile: tuple[slice, ...]) -> None:
    """A tile's results, from its preactivation."""
    results, type = {"preactivation": value, "output": value}, value.dtype.type
    if activation := problem.epilogue.activation:
        given = {name: terms[name].astype(type) for name in activation.term_names}
        output = activation.follow(value, partial(_function_named, value.shape), type, terms=given)
        results["output"] = np.broadcast_to(output, value.shape)
    for name in results.keys() & terms.keys():
        padded = np.zeros((*value.shape[:-1], problem.output.shape[1]), terms[name].dtype)
        padded[..., : problem.filters] = converted(results[name], element_type(problem.output.dtype))
        terms[name][tile] = padded.reshape(terms[name][tile].shape)


def _operand(tensor: Tensor, given: Any) -> Any:
    if len(tensor.shape) == 1:
        return _view(tensor.with_axes(*tensor.axes, (1, 1)), given)[:, 0, 0]
    return _view(tensor, given) if tensor.shape else given


def _taps(problem: Problem, weight: NDArray[Any]) -> Iterator[tuple[Ints, slice, NDArray[Any]]]:
    """Each tap, with the filters that have it and their weights (*batch, K, C)."""
    phases, lead = astuple(problem.interleaving or Interleaving(phases=1, lead=0))
    for tap, phase in itertools.product(np.ndindex(problem.taps), range(phases)):
        stored = [count - 1 - at if problem.flipped else at for count, at in zip(problem.taps, tap, strict=True)]
        if problem.interleaving:
            stored[-1] = stored[-1] * phases + phase - lead
            if not 0 <= stored[-1] < weight.shape[-2]:
                continue
        filters = slice(phase, None, phases)
        index: Any = ..., filters, *stored, slice(None)
        yield tap, filters, weight[index]


def _unsummed_taps(problem: Problem, weight: NDArray[Any]) -> Iterator[tuple[Ints, slice, NDArray[Any]]]:
    """The same for the taps that the problem's are sums of."""
    own = problem.unsummed
    assert own is not None
    weight, filters = weight.astype(problem.input.dtype, copy=False), own.weight.shape[0]
    for (index, phase), tap in itertools.product(enumerate(np.ndindex(own.phases)), np.ndindex(weight.shape[1:-1])):
        seen = tuple(sum(parts) // factor for *parts, factor in zip(own.leads, phase, tap, own.factors, strict=True))
        in_turn, together = slice(index, None, math.prod(own.phases)), slice(index * filters, (index + 1) * filters)
        yield seen, in_turn if own.phases_first else together, weight[:, *tap]


@np.errstate(all="ignore")
def _through_prologue(prologue: PrologueSpec, input: NDArray[Any], terms: Mapping[str, Any]) -> NDArray[Any]:
    value = input.astype(np.float64)
    for name, each in prologue.terms.items():
        term = np.expand_dims(terms[each.name].astype(np.float64), tuple(range(1, input.ndim - 2)))
        value = value * term if name == "scale" else value + term
    value = prologue.activation.follow(value, partial(getattr, np), float) if prologue.activation else value
    return np.broadcast_to(value, input.shape).astype(input.dtype)


def moments_of(image: NDArray[Any], sets: int) -> NDArray[Any]:
    """(sets, channels, MOMENTS), for an image whose channels come last."""
    values = image.astype(np.float64).reshape(sets, -1, image.shape[-1])
    count, variance = values.shape[1], values.var(1)
    return np.stack(np.broadcast_arrays(count, values.mean(1), variance * count, variance), axis=-1)


def _norm_sums(norm: NormGradient, gradient: NDArray[Any], terms: Mapping[str, Any]) -> NDArray[Any]:
    """The gradient is (sets, pixels, channels)."""
    gradient = gradient.astype(np.float64)
    mean, rstd, weight, bias = (
        terms[each.name].astype(np.float64).repeat(gradient.shape[2] // each.shape[1], axis=2) if each else missing
        for each, missing in zip(norm[:4], (0, 1, 1, 0), strict=True)
    )
    normed = (terms["residual"].reshape(gradient.shape) - mean) * rstd
    if norm.derivative:
        gradient = norm.derivative.follow(normed * weight + bias, partial(getattr, np), float, gradient)
    return np.stack([gradient.sum(1), (gradient * normed).sum(1)] * 2, axis=-1)


def _convolve(problem: Problem, operands: Sequence[Any]) -> None:
    terms = {tensor.name: _operand(tensor, given) for tensor, given in zip(problem.operands, operands, strict=True)}
    taps, tensor = (_unsummed_taps, problem.unsummed.weight) if problem.unsummed else (_taps, problem.weight)
    input, output, weight = terms[problem.input.name], terms["output"], terms[tensor.name]
    input = _through_prologue(problem.prologue, input, terms) if problem.prologue else input
    weight, batch_axes = _channels(weight, problem.channels), len(problem.output.batch)
    # float64 holds sums of int8 products exactly, and unlike the integers it has a fast product.
    sum_type = np.float64 if problem.input.dtype == "int8" else np.float32
    with np.errstate(all="ignore"):
        for tile in _tiles(problem):
            *pixels, _, _ = output[tile].shape
            sums = np.zeros((*pixels, problem.filters), sum_type)
            for tap, filters, weights in taps(problem, weight[tile[:batch_axes]]):
                _add_tap(
                    problem, sums[..., filters], input[tile[: batch_axes + 1]], weights, tile[batch_axes + 1 :], tap
                )
            _store(problem, _preactivation(problem, sums, terms, tile), terms, tile)
        if moments := problem.epilogue.moments:
            norm, sets = problem.epilogue.norm, moments.shape[0]
            values = output.reshape(sets, -1, problem.filters)
            memory_of(moments, operands[-2])[...] = (
                _norm_sums(norm, values, terms) if norm else moments_of(values, sets)
            )


def _weight_gradient(layer: Problem, addresses: Sequence[int]) -> None:
    """In float64, since the sums may have millions of terms."""
    gradient, input, weight = map(_view, (layer.output, layer.input, layer.weight), addresses)

    def by_group(array: NDArray[Any], count: int) -> NDArray[np.float64]:
        return array.astype(np.float64, order="C").reshape(-1, layer.groups, count).swapaxes(0, 1)

    with np.errstate(all="ignore"):
        for tap in np.ndindex(layer.taps):
            sums = np.zeros((layer.groups, layer.group_filters, layer.channels))
            for samples, *tile in _tiles(layer) if layer.pixels else ():
                reached, seen = _meeting(layer, gradient[samples, *tile], input[samples], tile, tap)
                sums += by_group(reached, layer.group_filters).swapaxes(1, 2) @ by_group(seen, layer.channels)
            weight[:, *tap, 0] = sums.reshape(layer.filters, layer.channels)


def compute(problem: AnyProblem, operands: Sequence[Any]) -> None:
    """Takes the values of the problem's numbers, and the addresses of its arrays."""
    if isinstance(problem, WeightGradient):
        _weight_gradient(problem.layer, operands)
        if problem.sums_bias:
            gradient, bias = _view(problem.layer.output, operands[0]), _operand(problem.operands[-1], operands[-1])
            bias[problem.output.size :] = gradient.sum(tuple(range(gradient.ndim - 1)), np.float64)
    else:
        _convolve(problem, operands)
