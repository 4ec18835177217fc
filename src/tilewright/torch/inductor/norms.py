"""Puts our operators in the place of a graph's norms, before Inductor breaks them up into reductions.

Group norm and training batch norm reach its table of decompositions whole, however they were called. Instance norm
would arrive as a batch norm over a channels-first copy, so it is found among the calls as the user wrote them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensor

from tilewright.autograd.norms import NORM, NORM_BACKWARD, as_text
from tilewright.kernels.norms.layout import MOST_EXTENT
from tilewright.ops.describe.norm import NormOptions
from tilewright.torch.layer import why_not_there
from tilewright.torch.nodes import hint
from tilewright.torch.norm import why_no_norm, why_norm_not_faster

_aten = torch.ops.aten


def _takes(always: bool, input: Any, *others: Any) -> bool:
    """Our results lie as the input does, which is PyTorch's choice too if that is dense."""
    if why_no_norm(input, *others) or why_not_there(input) or (not always and why_norm_not_faster(input)):
        return False
    is_dense = input.is_contiguous() or input.movedim(1, -1).is_contiguous()
    return bool(is_dense and math.prod(map(hint, input.shape[2:])) < MOST_EXTENT)


def _each_channel(input: Any) -> str:
    return as_text(NormOptions(input.shape[1], across_samples=True))


def _as_pytorch_reads(input: Any) -> Any:
    """On a GPU, PyTorch's group norm is always channels-first."""
    return input if input.is_cpu else input.contiguous()


def _group_norm(input: Any, weight: Any, bias: Any, _n: Any, _c: Any, _pixels: Any, groups: int, eps: float) -> Any:
    options = as_text(NormOptions(groups))
    output, *statistics = NORM(_as_pytorch_reads(input), weight, bias, None, None, None, eps, None, options)
    return output, *(each.to(input.dtype) for each in statistics)


def _batch_norm(input: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    is_training, momentum, eps = options
    arguments = input, weight, bias, None, mean, variance, eps, None if mean is None else momentum
    return tuple(NORM(*arguments, _each_channel(input))) if is_training else None


def _batch_norm_without_running(input: Any, weight: Any, bias: Any, *options: Any) -> Any:
    return _batch_norm(input, weight, bias, None, None, *options)


def _gradients(gradient: Any, input: Any, weight: Any, saved: Sequence[Any], options: str, wanted: Any) -> Any:
    found = NORM_BACKWARD(input, weight, None, None, *(each.contiguous() for each in saved), gradient, options)
    return tuple(each if needed else None for each, needed in zip(found, wanted, strict=True))


def _group_norm_backward(gradient: Any, input: Any, mean: Any, rstd: Any, weight: Any, *options: Any) -> Any:
    *_, groups, wanted = options
    return _gradients(gradient, _as_pytorch_reads(input), weight, (mean, rstd), as_text(NormOptions(groups)), wanted)


def _batch_norm_backward(gradient: Any, input: Any, weight: Any, _mean: Any, _variance: Any, *options: Any) -> Any:
    *saved, is_training, _, wanted = options
    return _gradients(gradient, input, weight, saved, _each_channel(input), wanted) if is_training else None


# Each gives None for a frozen norm, which folds into the convolution before it. With each is the input's position.
_OURS: dict[Any, tuple[Callable[..., Any], int]] = {
    _aten.native_group_norm.default: (_group_norm, 0),
    _aten.native_group_norm_backward.default: (_group_norm_backward, 1),
    _aten._native_batch_norm_legit_functional.default: (_batch_norm, 0),
    _aten._native_batch_norm_legit.no_stats: (_batch_norm_without_running, 0),
    _aten.native_batch_norm_backward.default: (_batch_norm_backward, 1),
}


def _decomposed(target: Any, always: bool, *arguments: Any) -> Any:
    ours, position = _OURS[target]
    tensors = (each for each in arguments if isinstance(each, torch.Tensor))
    found = ours(*arguments) if _takes(always, arguments[position], *tensors) else None
    return found or select_decomp_table()[target](*arguments)


def decompositions(always: bool) -> dict[Any, Callable[..., Any]]:
    return select_decomp_table() | {target: partial(_decomposed, target, always) for target in _OURS}


def _of_functional(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Any, ...]:
    return input, weight, bias, eps, running_mean is running_var is None and use_input_stats is True


def _of_builtin(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, *others: Any, **named: Any
) -> Any:
    named = dict(zip(("use_input_stats", "momentum", "eps"), others, strict=False)) | named
    return _of_functional(input, running_mean, running_var, weight, bias, named["use_input_stats"], eps=named["eps"])


_INSTANCE_NORMS: dict[Any, Callable[..., Any]] = {F.instance_norm: _of_functional, torch.instance_norm: _of_builtin}


def replace_instance_norms(graph: Any, always: bool) -> None:
    """Each becomes a group norm with a group for each channel, unless it has running statistics."""
    for node in [each for each in graph.nodes if each.op == "call_function" and each.target in _INSTANCE_NORMS]:
        input, weight, bias, eps, is_plain = _INSTANCE_NORMS[node.target](*node.args, **node.kwargs)
        examples = [each.meta["example_value"] for each in (input, weight, bias) if each is not None]
        is_plain &= isinstance(eps, float) and all(type(each) is FakeTensor for each in examples)
        if is_plain and _takes(always, *examples):
            with graph.inserting_before(node):
                arguments = graph.call_method("contiguous", (input,)), weight, bias, None, None, None, eps, None
                norm = graph.call_function(NORM, (*arguments, as_text(NormOptions(examples[0].shape[1]))))
            node.target, node.args, node.kwargs = operator.getitem, (norm, 0), {}
