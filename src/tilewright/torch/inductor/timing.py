"""With tuning on, the backend times a layer beside PyTorch's before it takes it on a chip that is new to us.

On Hopper it never asks: a bare layer's time would leave out the passes that fusing saves.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_map

from tilewright.autograd.operators import cudnn_preferences
from tilewright.ops.execute.precompile import undeferred
from tilewright.torch.eager import contender
from tilewright.torch.eager.routes import backward_route, forward_route
from tilewright.torch.layer import Layer
from tilewright.torch.nodes import hint, value


def is_timed(layer: Layer) -> bool:
    return cudnn_preferences().tuning and contender.contested_on(layer.input, is_backward=False) is not None


def _real(example: Any) -> Any:
    """An argument at the sizes that are being compiled. Tensors are channels-last, as both sides make them."""
    if not isinstance(example, torch.Tensor):
        return hint(example) if isinstance(example, torch.SymInt) else example
    first, *others = map(hint, example.shape)
    generator = torch.Generator(example.device)
    values = torch.randn(
        first, *others[1:], *others[:1], generator=generator, dtype=example.dtype, device=example.device
    )
    return values.movedim(-1, 1) if others else values


def why_slower(node: Node) -> str | None:
    """Times a convolution's node, or its backward's, on both sides. Says why it stays with PyTorch, if it does."""
    with unset_fake_temporarily(), undeferred(), torch.no_grad():
        arguments = tree_map(_real, map_arg(node.args, value))
        theirs = partial(node.target, *arguments)
        if node.target == torch.ops.aten.convolution_backward.default:
            gradient, input, weight, _, *options, wanted = arguments
            route = backward_route(Layer(input, weight, *options), gradient, wanted, False, theirs)
        else:
            input, weight, bias, *options = arguments
            route = forward_route(Layer(input, weight, *options), bias, False, theirs)
    return None if route.run else route.record.why
