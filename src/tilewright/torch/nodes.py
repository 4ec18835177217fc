"""What the backend asks of the nodes of Inductor's graphs."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

CONVERT = torch.ops.prims.convert_element_type.default


def value(node: Node) -> Any:
    """A tensor with no memory that stands for the node's."""
    return node.meta["val"]


def same(first: Any, second: Any) -> bool:
    """Of sizes or shapes, whatever their symbols stand for."""
    return bool(statically_known_true(sym_eq(first, second)))


def hint(size: Any) -> int:
    """What a size is in the call that is being compiled."""
    return int(size if isinstance(size, int) else size.node.hint)


def measurers(node: Node) -> list[Node]:
    """The users that take only a size of it."""
    return [user for user in node.users if user.target == torch.ops.aten.sym_size.int]


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if user not in measurers(node)]
