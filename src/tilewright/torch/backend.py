"""`torch.compile(model, backend="tilewright")`: Inductor, with our calls in place of its convolutions.

Padding is folded in the graph that Dynamo gives, where it is still one call. All else is done in Inductor's own
forward and backward graphs, which have no mutation and one spelling for each operation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import custom_graph_pass
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from tilewright.autograd.operators import cudnn_preferences
from tilewright.runtime import emulation
from tilewright.runtime.engines import why_no_kernels
from tilewright.torch.inductor.lowering import launch_directly
from tilewright.torch.inductor.padding import fold_padding
from tilewright.torch.inductor.rewrite import rewrite
from tilewright.torch.inductor.strides import expose_noop_copies, keep_visible_strides

_HOOK = "post_grad_custom_pre_pass"
_WRAPPERS = "cpp_wrapper", "fx_wrapper"
_SOURCES = tuple(sorted(map(str, Path(__file__).parent.parent.rglob("*.py"))))

# Inductor tells a pass of this class whether the graph is for inference. Older versions have no such class.
_InferenceAware: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)


class _Rewrite(_InferenceAware or CustomGraphPass):  # type: ignore[misc]
    """Runs after the passes that the user has put at the same hook.

    `is_python` says whether Inductor writes the graph as Python. Otherwise our calls stay operators.
    """

    def __init__(self, earlier: Any, gpus: Sequence[int], always: bool, is_python: bool) -> None:
        self._earlier = earlier if isinstance(earlier, list | tuple) else list(filter(None, [earlier]))
        self._gpus, self._always, self._is_python = gpus, always, is_python

    def __call__(self, graph: Any, is_inference: bool = False) -> None:
        for each in self._earlier:
            if isinstance(each, _InferenceAware or ()):
                each(graph, is_inference=is_inference)
            else:
                each(graph)
        rewrite(graph, self._always)
        expose_noop_copies(graph)
        if self._is_python:
            launch_directly(graph)

    def uuid(self) -> Any:
        """For Inductor's cache of compiled graphs: all that the rewrite depends on. None turns that cache off."""
        earlier = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        places = emulation.chip and emulation.chip.target, *map(why_no_kernels, self._gpus)
        modes = self._always, self._is_python, cudnn_preferences().tuning
        return None if None in earlier else (get_hash_for_files(_SOURCES), *modes, *places, *earlier)


def _compile_piece(module: Any, examples: Sequence[Any], **keywords: Any) -> Any:
    """Inductor's compiler for one forward or backward graph."""
    keep_visible_strides(module, examples, keywords.get("is_backward", False))
    return compile_fx_inner(module, examples, **keywords)


def compile_graph(
    module: Any, examples: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, but for the option "always", which is as in `enable`."""
    options = dict(options or {})
    always = bool(options.pop("always", False))
    settings = torch._TorchCompileInductorWrapper(mode, options, None).config
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    gpus = sorted({each.device.index for each in values if isinstance(each, torch.Tensor) and each.is_cuda})
    earlier, *wrappers = (settings.get(name, getattr(torch._inductor.config, name)) for name in (_HOOK, *_WRAPPERS))
    settings[_HOOK] = _Rewrite(earlier, gpus, always, is_python=not any(wrappers))
    fold_padding(module.graph, always)
    module.recompile()
    return compile_fx(module, examples, inner_compile=_compile_piece, config_patches=settings)
