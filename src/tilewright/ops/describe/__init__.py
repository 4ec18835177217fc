"""Checks a call's arguments, and describes it as a `Problem`. No value is read."""

from functools import cache

from tilewright.ops.describe import conv, conv_transpose, gradients, matmul
from tilewright.ops.operation import Operation, OpKind

_ALL = *conv.OPERATIONS, *conv_transpose.OPERATIONS, *gradients.OPERATIONS, matmul.OPERATION
OPERATIONS = {each.name: each for each in _ALL}


@cache
def operation_for(kind: OpKind, rank: int) -> Operation:
    return OPERATIONS[kind.named(rank)]
