"""`tilewright bench --models`: whole models on our kernels, beside the same models on PyTorch's."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

import tilewright
from tilewright.cli.bench import networks, timing
from tilewright.cli.bench.networks import MODELS, SERVED, Network
from tilewright.cli.bench.results import Result
from tilewright.cli.bench.turns import Task

DEVICE = "cuda"

# A round of back-to-back calls lasts at least so long, so that its start and its end count for little.
ROUND_US, LEAST_CALLS = 50_000, 2

# What a model takes on average while it gets ready, with its process's own share.
GPU_BYTES_EACH = 5_000_000_000

# A result, with the most error that would be right.
Checked = tuple[Result, float]

# From an input to the model's output, and then in training the gradient of each filter and matrix.
Run = Callable[[Any], Iterable[Any]]

# Rounding alone can leave nothing of a deep random network's early gradients. Even zeros would pass for those.
MOST_TELLING_ERROR = 0.25


@contextmanager
def _enabled() -> Iterator[None]:
    tilewright.enable()
    try:
        yield
    finally:
        tilewright.disable()


def _runner(network: Network, module: Any, autocasts: bool = True) -> Run:
    @torch.no_grad()
    def infer(x: Any) -> Iterable[Any]:
        return [network.call(module, x)]

    def train(x: Any) -> Iterable[Any]:
        module.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocasts):
            loss = (output := network.call(module, x)).float().square().mean()
        loss.backward()
        # Lazily, so that a timed step does not pay for it.
        return chain([output.detach()], (each.grad for each in module.parameters() if each.dim() > 1))

    return train if network.trains else infer


def _worst(errors: Sequence[float], eager_errors: Sequence[float]) -> tuple[float, float]:
    """The error that is largest beside eager PyTorch's for the same result, and the most that it may be."""
    output, *gradients = zip(errors, eager_errors, strict=True)
    telling = [(own, eager) for own, eager in gradients if eager < MOST_TELLING_ERROR or not math.isfinite(own)]
    bounded = [(own, 2 * eager) for own, eager in (output, *telling)]
    return max(bounded, key=lambda pair: pair[0] / pair[1] if pair[1] and not math.isnan(pair[0]) else math.inf)


def _compiled(network: Network, module: Any, backend: str) -> Run:
    own = copy.deepcopy(module)
    if part := network.compiled_part:
        setattr(own, part, torch.compile(getattr(own, part), backend=backend))
    return _runner(network, own if part else torch.compile(own, backend=backend))


class _Comparison:
    """One model with its input. Making one compiles all that it will run, with little work for the GPU."""

    def __init__(self, name: str, network: Network, layout: Any) -> None:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            module, x = network.build(), torch.randn(network.shape)
        networks.with_real_norms(module, lambda: network.call(module, x)).train(network.trains)
        self._name, self._exact = name, partial(_runner(network, copy.deepcopy(module), autocasts=False), x)
        dtype = torch.float32 if network.trains else torch.float16
        module, self._x = module.to(dtype, memory_format=layout), x.to(dtype, memory_format=layout)
        self._eager = _runner(network, module)
        backends = ("tilewright", "inductor") if network.is_compiled else ()
        self._compiled = [_compiled(network, module, backend) for backend in backends]
        for run in (*self._compiled, _enabled()(self._eager)):
            run(self._x)
            torch.cuda.empty_cache()

    def measure(self, families: Sequence[str], timer_of: Callable[[Run, Any], timing.Timer]) -> Iterator[Checked]:
        """The backend against `torch.compile`, and `enable` against eager PyTorch, under these two names."""
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = [*self._exact()]

        def errors(run: Run) -> list[float]:
            return [float((own - each).norm() / each.norm()) for own, each in zip(run(self._x), exact, strict=True)]

        def checked(family: str, timers: Sequence[timing.Timer], own_errors: Sequence[float]) -> Checked:
            (ours_us, peer_us), (error, most_error) = timing.medians(timers), _worst(own_errors, eager_errors)
            return Result(family, self._name, ours_us, peer_us, 0, 0, error), most_error

        eager_errors = errors(self._eager)
        if self._compiled:
            own_errors = errors(self._compiled[0])
            yield checked(families[0], [timer_of(run, self._x) for run in self._compiled], own_errors)
        with _enabled():
            own_errors, ours = errors(self._eager), timer_of(self._eager, self._x)
        yield checked(families[1], [_enabled()(ours), timer_of(self._eager, self._x)], own_errors)


def _wall_clock(run: Run, x: Any) -> timing.Timer:
    run(x)
    calls = max(math.ceil(ROUND_US / timing.eager_timer(run, [[x]], 1)()), LEAST_CALLS)
    timer = timing.eager_timer(run, [[x]], calls)

    def time_us() -> float:
        # The first call after `enable` looks up each layer anew.
        run(x)
        return timer()

    return time_us


def _replayed(run: Run, x: Any) -> timing.Timer:
    run(x)
    return timing.graph_timer(run, [[x]], 1)


def _by_default(name: str) -> Callable[[], list[Checked]]:
    comparison = _Comparison(name, MODELS[name], torch.preserve_format)
    return lambda: list(comparison.measure(("default backend", "eager enable"), _wall_clock))


def _tuned(name: str) -> Callable[[], list[Checked]]:
    def get_ready() -> _Comparison:
        with torch._inductor.config.patch(freezing=True):
            return _Comparison(name, MODELS[name], torch.channels_last)

    def measure() -> list[Checked]:
        torch.backends.cudnn.benchmark = True
        return list(comparison.measure(("backend", "enable"), _replayed))

    # cuDNN keeps its first choice for a shape on each thread, and here that would be an untuned one.
    with ThreadPoolExecutor(1) as other_thread:
        comparison = other_thread.submit(get_ready).result()
    return measure


def _in_worker(get_ready: Callable[[str], Any], name: str, cache: Path, cores: int) -> Any:
    import torch._inductor.config

    os.environ["TILEWRIGHT_CACHE"] = str(cache)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(cores)
    torch._inductor.config.compile_threads = cores
    return get_ready(name)


def chosen(names: Sequence[str]) -> list[str]:
    for name in set(names) - MODELS.keys():
        raise ValueError(f"there is no model {name!r}: the models are {', '.join(MODELS)}")
    return list(dict.fromkeys(names or MODELS))


def side_by_side() -> int:
    """How many models may get ready at once."""
    return max(min(os.cpu_count() or 1, torch.cuda.get_device_properties().total_memory // GPU_BYTES_EACH), 1)


def tasks(names: Sequence[str], cache: Path) -> dict[str, Task]:
    """They share an empty `cache`. The tuned ones come last, so that the others find no winner in it."""
    rows = {name: (_by_default, name) for name in names}
    rows |= {f"{name}, tuned": (_tuned, name) for name in names if name in SERVED}
    cores = max((os.cpu_count() or 1) // len(rows), 1)
    return {label: partial(_in_worker, *row, cache, cores) for label, row in rows.items()}
