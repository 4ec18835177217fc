"""Takes a copy of an exported program apart for a pass, and puts it together again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Node
from torch.utils._sympy.symbol import SymT, symbol_is_type

from tilewright.runtime import emulation
from tilewright.targets import H100


def decomposed(program: ExportedProgram, table: Mapping[Any, Any]) -> ExportedProgram:
    """A new program with no mutation, which shares the weights. No view in it counts on a tensor's strides."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must be what torch.export.export gives, not {type(program).__name__}")
    with torch.no_grad():
        copy = program.run_decompositions(dict(table))
    view_to_reshape(copy.graph_module)
    # PyTorch adds ranges for sizes that the graph does not hold, and would warn of each whenever it is loaded.
    for symbol in copy.range_constraints.keys() - program.range_constraints.keys():
        if symbol_is_type(symbol, SymT.SIZE):
            del copy.range_constraints[symbol]
    return copy


@contextmanager
def editing(program: ExportedProgram) -> Iterator[None]:
    """A program on the CPU is planned as for an H100, unless another chip is being emulated."""
    values = (node.meta.get("val") for node in program.graph.nodes)
    is_on_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in values)
    chip = nullcontext() if is_on_gpu or emulation.chip else emulation.emulate(H100.target, H100.sms)
    # Without Python's dispatcher, some operators would fix a dynamic size at its example's.
    with chip, enable_python_dispatcher(), torch.no_grad():
        yield


def rebuilt(
    program: ExportedProgram, inputs: Sequence[Any], state: dict[str, Any], constants: dict[str, Any]
) -> ExportedProgram:
    """After a pass on its graph, whose results may be other nodes now. `inputs` has a spec for each placeholder."""
    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    outputs = [
        replace(spec, arg=replace(spec.arg, name=node.name)) if isinstance(node, Node) else spec
        for spec, node in results
    ]
    program.graph_module.recompile()
    signature = ExportGraphSignature([*inputs], outputs)
    return program._update(program.graph_module, signature, state_dict=state, constants=constants)
