"""Decides, once for each distinct call of PyTorch's convolution, where it runs, and prepares it if it is ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.ops import call, checks, kernel_call
from tilewright.ops.autograd.operators import wishes
from tilewright.ops.autograd.products import untransposed
from tilewright.ops.autograd.recipe import Recipe
from tilewright.ops.request import DEFAULTS, OPERATIONS
from tilewright.problem import Tensor, channels_last, row_major
from tilewright.records import Record, Settings, seen
from tilewright.runtime import emulation
from tilewright.runtime.arrays import PyTorch
from tilewright.runtime.engines import why_no_kernels


@dataclass
class Layer:
    """The arguments that `aten::convolution` and its backward share."""

    input: Any
    weight: Any
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    @property
    def name(self) -> str:
        return f"conv{'_transpose' * self.transposed}{self.weight.dim() - 2}d"

    @property
    def window(self) -> dict[str, Any]:
        lists = {name: tuple(getattr(self, name)) for name in ("stride", "padding", "dilation", "output_padding")}
        return lists | {"groups": self.groups}

    @property
    def recipe(self) -> Recipe:
        return Recipe(OPERATIONS[self.name], DEFAULTS | self.window)

    def why_no_problem(self, *others: Any) -> str | None:
        input, tensors = self.input, [self.input, self.weight, *(each for each in others if each is not None)]
        if any((each.device, each.dtype) != (input.device, input.dtype) for each in tensors):
            return "its operands differ in device or type"
        if self.name not in OPERATIONS or input.dim() != self.weight.dim():
            return "it is not a batch in one to three dimensions"
        return _why_not_these(tensors)

    def why_not_ours(self, *others: Any) -> str | None:
        return self.why_no_problem(*others) or _why_not_there(self.input)

    def is_channels_last(self, bias: Any = None) -> bool:
        """As PyTorch's results would be. That depends on which of its kernels it would choose, so it is asked."""
        backend = torch._C._select_conv_backend(
            self.input, self.weight, bias, transposed=self.transposed, **self.window
        )
        input, weight = self.input, self.weight
        if weight.dim() == 3:
            input, weight = input.new_empty(1, 1, 1, 1), weight.unsqueeze(2)
        return torch._C._conv_determine_backend_memory_format(input, weight, backend) != torch.contiguous_format

    def problem(self, suffix: str, bias: Any, **operands: Tensor) -> Settings:
        """The operands go by their roles in this layer: input, weight or output."""
        (n, c, *size), (outer, inner, *taps) = self.input.shape, self.weight.shape
        sizes = {
            "n": n,
            "c": c,
            "k": inner * self.groups if self.transposed else outer,
            "size": (*size,),
            "taps": (*taps,),
        }
        precision = PyTorch().default_precision(self.input.dtype, "conv") or "ieee"
        types = {"dtype": checks.dtype_name(self.input.dtype), "precision": precision, "bias": int(bias is not None)}
        window = {name: value for name, value in self.window.items() if self.transposed or name != "output_padding"}
        return {"op": self.name + suffix} | sizes | window | types | _layouts(operands)

    def record(self, suffix: str, ran_on: str, why: str, problems: Sequence[Settings] = ()) -> Record:
        input = self.input
        last = input.dim() > 1 and input.movedim(1, -1).is_contiguous()
        layout = "channels-first" if input.is_contiguous() else "channels-last" if last else "strided"
        operands = tuple(input.shape), tuple(self.weight.shape), checks.dtype_name(input.dtype), layout
        return seen.enter(
            Record(self.name + suffix, *operands, **self.window, ran_on=ran_on, why=why, _problems=tuple(problems))
        )


def _described(tensor: Any) -> Tensor:
    return Tensor("operand", "uint8", tuple(tensor.shape), tensor.stride())


def _layouts(operands: dict[str, Tensor]) -> Settings:
    """One name if it gives all their strides."""
    for name, last in (("channels-first", False), ("channels-last", True)):
        if all(each.strides == _dense(each.shape, last).strides for each in operands.values()):
            return {"layout": name}
    return {f"{role}_layout": each.strides for role, each in operands.items()}


def _why_not_these(tensors: Sequence[Any]) -> str | None:
    if (dtype := checks.dtype_name(tensors[0].dtype)) not in checks.FLOATS:
        return f"it is in {dtype}"
    return "it is empty" if any(0 in each.shape for each in tensors) else None


def _why_not_there(tensor: Any) -> str | None:
    if tensor.is_cuda:
        return why_no_kernels(tensor.device.index)
    return None if tensor.is_cpu and emulation.current else f"it is on the {tensor.device.type.upper()}"


def why_not_ours(*tensors: Any) -> str | None:
    return _why_not_these(tensors) or _why_not_there(tensors[0])


@dataclass(slots=True)
class Route:
    record: Record
    run: Callable[..., Any] | None = None

    def __call__(self, arrays: Sequence[Any]) -> Any:
        assert self.run is not None
        self.record.count += kernel_call.deferred.get() is None
        return self.run((), arrays)

    def passed_on(self, original: Any, *arguments: Any) -> Any:
        self.record.count += kernel_call.deferred.get() is None
        return original.call_boxed(*arguments)


def _dense(shape: Sequence[int], last: bool) -> Tensor:
    return Tensor.dense("result", "uint8", tuple(shape), (channels_last if last else row_major)(len(shape)))


def _prepared(recipe: Recipe, tensors: Sequence[Any], last: bool, kernels: list[str]) -> call.Call:
    """Its result is dense, with the channels `last` or first. The names of its kernels join the list."""
    structure, _, arrays, _ = recipe.request([*tensors, None, None, None][:5])
    prepared = call.prepared(structure, arrays, wishes())
    kernels += [piece.plans[0].kernel for piece in prepared.pieces if not piece.will_tune] or ["the tuner's choice"]
    ours, wanted = prepared.result, _dense(prepared.result.shape, last)
    shape, strides = wanted.shape, wanted.strides
    if ours.strides == strides:
        return prepared.call
    if ours.lies_as(wanted):
        return lambda *arguments: prepared.call(*arguments).as_strided_(shape, strides)
    return lambda numbers, arrays: arrays[0].new_empty_strided(shape, strides).copy_(prepared.call(numbers, arrays))


def _refusal(layer: Layer, bias: Any, gradient: Any = None) -> str | None:
    if reason := layer.why_no_problem(bias, gradient):
        return reason
    try:
        layer.is_channels_last(bias)
        shape = layer.recipe.describe([layer.input, layer.weight, bias, None, None])[1].shape
    except (ValueError, TypeError, RuntimeError) as error:
        return f"its input is bad: {error}"
    return None if gradient is None or gradient.shape == shape else "its gradient has the wrong shape"


def _why_ours(kernels: Sequence[str]) -> str:
    return "by " + ", ".join(dict.fromkeys(kernels))


def forward_route(layer: Layer, bias: Any) -> Route:
    if reason := _refusal(layer, bias):
        return Route(layer.record("", "PyTorch", reason))
    problems = [layer.problem("", bias, input=_described(layer.input), weight=_described(layer.weight))]
    if reason := _why_not_there(layer.input):
        return Route(layer.record("", "PyTorch", reason, problems))
    kernels: list[str] = []
    run = _prepared(layer.recipe, [layer.input, layer.weight, bias], layer.is_channels_last(bias), kernels)
    return Route(layer.record("", "tilewright", _why_ours(kernels), problems), run)


def backward_route(layer: Layer, gradient: Any, wanted: Sequence[bool]) -> Route:
    if reason := _refusal(layer, None, gradient):
        return Route(layer.record("_backward", "PyTorch", reason))
    kernels: list[str] = []
    last, rank, recipe = layer.is_channels_last(), layer.weight.dim() - 2, layer.recipe
    dense, others = _dense(gradient.shape, last), [0, *range(2, rank + 2)]
    # As in PyTorch, a gradient that lies otherwise is copied: it may be one broadcast value.
    is_dense = (gradient.movedim(1, -1) if last else gradient).is_contiguous()
    output = _described(gradient) if is_dense else dense
    problems = [layer.problem("_input", None, weight=_described(layer.weight), output=output)] * wanted[0]
    problems += [layer.problem("_weight", None, input=_described(layer.input), output=output)] * wanted[1]
    if reason := _why_not_there(layer.input):
        return Route(layer.record("_backward", "PyTorch", reason, problems))
    recipe, reached = untransposed(recipe, gradient.shape) if layer.transposed else (recipe, None)

    def operands(gradient: Any, input: Any, weight: Any) -> list[list[Any]]:
        """Of the input's gradient, and of the weight's."""
        if not is_dense:
            gradient = gradient.new_empty_strided(dense.shape, dense.strides).copy_(gradient)
        if reached:
            return [[gradient[reached], weight], [input, gradient[reached]]]
        return [[gradient, weight], [gradient, input]]

    names = f"conv{rank}d" + "_input" * (not layer.transposed), f"conv{rank}d_weight"
    shapes, examples = (layer.input.shape, layer.weight.shape), operands(gradient, layer.input, layer.weight)
    calls = [
        needed and _prepared(recipe._replace(operation=OPERATIONS[name]).with_options(size=shape), pair, last, kernels)
        for needed, name, shape, pair in zip(wanted, names, shapes, examples, strict=False)
    ]

    def run(numbers: Sequence[float], arrays: Sequence[Any]) -> tuple[Any, ...]:
        results = [each(numbers, pair) if each else None for each, pair in zip(calls, operands(*arrays), strict=True)]
        return *results, arrays[0].sum(others, dtype=arrays[0].dtype) if wanted[2] else None

    return Route(layer.record("_backward", "tilewright", _why_ours(kernels or ["a sum"]), problems), run)
