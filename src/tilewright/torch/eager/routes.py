"""Decides, once for each distinct call of PyTorch's convolution, where it runs, and prepares it if it is ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from tilewright.autograd.operators import cudnn_preferences
from tilewright.ops.backward import cropped, gradient_calls
from tilewright.ops.execute import call
from tilewright.ops.execute.kernel_call import Launcher
from tilewright.ops.execute.precompile import deferral
from tilewright.ops.op_call import OpCall
from tilewright.ops.operation import OpKind
from tilewright.planning import store
from tilewright.problem import VECTOR_BYTES, Tensor
from tilewright.records import Record, Settings, seen
from tilewright.runtime.arrays import PyTorch
from tilewright.torch.eager import contender
from tilewright.torch.layer import (
    Layer,
    dense_result,
    described,
    kernel_names,
    weight_and_bias,
    why_not_faster,
    why_not_there,
)


class Route(NamedTuple):
    """With nothing to `run`, the call is PyTorch's. A route that `is_provisional` holds for this one call."""

    record: Record
    run: call.Call | None = None
    pieces: Sequence[Launcher] = ()
    is_provisional: bool = False


def _prepared_as_described(op_call: OpCall, tensors: Sequence[Any], pieces: list[Launcher]) -> call.Prepared:
    """A planned call, with the result's strides as the operation gives them. Its pieces join the list."""
    structure, _, arrays, _ = op_call.request(tensors)
    prepared = call.prepared(structure, arrays, cudnn_preferences())
    pieces += prepared.pieces
    is_aligned = all(each.alignment_bytes == VECTOR_BYTES for each in prepared.saved.arrays)
    if is_aligned and op_call.operation.kind is not OpKind.WGRAD_AND_BIAS:
        seen.has_short_form(prepared.saved)
    return prepared


def _prepared(op_call: OpCall, tensors: Sequence[Any], last: bool, pieces: list[Launcher]) -> call.Call:
    """Its result is dense, with the channels `last` or first."""
    prepared = _prepared_as_described(op_call, tensors, pieces)
    ours, wanted = prepared.result, dense_result(prepared.result.shape, last)
    shape, strides = wanted.shape, wanted.strides
    if ours.strides == strides:
        return prepared.call
    if ours.lies_as(wanted):
        return lambda *arguments: prepared.call(*arguments).as_strided_(shape, strides)
    return lambda numbers, arrays: arrays[0].new_empty_strided(shape, strides).copy_(prepared.call(numbers, arrays))


def _refusal(layer: Layer, bias: Any, gradient: Any = None) -> str | None:
    if reason := layer.why_no_problem(bias, gradient):
        return reason
    if any(not PyTorch().is_plain(each) for each in (layer.input, layer.weight, bias, gradient) if each is not None):
        return "its operands are not plain memory"
    try:
        layer.is_channels_last(bias)
        shape = layer.op_call.describe([layer.input, layer.weight, bias])[1].shape
    except (ValueError, TypeError, RuntimeError) as error:
        return f"its input is bad: {error}"
    return None if gradient is None or gradient.shape == shape else "its gradient has the wrong shape"


class Offer(NamedTuple):
    """A call that our kernels can take, unless it stays `by_rule`. `record` takes where it runs, and why.

    `prepare` gives a function of the `numbers` and the `arrays`, and adds its pieces to a list.
    """

    input: Any
    is_backward: bool
    by_rule: str | None
    record: Callable[[str, str], Record]
    problems: Sequence[Settings]
    arrays: Sequence[Any]
    prepare: Callable[[list[Launcher]], call.Call]
    numbers: Sequence[float] = ()

    def route(self, why_left: str | None = None) -> Route:
        if why_left:
            return Route(self.record("PyTorch", why_left))
        pieces: list[Launcher] = []
        run = self.prepare(pieces)
        return Route(self.record("tilewright", kernel_names(pieces)), run, pieces)


def _offer(layer: Layer, suffix: str, problems: Sequence[Settings], *rest: Any) -> Offer:
    by_rule = why_not_there(layer.input) or why_not_faster(layer.input, layer.groups)
    return Offer(layer.input, bool(suffix), by_rule, partial(layer.record, suffix, problems=problems), problems, *rest)


def decided(offer: Offer, always: bool, theirs: Callable[[], Any]) -> Route:
    """Routes a call by both sides' times, where tuning has them or can take them. Otherwise by the chip's rule."""
    input, by_rule = offer.input, offer.by_rule
    if (reason := why_not_there(input)) or always:
        return offer.route(reason)
    if not offer.problems or not (chip := contender.contested_on(input, offer.is_backward)):
        return offer.route(by_rule)
    subject = contender.subject(offer.problems)
    if times := store.load_times(subject, chip):
        return offer.route(contender.why_lost(times))
    if not cudnn_preferences().tuning:
        return offer.route(by_rule)
    if contender.is_capturing():
        return offer.route(by_rule)._replace(is_provisional=True)
    if deferral.get():
        # `warmup` compiles our contenders, and then runs its function again.
        return offer.route()._replace(is_provisional=True)
    times = contender.time_both(partial(offer.prepare([]), offer.numbers, offer.arrays), theirs, input.device)
    store.save_times(subject, chip, times)
    return offer.route(contender.why_lost(times))


def forward_route(layer: Layer, bias: Any, always: bool, theirs: Callable[[], Any]) -> Route:
    """`theirs` makes the call on PyTorch's own kernel."""
    if reason := _refusal(layer, bias):
        return Route(layer.record("", "PyTorch", reason))
    problems = [layer.problem("", bias, input=described(layer.input), weight=described(layer.weight))]
    arrays = [layer.input, layer.weight] if bias is None else [layer.input, layer.weight, bias]
    prepare = partial(_prepared, layer.op_call, arrays, layer.is_channels_last(bias))
    return decided(_offer(layer, "", problems, arrays, prepare), always, theirs)


def _prepared_gradients(
    layer: Layer, gradient: Any, copy: Tensor | None, wanted: Sequence[bool], pieces: list[Launcher]
) -> call.Call:
    """If there is a `copy`, each call first gives the gradient its strides."""
    calls, reached = gradient_calls(layer.op_call, layer.input.shape, layer.weight.shape, gradient.shape)
    last, others, dtype = layer.is_channels_last(), (0, *range(2, gradient.dim())), gradient.dtype

    def operands(gradient: Any, input: Any, weight: Any) -> list[Sequence[Any]]:
        """The two operands of each of the calls."""
        if copy:
            gradient = gradient.new_empty_strided(copy.shape, copy.strides).copy_(gradient)
        tensors = input, weight, cropped(gradient, reached)
        return [each.pick(tensors) for each in calls]

    both = layer.weight_and_bias_call(last) if wanted[1] and wanted[2] else None
    pairs, weight = operands(gradient, layer.input, layer.weight), dense_result(layer.weight.shape, last)
    to_both = both and _prepared_as_described(both, pairs[1], pieces).call
    to_input, to_weight = [
        _prepared(each.op_call, pair, last, pieces) if needed else None
        for needed, each, pair in zip((wanted[0], wanted[1] and not both), calls, pairs, strict=True)
    ]

    def run(numbers: Sequence[float], arrays: Sequence[Any]) -> tuple[Any, ...]:
        for_input, for_weight = operands(*arrays)
        of_input = to_input(numbers, for_input) if to_input else None
        if to_both:
            return of_input, *weight_and_bias(to_both(numbers, for_weight), weight)
        return (
            of_input,
            to_weight(numbers, for_weight) if to_weight else None,
            arrays[0].sum(others, dtype=dtype) if wanted[2] else None,
        )

    return run


def backward_route(
    layer: Layer, gradient: Any, wanted: Sequence[bool], always: bool, theirs: Callable[[], Any]
) -> Route:
    if reason := _refusal(layer, None, gradient):
        return Route(layer.record("_backward", "PyTorch", reason))
    last = layer.is_channels_last()
    # As in PyTorch, a gradient that lies otherwise is copied: it may be one broadcast value.
    is_dense = (gradient.movedim(1, -1) if last else gradient).is_contiguous()
    copy = None if is_dense else dense_result(gradient.shape, last)
    output = copy or described(gradient)
    each_gradient = (
        layer.problem("_input", None, weight=described(layer.weight), output=output),
        layer.problem("_weight", None, input=described(layer.input), output=output),
    )
    problems, arrays = list(compress(each_gradient, wanted)), [gradient, layer.input, layer.weight]
    prepare = partial(_prepared_gradients, layer, gradient, copy, wanted)
    return decided(_offer(layer, "_backward", problems, arrays, prepare), always, theirs)
