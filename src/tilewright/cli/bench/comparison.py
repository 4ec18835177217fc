"""What a benchmark compares for one problem: its operands, our call, the peers' calls and the exact result."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch

from tilewright.cli.bench import calls
from tilewright.cli.bench.calls import EIGHT_BIT_DEVIATION, Call, Operands
from tilewright.cli.bench.results import TOLERANCES, Method
from tilewright.cli.problems import Case


class Comparison:
    """One forward or gradient call, ours beside PyTorch's on the same operands."""

    passes = 1

    def __init__(self, case: Case, method: Method, device: str) -> None:
        self._is_8_bit = case.operands[0].itemsize == 1
        if self._is_8_bit and case.result.dtype != "int32":
            case = case.with_call(alpha=case.op_call.alpha * calls.weight_scale(case) / EIGHT_BIT_DEVIATION**2)
        self._case, self._method, self._device = case, method, device
        self.ours, self._pytorch = calls.ours(case), calls.pytorchs(case)

    @property
    def tolerance(self) -> float:
        case = self._case
        roundings = ["float32", case.operands[0].dtype, case.result.dtype, case.op_call.precision]
        roundings += compress(["8 bits", "fp16 sums"], [self._is_8_bit, case.problem.allows_fp16_sums])
        return max(bound for name, bound in TOLERANCES.items() if name in roundings)

    def operands(self) -> Operands:
        return calls.random_operands(self._case, self._device)

    def for_peers(self, operands: Operands) -> Operands:
        """PyTorch has no 8-bit convolution, so it gets the same values, scaled, in fp16. Its weight holds `alpha`."""
        if self._method.activation:
            return operands
        (x, w, *rest), alpha = operands, self._case.op_call.alpha
        if self._is_8_bit:
            x, w = (each.half() / EIGHT_BIT_DEVIATION for each in (x, w))
            alpha = calls.weight_scale(self._case)
        return x, w.to(x.dtype) if alpha == 1 else w.to(x.dtype) * alpha, *(each.to(x.dtype) for each in rest)

    def peers(self) -> list[Call]:
        """The fastest of them counts."""
        case, options, padding = self._case, self._case.op_call.options, calls.even_padding(self._case)
        if self._method.activation:
            bare = calls.ours(
                replace(case.with_call(activation=None), arrays={n: t for n, t in case.arrays.items() if n != "bias"})
            )
            return [lambda x, w, bias, *rest: bare(x, w, *rest)]
        fusable = case.operation.name in ("conv2d", "conv3d") and padding and options["padding_mode"] == "zeros"
        if not (fusable and case.op_call.activation == "relu" and list(case.arrays)[2:] == ["bias", "residual"]):
            return [self._pytorch]
        window = options["stride"], padding, options["dilation"], options["groups"]
        fused = torch.cudnn_convolution_add_relu
        return [self._pytorch, lambda x, w, bias, residual: fused(x, w, residual, case.op_call.beta, bias, *window)]

    def exact(self, *operands: Any) -> Any:
        x, w, *rest = (operand.double() for operand in operands)
        return self._pytorch(x, w * self._case.op_call.alpha, *rest)


def _step(forward: Call, x: Any, w: Any, gradient: Any) -> Operands:
    leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = forward(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, gradient)


class Training(Comparison):
    """The forward pass and both gradients, each side through autograd. The last operand is the output's gradient."""

    passes = 3

    def __init__(self, case: Case, method: Method, device: str) -> None:
        super().__init__(case, method, device)
        self.ours, self._pytorch = partial(_step, self.ours), partial(_step, self._pytorch)

    def operands(self) -> Operands:
        return *super().operands(), calls.random_like(self._case.result, self._device)


def comparison_for(case: Case, method: Method, device: str = "cuda") -> Comparison:
    return (Training if method.training else Comparison)(case, method, device)
