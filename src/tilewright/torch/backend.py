"""`torch.compile(model, backend="tilewright")`: Inductor, with our calls in place of its convolutions.

Padding is folded in the graph that Dynamo gives, where it is still one call. All else is done in Inductor's own
forward and backward graphs, which have no mutation and one spelling for each operation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

import tilewright.ops
from tilewright.runtime import emulation
from tilewright.torch.padding import fold_padding
from tilewright.torch.rewrite import rewrite

_HOOK = "post_grad_custom_pre_pass"


class _Rewrite(CustomGraphPass):
    """Runs after the passes that the user has put at the same hook."""

    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier if isinstance(earlier, list | tuple) else list(filter(None, [earlier]))

    def __call__(self, graph: Any) -> None:
        for each in self._earlier:
            each(graph)
        rewrite(graph)

    def uuid(self) -> Any:
        """For Inductor's cache of compiled graphs. None turns that off."""
        earlier = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        folders = Path(__file__).parent, Path(tilewright.ops.__file__).parent
        sources = get_hash_for_files(tuple(sorted(str(path) for folder in folders for path in folder.rglob("*.py"))))
        return None if None in earlier else (sources, emulation.current and emulation.current.chip.target, *earlier)


def compile_graph(
    module: Any, examples: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    settings = torch._TorchCompileInductorWrapper(mode, options, None).config
    settings[_HOOK] = _Rewrite(settings.get(_HOOK, getattr(torch._inductor.config, _HOOK)))
    fold_padding(module.graph)
    module.recompile()
    return compile_fx(module, examples, config_patches=settings)
