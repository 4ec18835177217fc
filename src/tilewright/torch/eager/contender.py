"""PyTorch's own kernel as one more contender in tuning. The store keeps both times, so later runs need no tuning."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.autograd.operators import cudnn_preferences
from tilewright.planning import store
from tilewright.records import Settings
from tilewright.runtime import emulation
from tilewright.runtime.arrays import PyTorch
from tilewright.runtime.engines import gpu
from tilewright.targets import Chip

ROUNDS, CALLS = 5, 5

# The GPU idles for about 2 ms while the host queues a round's calls, so that the host's speed does not count.
HEAD_START_CYCLES = 4_000_000

# The host's time for a call that we pass on to PyTorch, beside an H100. A quicker kernel would gain nothing.
PASSED_ON_US = 30


def nvidia_chip(tensor: Any) -> Chip | None:
    chip = gpu(tensor.device.index).chip if tensor.is_cuda and not emulation.chip else None
    return chip if chip and chip.vendor == "nvidia" else None


def contested_on(tensor: Any, is_backward: bool) -> Chip | None:
    """The chip, if times may decide where this call runs. Hopper's gradients stay ours, to stay repeatable."""
    chip = nvidia_chip(tensor)
    if not chip or (is_backward and chip.target == "sm90"):
        return None
    return None if cudnn_preferences().forced or PyTorch().is_deterministic() else chip


def subject(problems: Sequence[Settings]) -> dict[str, Any]:
    """What a pair of times holds for: the call, and all that PyTorch's choice of kernel depends on."""
    cudnn = torch.backends.cudnn
    return {
        "problems": problems,
        "torch": torch.__version__,
        "cudnn": cudnn.enabled and [cudnn.version(), cudnn.benchmark],
    }


def is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def _time_us(contender: Callable[[], Any]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    for _ in range(CALLS):
        contender()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / CALLS


def time_both(ours: Callable[[], Any], theirs: Callable[[], Any], device: Any) -> store.Times:
    """The median time of each side. Each tunes itself in its first call, and then they run in turns."""
    with torch.cuda.device(device):
        ours()
        theirs()
        rounds = [(_time_us(ours), _time_us(theirs)) for _ in range(ROUNDS)]
    return store.Times(*map(statistics.median, zip(*rounds, strict=True)))


def why_lost(times: store.Times) -> str | None:
    if times.ours_us <= max(times.pytorch_us, PASSED_ON_US):
        return None
    return f"tuning timed its kernel at {times.pytorch_us:.0f} us, and ours at {times.ours_us:.0f}"
