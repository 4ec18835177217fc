"""Takes a call the quickest way that still lets PyTorch see it: as an operator, as an autograd function, or plainly."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.autograd import derivatives, flops, operators, statistics, unfused
from tilewright.ops.describe import OPERATIONS, checks
from tilewright.ops.execute import call
from tilewright.ops.execute.dispatch import dispatch
from tilewright.ops.execute.padded_dgrad import dispatch_dgrad
from tilewright.ops.op_call import OpCall, Tensors
from tilewright.ops.operation import Operation, OpKind
from tilewright.ops.request import Request

_HALVES = torch.float16, torch.bfloat16


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, op_call: OpCall, *tensors: Any) -> Any:
        output = call.execute(*op_call.request(tensors))
        context.save_for_backward(*derivatives.save(context, op_call, tensors, output))
        return output

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        return None, *derivatives.Derivatives(context, perform).backward(gradient, context.needs_input_grad[1:])


class _Computed(torch.autograd.Function):
    """The same for a call that has been made already. Its output comes with the call, where autograd does not look."""

    @staticmethod
    def forward(context: Any, known: tuple[OpCall, Any], *tensors: Any) -> Any:
        op_call, output = known
        context.save_for_backward(*derivatives.save(context, op_call, tensors, output))
        return output

    backward = _Differentiated.backward


class _Transformed(torch.autograd.Function):
    """The same in the form that `torch.func` needs, which is slower to call."""

    backward = _Differentiated.backward

    @staticmethod
    def forward(op_call: OpCall, *tensors: Any) -> Any:
        is_traced = _is_traced([each for each in tensors if each is not None])
        return operators.run(op_call, tensors) if is_traced else call.execute(*op_call.request(tensors))

    @staticmethod
    def setup_context(context: Any, inputs: Tensors, output: Any) -> None:
        saved = derivatives.save(context, inputs[0], inputs[1:], output)
        context.save_for_backward(*saved)
        context.save_for_forward(*saved)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> Any:
        return derivatives.Derivatives(context, perform).forward(tangents)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], op_call: OpCall, *tensors: Any) -> tuple[Any, int]:
        def one(index: int) -> Any:
            own = [
                each if axis is None else each.select(axis, index) for each, axis in zip(tensors, axes[1:], strict=True)
            ]
            return perform(op_call.request(own))

        return torch.stack([one(index) for index in range(info.batch_size)]), 0


@torch.compiler.allow_in_graph
def _transformed_in_graph(name: str, *arguments: Any) -> Any:
    """`_Transformed` on an operator's arguments. Dynamo cannot trace into it, but the tracers after Dynamo can."""
    op_call, tensors = operators.read(OPERATIONS[name], arguments)
    return _Transformed.apply(op_call, *tensors)


def _is_traced(tensors: Tensors) -> bool:
    """Whether PyTorch needs to see an operator, since it records the call, or the tensors may have no memory."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    plain = {torch.Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))
    return not plain or not all(map(torch._C._has_storage, tensors)) or any(map(torch._is_functional_tensor, tensors))


def is_transformed() -> bool:
    """By `torch.func`, or by forward-mode differentiation. `functionalize` takes only operators."""
    if torch._C._are_functorch_transforms_active() and not torch.compiler.is_dynamo_compiling():
        functorch = torch._C._functorch
        return bool(functorch.peek_interpreter_stack().key() != functorch.TransformType.Functionalize)
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def _autocast(tensors: Tensors) -> Tensors:
    """The operands take autocast's type. The other terms may stay in fp32, in which they are added."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype, eligible = torch.get_autocast_dtype(device), [(*_HALVES, torch.float32)] * 2 + [_HALVES] * 3
    return [
        each.to(dtype) if each is not None and each.dtype in types else each
        for each, types in zip(tensors, eligible, strict=True)
    ]


def _check_differentiable(name: str, tensor: Any) -> None:
    if tensor.itemsize == 1:
        raise NotImplementedError(f"a gradient is needed, but there is none where {name} is {tensor.dtype}")


def _needs_gradient(request: Request) -> bool:
    return torch.is_grad_enabled() and any(array.requires_grad for array in request[2])


def _with_statistics(op_call: OpCall, tensors: Tensors, out: Any, traced: bool) -> tuple[Any, ...]:
    """The operators have only one result, so where PyTorch must see them it works out the statistics itself."""
    bare = op_call.with_options(statistics=None)
    if traced or is_transformed() or out is not None:
        checks.one_of("statistics", op_call.options["statistics"], ("channel", "sample"))
        return (output := _perform(bare.request(tensors, out), traced)), *statistics.computed(op_call, output)
    output, *found = call.execute(*op_call.request(tensors := _autocast(tensors)))
    if not (output := _Computed.apply((bare, output), *tensors)).requires_grad:
        return output, *found
    _check_differentiable(op_call.operation.names[0], tensors[0])
    return output, *statistics.attached(op_call, output, found)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _perform(request: Request, traced: bool) -> Any:
    (op_call, tensors, out), transformed = OpCall.of(request), is_transformed()
    is_derived = "unsummed" in op_call.further and (transformed or _needs_gradient(request))
    if by_pytorch := unfused.upsampling if is_derived else unfused.first_step(op_call):
        if not (traced or transformed or torch._C._is_any_autocast_enabled() or _needs_gradient(request)):
            return call.execute(*request)
        op_call = op_call if out is None else op_call.with_options(out_dtype=out.dtype)
        # Describing the call checks it. Dynamo cannot follow that, so there PyTorch's own errors must do.
        if not torch.compiler.is_dynamo_compiling():
            op_call.describe(_autocast(tensors))
        output, *others = by_pytorch(
            lambda own, given: _as_tuple(_perform(own.request(given), traced)), op_call, tensors
        )
        output = output if out is None else out.copy_(output)
        return (output, *others) if others else output
    if op_call.options.get("statistics") is not None:
        return _with_statistics(op_call, tensors, out, traced)
    needs_gradient = _needs_gradient(request)

    if out is not None:
        if needs_gradient or transformed:
            raise NotImplementedError("a gradient may be needed, but there is none through out=: use torch.no_grad()")
        if not traced:
            return call.execute(*request)
        return out.copy_(operators.run(op_call.with_options(out_dtype=out.dtype), tensors))

    tensors = _autocast(tensors)
    if needs_gradient:
        _check_differentiable(op_call.operation.names[0], tensors[0])
    if transformed and torch.compiler.is_dynamo_compiling():
        output = _transformed_in_graph(op_call.operation.name, *operators.arguments(op_call, tensors))
    elif transformed:
        output = _Transformed.apply(op_call, *tensors)
    elif traced:
        output = operators.run(op_call, tensors)
    else:
        output = _Differentiated.apply(op_call, *tensors) if needs_gradient else call.execute(*op_call.request(tensors))
    if needs_gradient:
        _check_differentiable("the output", output)
    return output


def through_pytorch(request: Request) -> Any:
    (operation, *_), _, arrays, _ = request
    if (traced := _is_traced(arrays)) and not torch.compiler.is_dynamo_compiling():
        flops.tell_open_counters()
    if traced or not torch.autograd.profiler._is_profiler_enabled:
        return _perform(request, traced)
    # The profiler shows an operator by itself, and this gives any other call the same name.
    with torch._C._profiler._RecordFunctionFast(f"tilewright::{operation.name}", list(arrays)):
        return _perform(request, traced)


def perform(request: Request) -> Any:
    """Makes a further call, as its public function would."""
    (operation, *_), *_ = request
    return (dispatch_dgrad if operation.kind is OpKind.DGRAD else dispatch)(request, through_pytorch)


def _save(operation: Operation, ctx: Any, inputs: Tensors, output: Any) -> None:
    op_call, tensors = operators.read(operation, inputs)
    if op_call.further or unfused.first_step(op_call):
        raise NotImplementedError("a gradient is needed, but there is none through the operator's further operands")
    ctx.save_for_backward(*derivatives.save(ctx, op_call, tensors, output))


def _backward(context: Any, gradient: Any) -> tuple[Any, ...]:
    gradients = derivatives.Derivatives(context, perform).backward(gradient, context.needs_input_grad[:5])
    return *gradients, *[None] * len(context.needs_input_grad[5:])


for _operation in OPERATIONS.values():
    _name, _setup = f"tilewright::{_operation.name}", partial(_save, _operation)
    torch.library.register_autograd(_name, _backward, setup_context=_setup, lib=operators.library)
