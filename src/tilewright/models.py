"""The calls that work on whole models. Each imports what it needs only when it is called."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np

from tilewright.planning.preferences import tuning
from tilewright.records import Report, seen


def enable() -> None:
    """From now on, all of this process's PyTorch convolutions on the GPU run on our kernels, forward and backward."""
    from tilewright.torch import override

    override.enable()


def disable() -> None:
    """Gives convolutions back to PyTorch."""
    if override := sys.modules.get("tilewright.torch.override"):
        override.disable()


def report() -> Report:
    """The distinct convolutions seen since `enable`, with how often each ran, where and why."""
    return seen.report()


def warmup(function: Callable[..., Any], /, *arguments: Any, tune: bool = False, **keywords: Any) -> None:
    """Compiles, in parallel, every kernel that `function(*arguments, **keywords)` needs. With `tune`, tunes them too.

    The function does run, with zeros in place of our results. Weights, buffers and random state are then put back.
    """

    def rehearse() -> None:
        if "torch" not in sys.modules:
            function(*arguments, **keywords)
            return
        from tilewright.torch.rehearsal import rehearsal

        with rehearsal([arguments, keywords]):
            function(*arguments, **keywords)

    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")
    with ExitStack() as undo, tuning() if tune else nullcontext():
        # Even importing the progress bar draws a random number.
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        from tilewright.ops.ahead import compile_ahead

        compile_ahead(rehearse)
