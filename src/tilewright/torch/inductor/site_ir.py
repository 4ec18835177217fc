"""A site as a node of Inductor's IR, the code that it writes, and the buffers that it is passed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tilewright.runtime.arrays import PyTorch
from tilewright.torch.inductor.sites import Operand, Site


def _expression(size: Any) -> Any:
    return V.graph.sizevars.simplify(size.node.expr) if isinstance(size, torch.SymInt) else size


def _text(part: Any, wrapper: Any) -> str:
    """Python's source for a part of a definition. The classes that it names are imported into the graph's code."""
    if isinstance(part, type):
        wrapper.add_import_once(f"from {part.__module__} import {part.__name__} as Tw{part.__name__}")
        return f"Tw{part.__name__}"
    if not isinstance(part, tuple | list):
        return pexpr(part) if isinstance(part, sympy.Expr) else repr(part)
    items = ", ".join(_text(each, wrapper) for each in part)
    if hasattr(part, "_fields"):
        return f"{_text(type(part), wrapper)}({items})"
    return f"({items},)" if len(part) == 1 else f"({items})"


class SiteKernel(ir.ExternKernel):
    """A site in Inductor's IR. It is an instance of `kind`, whose constructor takes the `definition` and `others`."""

    def __init__(self, layout: Any, buffers: Sequence[Any], kind: type[Site], definition: Any, *others: Any) -> None:
        self._kind, self._others = kind, others
        self._definition = tree_map(_expression, definition)
        sizes = [each for each in tree_leaves(self._definition) if isinstance(each, sympy.Expr)]
        # As constant arguments, the symbols are passed on to whatever partition of the graph the site is put in.
        symbols = sorted({symbol for size in sizes for symbol in size.free_symbols}, key=str)
        super().__init__(None, layout, self.unwrap_storage(buffers), constant_args=symbols)
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        if not symbols and PyTorch().gpu(self.get_device()) is not None:
            # Inductor's own work leaves the other cores idle for a long time yet.
            plain = tree_map_only(sympy.Expr, int, self._definition)
            kind({}, str(self.get_device()), lambda: plain, *others).begin_compiling()

    def writes_to(self, buffers: Sequence[Any]) -> None:
        """Marks those of its buffers that are results."""
        self.mutation_outputs = [
            ir.MutationOutput(ir.NoneLayout(device=self.get_device()), each, self) for each in buffers
        ]

    def should_allocate(self) -> bool:
        return not isinstance(self.layout, ir.NoneLayout)

    def has_side_effects(self) -> bool:
        """A site with no output of its own writes to its arguments, or is there to be counted."""
        return not self.should_allocate()

    def codegen(self, wrapper: Any) -> None:
        site, symbols = f"tw_site_{wrapper.next_kernel_suffix()}", tuple(self.constant_args)
        definition = f"lambda {', '.join(map(str, symbols))}: {_text(self._definition, wrapper)}"
        arguments = "globals()", repr(str(self.get_device())), definition, *map(repr, self._others)
        wrapper.header.writeline(f"{site} = {_text(self._kind, wrapper)}({', '.join(arguments)})")
        names = [_passed(each) for each in self.inputs]
        if self.should_allocate():
            names.append(self.name)
        else:
            wrapper.writeline(f"{self.name} = None")
        wrapper.writeline(f"{site}({', '.join([_text(symbols, wrapper), *names])})")


def _is_plain_view(buffer: Any) -> bool:
    """Whether it is its buffer's elements at an offset. Otherwise it is a whole buffer, or a view as another type."""
    return isinstance(buffer, ir.ReinterpretView) and buffer.get_dtype() == V.graph.get_dtype(buffer.get_name())


def _passed(buffer: Any) -> str:
    return buffer.get_name() if _is_plain_view(buffer) else buffer.codegen_reference()


def laid_out(lowered: Any, example: Any) -> tuple[Any, Operand]:
    """A lowered tensor in memory, with the strides that the graph gave it."""
    realized = ir.ExternKernel.require_exact_strides(lowered, [*map(_expression, example.stride())])
    buffer = ir.InputsKernel.unwrap_storage_for_input(ir.ExternKernel.realize_input(realized))
    offset = V.graph.sizevars.simplify(buffer.get_layout().offset) if _is_plain_view(buffer) else 0
    return buffer, operand_of(example, offset * example.itemsize)


class Stored:
    """Lays each lowered tensor out once. Inductor would store a cheap one again for each call that reads it."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Any, tuple[Any, Operand]]] = {}

    def laid_out(self, lowered: Any, example: Any) -> tuple[Any, Operand]:
        if id(lowered) not in self._found:
            # The tensor is kept too, so that no other gets its id.
            self._found[id(lowered)] = lowered, laid_out(lowered, example)
        return self._found[id(lowered)][1]


def operand_of(example: Any, offset_bytes: Any = 0) -> Operand:
    return Operand(example.dtype, tuple(example.shape), tuple(example.stride()), offset_bytes)


def layout_of(example: Any) -> Any:
    sizes, strides = ([sympy.sympify(_expression(size)) for size in each] for each in (example.shape, example.stride()))
    return ir.FixedLayout(example.device, example.dtype, sizes, strides)


def buffers_and_arguments(
    stored: Stored, examples: Sequence[Any], lowered: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """A call's buffers, and its arguments as a definition has them.

    An example that is an `Operand` already lies in the buffer that is lowered in its place.
    """
    buffers, arguments = [], []
    for each, example in zip(lowered, examples, strict=True):
        if isinstance(example, torch.Tensor):
            each, example = stored.laid_out(each, example)
        if isinstance(example, Operand):
            buffers.append(each)
        arguments.append(example)
    return buffers, arguments


def new_tensor(example: Any) -> Any:
    layout = layout_of(example)
    return lowering.empty_strided(layout.size, layout.stride, dtype=example.dtype, device=example.device)


def view_of(buffer: Any, example: Any) -> Any:
    """The view of a whole buffer that the example is of its own."""
    layout = layout_of(example)
    return lowering.as_strided(buffer, layout.size, layout.stride, _expression(example.storage_offset()))
