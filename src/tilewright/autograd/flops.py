"""Tells PyTorch's `FlopCounterMode` what our operators cost: two operations for each product, as for its own."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tilewright.autograd import operators
from tilewright.ops.describe import OPERATIONS
from tilewright.ops.operation import Operation


def _flops(operation: Operation, *arguments: Any, out_val: Any = None) -> Any:
    op_call, tensors = operators.read(operation, arguments)
    return operation.flops(op_call.describe(tensors)[0])


_FORMULAS = {getattr(torch.ops.tilewright, name): partial(_flops, each) for name, each in OPERATIONS.items()}

for _operator, _formula in _FORMULAS.items():
    flop_counter.register_flop_formula(_operator, get_raw=True)(_formula)


def tell_open_counters() -> None:
    """A counter copies the formulas when it is made, which may be before the first call has imported this module."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), flop_counter.FlopCounterMode):
            counter.flop_registry = _FORMULAS | counter.flop_registry
