"""The calls that work on whole models. Each imports what it needs only when it is called."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tilewright.ops.execute.precompile import compile_all, deferring, needed_by
from tilewright.ops.permissions import Permissions
from tilewright.planning.preferences import tuning
from tilewright.records import Report, seen
from tilewright.snapshot import Snapshot


def enable(*, always: bool = False, winograd: bool = False, accumulate: str = "fp32") -> None:
    """From now on, PyTorch convolutions and norms on the GPU run on our kernels, forward and backward.

    Unless it is told to take them `always`, it leaves with PyTorch those that are not expected to gain on their chip.
    `winograd` and `accumulate` let layers trade some accuracy for speed, as those keywords of `conv2d` do.
    """
    from tilewright.torch.eager import override

    override.enable(always, Permissions.checked(winograd, accumulate))


def disable() -> None:
    """Gives the layers back to PyTorch."""
    if override := sys.modules.get("tilewright.torch.eager.override"):
        override.disable()


def rewrite(program: Any, *, always: bool = False, winograd: bool = False, accumulate: str = "fp32") -> Any:
    """A new `torch.export` program for inference, with our fused calls in the place of this one's layers.

    The keywords are as in `enable`. A program on the CPU is rewritten as for an H100.
    """
    from tilewright.torch.exported.rewrite import rewritten

    return rewritten(program, always, Permissions.checked(winograd, accumulate))


def freeze(program: Any) -> Any:
    """A new `torch.export` program, whose calls of ours take weights that are folded and laid out already."""
    from tilewright.torch.exported.freeze import frozen

    return frozen(program)


def sharded() -> AbstractContextManager[Any]:
    """Inside this, PyTorch's convolutions, norms, nearest upsampling and attention take a DTensor as ours do.

    It may be sharded by sample or along a spatial axis. That holds in compiled code too, on this thread.
    """
    from tilewright.torch.sharding import Sharded

    return Sharded()


def report() -> Report:
    """The distinct calls that `enable` and the backend have seen, with how often each ran, where and why."""
    return seen.report()


def warmup(function: Callable[..., Any], /, *arguments: Any, tune: bool = False, **keywords: Any) -> None:
    """Compiles, in parallel, every kernel that `function(*arguments, **keywords)` needs. With `tune`, tunes them too.

    The function does run, and gets true results. Models, optimizers, its arguments and random state are then put back.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")

    def run(snapshot: Snapshot) -> None:
        with snapshot:
            snapshot.keep([arguments, keywords])
            function(*arguments, **keywords)

    # The outer snapshot is for the random state alone: even importing the progress bar draws a number.
    with Snapshot(), tuning() if tune else nullcontext():
        if "torch" not in sys.modules:
            return run(Snapshot())
        from tilewright.torch.snapshot import TorchSnapshot
        from tilewright.torch.stand_in import stand_in

        # Only this thread's calls are put off, so a backward pass must stay on it.
        with deferring(stand_in) as deferred, sys.modules["torch"].autograd.set_multithreading_enabled(False):
            run(TorchSnapshot())
            compile_all(needed_by(deferred.calls))
        # Tuning needs real operands.
        if any(call.will_tune for call in deferred.calls):
            run(TorchSnapshot())
