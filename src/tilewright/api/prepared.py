"""`prepare`: a layer that owns its weights, so that all the work on them alone is done once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.api.public import definition, through_pytorch
from tilewright.ops.execute import call
from tilewright.ops.execute.dispatch import dispatch, is_transformed
from tilewright.ops.execute.held_filters import HeldFilters
from tilewright.ops.op_call import OpCall
from tilewright.ops.request import Request
from tilewright.planning import preferences
from tilewright.runtime import dlpack, emulation
from tilewright.runtime.memo import remember

# The arrays that may be new in each call.
_CHANGING = "residual", "in_scale", "in_shift", "out"

# A server may see new sizes for ever.
MOST_CALLS = 256


def _owned(argument: Any) -> Any:
    """With a copy of each array in it."""
    if type(argument) in (tuple, list):
        return type(argument)(map(_owned, argument))
    if not hasattr(argument, "__dlpack_device__"):
        return argument
    array, kind = dlpack.with_kind("an argument", argument)
    return kind.dense_copy(array.detach() if hasattr(array, "detach") else array)


def _with_batch_norm(batch_norm: Any, alpha: Any, bias: Any) -> tuple[Any, Any]:
    """The alpha and the bias, in fp32, that give `batch_norm(alpha * sum + bias)`."""
    if not isinstance(batch_norm, tuple | list) or len(batch_norm) != 5:
        raise TypeError(
            "batch_norm must be (running_mean, running_var, weight, bias, eps), with None for a missing term"
        )
    (*terms, eps), kind = _owned(batch_norm), dlpack.with_kind("batch_norm's running_mean", batch_norm[0])[1]
    mean, variance, weight, shift, alpha, bias = (
        kind.converted(each, "float32") if hasattr(each, "shape") else each for each in (*terms, alpha, bias)
    )
    if len(shapes := {tuple(each.shape) for each in (mean, variance, weight, shift, bias) if each is not None}) > 1:
        raise ValueError(f"batch_norm's arrays and the bias must have one shape, not {' and '.join(map(str, shapes))}")
    scale = (1 if weight is None else weight) / (variance + eps) ** 0.5
    return alpha * scale, ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)


class PreparedLayer:
    """What `prepare` gives. Call it with an input of any size, and any `residual`, `in_scale`, `in_shift` or `out`."""

    def __init__(self, gather: Callable[..., Request], example: Request, batch_norm: Any) -> None:
        op_call, (_, weight, bias, alpha, _), _ = OpCall.of(example)
        if batch_norm is not None:
            alpha, bias = _with_batch_norm(batch_norm, op_call.alpha if alpha is None else alpha, bias)
        self._gather, self._weights = gather, (weight, bias, alpha)
        self._operation, self._launcher = op_call.operation, partial(HeldFilters, {})
        self._calls: dict[Any, tuple[call.Call, Sequence[float], list[Any], list[int]]] = {}

    def _request(self, input: Any, changing: dict[str, Any]) -> Request:
        op_call, (*_, residual), out = OpCall.of(self._gather(input, **changing))
        return op_call.request([input, *self._weights, residual], out)

    def _planned(self, names: Sequence[str], arrays: Sequence[Any], precision: str | None) -> Any:
        """A call, its numbers, its arrays, and the places among those for the ones that each call brings."""
        structure, numbers, every, asked = self._request(arrays[0], dict(zip(names[1:], arrays[1:], strict=True)))
        places = [0, *map(structure[1].index, names[1:])]
        prepared = call.prepared_with(self._launcher, structure, every, asked or precision)
        return prepared.call, numbers, [None if at in places else each for at, each in enumerate(every)], places

    def __call__(self, input: Any, **changing: Any) -> Any:
        if unknown := [name for name in changing if name not in _CHANGING]:
            raise TypeError(f"a prepared layer takes only {', '.join(_CHANGING)}, and {unknown[0]} goes to prepare")
        changing = {name: each for name in _CHANGING if (each := changing.get(name)) is not None}
        names, given = ("input", *changing), [input, *changing.values()]
        if is_transformed(given):
            return dispatch(self._request(input, changing), through_pytorch)
        arrays, signatures = call.plain_arrays(names, given)
        precision = call.precision_for(self._operation, input)
        key = names, signatures, emulation.chip, preferences.current, signatures[0][0].is_deterministic(), precision
        found = self._calls.get(key) or remember(self._calls, key, self._planned(names, arrays, precision), MOST_CALLS)
        run, numbers, template, places = found
        every = [*template]
        for place, array in zip(places, arrays, strict=True):
            every[place] = array
        result = run(numbers, every)
        return result if arrays is given else call.returned(result, arrays, given)


def prepare(
    function: Callable[..., Any], input: Any, /, *arguments: Any, batch_norm: Any = None, **keywords: Any
) -> PreparedLayer:
    """The layer `function(input, *arguments, **keywords)`, with its own copy of the weights, repacked and folded once.

    `batch_norm` is (running_mean, running_var, weight, bias, eps), and comes before any residual and activation. The
    layer runs once on this input, which compiles its kernels.
    """
    operation, gather = definition(function)
    if operation.kind.is_gradient or keywords.get("out") is not None:
        raise TypeError("prepare takes a convolution, a transposed one or matmul, and leaves out= to each call")
    example = {"residual": keywords.pop("residual", None)}
    owned, named = _owned(arguments), {name: _owned(each) for name, each in keywords.items()}

    def gathered(input: Any, **changing: Any) -> Request:
        return gather(operation, input, *owned, **(named | changing))

    layer = PreparedLayer(gathered, gathered(input), batch_norm)
    layer(input, **example)
    return layer
