"""`tilewright bench --models`: whole models on our kernels, beside the same models on PyTorch's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

import tilewright
from tilewright.cli.bench import networks, timing
from tilewright.cli.bench.networks import EVERYDAY, SERVED, Network
from tilewright.cli.bench.results import Report, Result

EAGER_CALLS = 3


def chosen(names: Sequence[str]) -> list[str]:
    for name in set(names) - {*SERVED, *EVERYDAY}:
        raise ValueError(f"there is no model {name!r}: the models are {', '.join([*SERVED, *EVERYDAY])}")
    return list(names) or [*SERVED, *EVERYDAY]


@contextmanager
def _enabled() -> Iterator[None]:
    tilewright.enable()
    try:
        yield
    finally:
        tilewright.disable()


def _runner(network: Network, module: Any, autocasts: bool = True) -> Callable[[Any], Any]:
    @torch.no_grad()
    def infer(x: Any) -> Any:
        return network.call(module, x)

    def train(x: Any) -> Any:
        module.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocasts):
            network.call(module, x).float().square().mean().backward()
        return next(module.parameters()).grad.clone()

    return train if network.trains else infer


class _Comparison:
    """One model, with its input and the result in IEEE fp32."""

    def __init__(self, name: str, network: Network, layout: Any) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            module, x = network.build(), torch.randn(network.shape)
        networks.with_real_norms(module, lambda: network.call(module, x))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self._exact = _runner(network, module, autocasts=False)(x)
        dtype = torch.float32 if network.trains else torch.float16
        self._name, self._network = name, network
        self._module, self._x = module.to(dtype, memory_format=layout), x.to(dtype, memory_format=layout)
        self._eager = _runner(network, self._module)
        self._eager_error = self._error(self._eager)

    def _error(self, run: Callable[[Any], Any]) -> float:
        return float((run(self._x).float() - self._exact).norm() / self._exact.norm())

    def _result(self, family: str, timers: Sequence[timing.Timer], error: float) -> tuple[Result, float]:
        """With the most error that would be right."""
        ours_us, peer_us = timing.medians(timers)
        return Result(family, self._name, ours_us, peer_us, 0, 0, error), 2 * self._eager_error

    def compiled(self) -> tuple[Result, float]:
        torch.compiler.reset()
        with torch._inductor.config.patch(freezing=True):
            ours, peer = (
                _runner(self._network, torch.compile(copy.deepcopy(self._module), backend=backend))
                for backend in ("tilewright", "inductor")
            )
            error, _ = self._error(ours), peer(self._x)
            return self._result("backend", [timing.graph_timer(each, [[self._x]], 1) for each in (ours, peer)], error)

    def replayed(self) -> tuple[Result, float]:
        with _enabled():
            error, ours = self._error(self._eager), timing.graph_timer(self._eager, [[self._x]], 1)
        return self._result("enable", [ours, timing.graph_timer(self._eager, [[self._x]], 1)], error)

    def eager(self) -> tuple[Result, float]:
        timer = timing.eager_timer(self._eager, [[self._x]], EAGER_CALLS)

        def ours() -> float:
            with _enabled():
                self._eager(self._x)
                return timer()

        with _enabled():
            error = self._error(self._eager)
        return self._result("eager enable", [ours, timer], error)


def measure(name: str, report: Report) -> None:
    served = name in SERVED
    torch.backends.cudnn.benchmark = served
    comparison = _Comparison(name, (SERVED | EVERYDAY)[name], torch.channels_last if served else torch.preserve_format)
    for run in (comparison.compiled, comparison.replayed) if served else (comparison.eager,):
        report.add(*run())
