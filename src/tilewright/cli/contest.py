"""What a benchmark compares for one layer: its operands, our call, the peers' calls and the exact result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F

import tilewright
from tilewright.cli.results import Method
from tilewright.cli.suite import Layer

Call = Callable[..., Any]
Operands = Sequence[Any]

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}

# 8-bit operands are drawn with this deviation, which fills int8's range. `alpha` then scales the sums back.
EIGHT_BIT_DEVIATION = 32


@dataclass(frozen=True)
class Contest:
    """The operands are an input and a weight, and then any bias and residual."""

    layer: Layer
    method: Method
    device: str = "cuda"

    @property
    def _is_product(self) -> bool:
        return self.layer.op in ("matmul", "linear")

    @property
    def _is_8_bit(self) -> bool:
        return bool(DTYPES[self.method.dtype].itemsize == 1)

    @property
    def _weight_scale(self) -> float:
        return float((self.layer.c // self.layer.groups * torch.Size(self.layer.taps).numel()) ** -0.5)

    @property
    def _alpha(self) -> float:
        return self._weight_scale / EIGHT_BIT_DEVIATION**2 if self._is_8_bit else 1.0

    def _normal(self, *shape: int, scale: float = 1.0) -> Any:
        values, dtype = torch.randn(shape, device=self.device), DTYPES[self.method.dtype]
        return ((values * EIGHT_BIT_DEVIATION).clamp(-127, 127) if self._is_8_bit else values * scale).to(dtype)

    def _bare_operands(self) -> Operands:
        layer, normal, scale = self.layer, self._normal, self._weight_scale
        if layer.op == "matmul":
            return normal(layer.n, layer.c), normal(layer.c, layer.k, scale=scale)
        if layer.op == "linear":
            return normal(layer.n, layer.c), normal(layer.k, layer.c, scale=scale).T
        outer, inner = (layer.c, layer.k) if layer.is_transposed else (layer.k, layer.c)
        weight = normal(outer, *layer.taps, inner // layer.groups, scale=scale)
        operands = normal(layer.n, *layer.size, layer.c).movedim(-1, 1), weight.movedim(-1, 1)
        if self.method.layout == "channels-last" and len(layer.size) > 1:
            return operands
        return [operand.clone(memory_format=torch.contiguous_format) for operand in operands]

    def operands(self) -> Operands:
        operands = self._bare_operands()
        if not (self.method.residual or self.method.activation):
            return operands
        bias = torch.randn(
            self.layer.k, device=self.device, dtype=torch.float16 if self._is_8_bit else operands[0].dtype
        )
        if not self.method.residual:
            return *operands, bias
        return *operands, bias, self._like_output(operands)

    def _like_output(self, operands: Operands) -> Any:
        output = self._pytorch(*(each.to("meta") for each in self.for_peers(operands)))
        values = torch.randn(output.movedim(1, -1).shape, device=self.device, dtype=output.dtype).movedim(-1, 1)
        return values.contiguous() if operands[0].is_contiguous() else values

    def work(self, operands: Operands, results: Operands) -> tuple[int, int]:
        """The least FLOP and bytes of one call."""
        pixels = operands[0].numel() // self.layer.c if self.layer.is_transposed else results[0].numel() // self.layer.k
        return 2 * pixels * operands[1].numel(), sum(tensor.nbytes for tensor in (*operands, *results))

    def for_peers(self, operands: Operands) -> Operands:
        """PyTorch has no 8-bit convolution, so it gets the same values, scaled, in fp16."""
        if not self._is_8_bit or (self.method.activation and len(operands) > 2):
            return operands
        x, w = (each.half() / EIGHT_BIT_DEVIATION for each in operands[:2])
        return x, w * self._weight_scale, *operands[2:]

    @cached_property
    def _window(self) -> tuple[Any, ...]:
        layer = self.layer
        if layer.is_transposed:
            return layer.stride, layer.padding, 0, layer.groups, layer.dilation
        return () if self._is_product else (layer.stride, layer.padding, layer.dilation, layer.groups)

    @cached_property
    def _our_function(self) -> Call:
        function: Call = getattr(tilewright, "matmul" if self._is_product else self.layer.op)
        if self.method.accumulate != "fp32":
            function = partial(function, accumulate=self.method.accumulate)
        return partial(function, alpha=self._alpha, out_dtype=torch.float16) if self._is_8_bit else function

    def ours(self, x: Any, w: Any, bias: Any = None, residual: Any = None) -> Any:
        if bias is None:
            return self._our_function(x, w, None, *self._window)
        activation = self.method.activation or "relu"
        return self._our_function(x, w, bias, *self._window, residual=residual, activation=activation)

    def _pytorch(self, x: Any, w: Any, bias: Any = None, residual: Any = None) -> Any:
        if self._is_product:
            y = torch.matmul(x, w) if bias is None else torch.addmm(bias, x, w)
        else:
            y = getattr(F, self.layer.op)(x, w, bias, *self._window)
        return y if residual is None else y.add_(residual).relu_()

    def peers(self) -> list[Call]:
        """The fastest of them counts."""
        if self.method.activation:
            return [lambda x, w, bias: self.ours(x, w)]
        if self.method.residual and self.layer.op in ("conv2d", "conv3d"):
            fused = torch.cudnn_convolution_add_relu
            return [self._pytorch, lambda x, w, bias, residual: fused(x, w, residual, 1.0, bias, *self._window)]
        return [self._pytorch]

    def exact(self, *operands: Any) -> Any:
        x, w, *rest = (operand.double() for operand in operands)
        y, name = self._pytorch(x, w * self._alpha, *rest), self.method.activation
        if name is None:
            return y
        return F.gelu(y, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)(y)


class Training(Contest):
    """The forward pass and both gradients, each side through autograd. The last operand is the output's gradient."""

    def operands(self) -> Operands:
        operands = self._bare_operands()
        return *operands, self._like_output(operands)

    def work(self, operands: Operands, results: Operands) -> tuple[int, int]:
        flops, size_bytes = super().work(operands[:2], results[:1])
        return 3 * flops, 3 * size_bytes

    def _step(self, forward: Call, x: Any, w: Any, gradient: Any) -> Operands:
        leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
        y = forward(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, gradient)

    def ours(self, *operands: Any) -> Any:
        return self._step(super().ours, *operands)

    def peers(self) -> list[Call]:
        return [partial(self._step, self._pytorch)]

    def exact(self, *operands: Any) -> Any:
        return self._step(self._pytorch, *(operand.double() for operand in operands))


def contest_for(layer: Layer, method: Method, device: str = "cuda") -> Contest:
    return (Training if method.training else Contest)(layer, method, device)
