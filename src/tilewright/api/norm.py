"""Group norm, with PyTorch's arguments and a fused residual and activation."""

from __future__ import annotations

from numbers import Real
from typing import Any

from tilewright.ops.describe import checks
from tilewright.ops.describe.norm import NormOptions
from tilewright.ops.execute.dispatch import concerns_pytorch, is_sharded
from tilewright.ops.execute.norm_call import execute_norm
from tilewright.ops.request import hashable_activation


def group_norm(
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    residual: Any = None,
    activation: Any = None,
) -> Any:
    """As PyTorch's function of this name, for an `input` of (N, C, ...). With C groups it is an instance norm.

    The result is `activation(norm + residual)`, worked out in fp32 and rounded once. It has the input's type, and is
    channels-last if the input is.
    """
    if type(eps) is not float and not isinstance(eps, Real):
        raise TypeError(f"eps must be a number, not {eps!r}")
    activation = hashable_activation(activation)
    options = NormOptions(checks.integer("num_groups", num_groups, least=1), activation=activation)
    arrays = {"input": input, "weight": weight, "bias": bias, "residual": residual}
    if concerns_pytorch([each for each in arrays.values() if each is not None] or [input]):
        if is_sharded([*arrays.values()]):
            from tilewright.autograd.sharded.norms import through_shards

            return through_shards(options, float(eps), [*arrays.values()])
        from tilewright.autograd import norms

        return norms.through_pytorch(options, float(eps), [*arrays.values()])
    return execute_norm(options, {"eps": float(eps)}, arrays)[0]
