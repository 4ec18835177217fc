"""The backend's rewrites on an exported program. Each call stays an operator, as under Inductor's C++ wrapper."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.utils._pytree import tree_map_only

from tilewright.ops.permissions import Permissions
from tilewright.torch.backend import fold_user_calls
from tilewright.torch.exported.programs import decomposed, editing, rebuilt
from tilewright.torch.inductor.norm_fusion import fuse_norms
from tilewright.torch.inductor.norms import decompositions
from tilewright.torch.inductor.rewrite import rewrite
from tilewright.torch.inductor.strides import depends_on_strides, restore_where_seen

_aten = torch.ops.aten

# The passes over Dynamo's graph know these operators by the functions that a user calls, with the same arguments.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(_aten, name).default: getattr(torch, name) for name in ("conv1d", "conv2d", "conv3d", "instance_norm")},
    **{getattr(_aten, name).default: getattr(F, name) for name in ("pad", "pixel_unshuffle")},
    _aten.scaled_dot_product_attention.default: F.scaled_dot_product_attention,
}
_INTERPOLATIONS = {
    getattr(_aten, name.format(rank)).vec: mode
    for name, mode in (("upsample_nearest{}d", "nearest"), ("_upsample_nearest_exact{}d", "nearest-exact"))
    for rank in (1, 2, 3)
}

# With the pointwise ones, the operators that we take or may fuse. Without Inductor, any other is quicker whole.
_DECOMPOSED = {
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear"),
    *("cudnn_batch_norm", "native_batch_norm", "_batch_norm_no_update", "_native_batch_norm_legit"),
    *("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
    *("group_norm", "native_group_norm", "layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm"),
    *("linalg_vector_norm", "var", "var_mean", "prelu", "_prelu_kernel", "hardswish", "leaky_relu"),
    *("_to_copy", "type_as", "pixel_shuffle", "t", "transpose", "_unsafe_view"),
}


def _table(always: bool) -> dict[Any, Any]:
    every = decompositions(always)
    operators = (each for each in every if isinstance(each, torch._ops.OpOverload) and each.namespace == "aten")
    return {each: every[each] for each in operators if each._opname in _DECOMPOSED or torch.Tag.pointwise in each.tags}


def _as_user_calls(graph: Any) -> None:
    """Makes a graph read as Dynamo's does. The next tracing turns it into operators again."""
    for node in graph.nodes:
        node.meta["example_value"] = tree_map_only(torch.Tensor, torch.Tensor.detach, node.meta.get("val"))
        if node.target in _FUNCTIONS:
            node.target = _FUNCTIONS[node.target]
        elif node.target in _INTERPOLATIONS:
            node.target, node.args = F.interpolate, (*node.args, _INTERPOLATIONS[node.target])
        elif node.target is _aten._to_copy.default and node.kwargs.keys() == {"dtype"}:
            node.op, node.target = "call_method", "to"


def _without_assertions(graph: Any) -> Any:
    """Those about a tensor's type held while it was traced. As its readers, they would end each fusion."""
    for node in graph.find_nodes(op="call_function", target=_aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    return graph


def _rewrite_graph(graph: Any, always: bool, permissions: Permissions) -> set[str]:
    """Gives the reasons for any layers that stay with PyTorch."""
    remove_noop_ops(_without_assertions(graph))
    fuse_norms(graph)
    restore_where_seen(graph, set(), depends_on_strides)
    rewrite(graph, always, permissions)
    remove_noop_ops(graph)
    graph.eliminate_dead_code()
    return {left[-1] for node in graph.nodes if (left := node.meta.pop("left_with_pytorch", None))}


def _as_buffer(spec: InputSpec) -> InputSpec:
    """A fused call has no derivative, so it would refuse a parameter, which asks for its gradient."""
    return replace(spec, kind=InputKind.BUFFER, persistent=True) if spec.kind is InputKind.PARAMETER else spec


def rewritten(program: ExportedProgram, always: bool, permissions: Permissions) -> ExportedProgram:
    calls = decomposed(program, {})
    with editing(calls):
        _as_user_calls(_without_assertions(calls.graph))
        fold_user_calls(calls.graph_module, always)
        result, reasons = decomposed(calls, _table(always)), set[str]()
        for module in (each for each in result.graph_module.modules() if isinstance(each, torch.fx.GraphModule)):
            reasons |= _rewrite_graph(module.graph, always, permissions)
            module.recompile()
    if reasons:
        warnings.warn(f"tilewright leaves some layers with PyTorch: {'; '.join(sorted(reasons))}", stacklevel=3)
    for node in result.graph.find_nodes(op="placeholder"):
        node.meta["val"] = tree_map_only(torch.Tensor, torch.Tensor.detach, node.meta["val"])
    state, constants = tree_map_only(torch.Tensor, torch.Tensor.detach, (dict(result.state_dict), result.constants))
    return rebuilt(result, [*map(_as_buffer, result.graph_signature.input_specs)], state, constants)
