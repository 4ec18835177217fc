"""`torch.compile(model, backend="tilewright")`: Inductor, with our calls in place of its convolutions and norms.

Padding, resampling, attention and instance norm are found in the graph that Dynamo gives, where each is still one call.
All else is done in Inductor's own graphs, which have no mutation and one spelling for each operation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._inductor import custom_graph_pass
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from tilewright.autograd.operators import cudnn_preferences
from tilewright.ops.permissions import Permissions
from tilewright.runtime import emulation
from tilewright.runtime.engines import why_no_kernels
from tilewright.torch.attention import replace_attention
from tilewright.torch.inductor.lowering import launch_directly
from tilewright.torch.inductor.norm_fusion import fuse_norms
from tilewright.torch.inductor.norms import decompositions, replace_instance_norms
from tilewright.torch.inductor.padding import fold_padding
from tilewright.torch.inductor.resampling import fold_resampling
from tilewright.torch.inductor.rewrite import rewrite
from tilewright.torch.inductor.strides import expose_noop_copies, keep_visible_strides

_WRAPPERS = "cpp_wrapper", "fx_wrapper"
_SOURCES = tuple(sorted(map(str, Path(__file__).parent.parent.rglob("*.py"))))

# Inductor tells a pass of this class whether the graph is for inference. Older versions have no such class.
_InferenceAware: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)


class _Pass(_InferenceAware or CustomGraphPass):  # type: ignore[misc]
    """Runs a function on a graph, after the passes that the user has put at the same hook.

    The function depends on the chips of these `gpus`, and on the `modes`.
    """

    def __init__(self, earlier: Any, function: Callable[[Any], None], gpus: Sequence[int], *modes: object) -> None:
        self._earlier = earlier if isinstance(earlier, list | tuple) else list(filter(None, [earlier]))
        self._function, self._gpus, self._modes = function, gpus, modes

    def __call__(self, graph: Any, is_inference: bool = False) -> None:
        for each in self._earlier:
            if isinstance(each, _InferenceAware or ()):
                each(graph, is_inference=is_inference)
            else:
                each(graph)
        self._function(graph)

    def uuid(self) -> Any:
        """For Inductor's cache of compiled graphs: all that the rewrite depends on. None turns that cache off."""
        earlier = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        places = emulation.chip and emulation.chip.target, *map(why_no_kernels, self._gpus)
        modes = *self._modes, cudnn_preferences().tuning
        return None if None in earlier else (get_hash_for_files(_SOURCES), *modes, *places, *earlier)


def _rewrite(always: bool, permissions: Permissions, is_python: bool, graph: Any) -> None:
    """`is_python` says whether Inductor writes the graph as Python. Otherwise our calls stay operators."""
    rewrite(graph, always, permissions)
    (launch_directly if is_python else expose_noop_copies)(graph)


def _compile_piece(module: Any, examples: Sequence[Any], **keywords: Any) -> Any:
    """Inductor's compiler for one forward or backward graph."""
    keep_visible_strides(module, examples, keywords.get("is_backward", False))
    # Our decompositions have done their work. Newer versions pass them on, and would then find no key for their cache.
    keywords.pop("get_decomp_fn", None)
    return compile_fx_inner(module, examples, **keywords)


def fold_user_calls(module: Any, always: bool) -> None:
    """The passes over a graph of calls as the user wrote them."""
    fold_padding(module.graph, always)
    fold_resampling(module.graph, always)
    replace_attention(module.graph)
    replace_instance_norms(module.graph, always)
    module.recompile()


def compile_graph(
    module: Any, examples: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, but for those options that are keywords of `enable`."""
    options = dict(options or {})
    always = bool(options.pop("always", False))
    permissions = Permissions.checked(**{name: options.pop(name) for name in Permissions._fields if name in options})
    settings = torch._TorchCompileInductorWrapper(mode, options, None).config
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    gpus = sorted({each.device.index for each in values if isinstance(each, torch.Tensor) and each.is_cuda})

    def setting(name: str) -> Any:
        return settings.get(name, getattr(torch._inductor.config, name))

    modes = always, permissions, not any(map(setting, _WRAPPERS))
    for hook, function in (
        ("joint_custom_post_pass", fuse_norms),
        ("post_grad_custom_pre_pass", partial(_rewrite, *modes)),
    ):
        settings[hook] = _Pass(setting(hook), function, gpus, *modes)
    fold_user_calls(module, always)
    return compile_fx(module, examples, _compile_piece, settings, decompositions(always))
