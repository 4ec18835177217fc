"""A kernel as an object: traced once for each set of argument types and constants, and then only launched."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.custom import timing
from tilewright.custom.calls import Values
from tilewright.custom.function import Config, KernelFunction
from tilewright.runtime.arrays import pytorch_for
from tilewright.targets import named_chip
from tilewright.targets.toolchains import source_of, toolchain


@dataclass(frozen=True)
class Compiled:
    """What a compiler made of a kernel. `assembly` is PTX on NVIDIA. Registers and spills are a thread's."""

    source: str = field(repr=False)
    assembly: str = field(repr=False)
    registers: int | None
    spilled_bytes: int
    shared_bytes: int


def _gatherer(name: str, signature: inspect.Signature) -> Callable[..., Values]:
    """A function with this signature that gives its arguments in order. `Signature.bind` would take 3 us."""
    parameters = signature.parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty, default=each.empty) for each in parameters])
    gather = eval(f"lambda {str(bare)[1:-1]}: ({''.join(f'{each.name}, ' for each in parameters)})", {})
    defaults = [each for each in parameters if each.default is not each.empty]
    gather.__defaults__ = tuple(each.default for each in defaults if each.kind is not each.KEYWORD_ONLY)
    gather.__kwdefaults__ = {each.name: each.default for each in defaults if each.kind is each.KEYWORD_ONLY}
    gather.__name__ = gather.__qualname__ = name
    return gather


def _through_pytorch(identity: str, values: Values) -> None:
    from tilewright.custom.in_graph import call_in_graph

    call_in_graph(identity, *values)


class JitFunction(KernelFunction):
    """What `jit` and `autotune` give."""

    def __init__(self, function: Callable[..., None], configs: Sequence[Config]) -> None:
        functools.update_wrapper(self, function)
        super().__init__(function, configs)
        self._gather = _gatherer(function.__name__, self.__signature__)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> None:
        values = self._gather(*arguments, **keywords)
        if (torch := pytorch_for(values)) and (
            torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
        ):
            return _through_pytorch(self.identity, values)
        return self.prepared(values)(values)

    def time_us(self, /, *arguments: Any, **keywords: Any) -> float:
        """The GPU's time for this call, on copies of its arrays that together overflow L2."""
        values = self._gather(*arguments, **keywords)
        return timing.times_us([self.prepared(values)], values)[0]

    def compile(self, target: str, /, *arguments: Any, **keywords: Any) -> Compiled:
        """Compiles this call for a target, in the first config that fits. No array is read, so the host's will do."""
        chip, values = named_chip(target), self._gather(*arguments, **keywords)
        (variant, _), *_ = self.variants(chip, self.types_on(chip, values))
        binary = toolchain(chip.target).compile(source := source_of(variant.kernel, chip.target), chip.target)
        return Compiled(source, binary.assembly, binary.registers, binary.spilled_bytes, variant.kernel.shared_bytes)


def jit(function: Callable[..., None]) -> JitFunction:
    """Makes a kernel of `function(chip, ...)`. A call passes the arrays, numbers and constants that follow the chip."""
    if not inspect.isfunction(function):
        raise TypeError(f"jit decorates a Python function, not {function!r}")
    return JitFunction(function, [{}])


def autotune(configs: Sequence[Config]) -> Callable[[JitFunction], JitFunction]:
    """Goes above `jit`. Each config is a dict of constants, and the first call with new shapes times them all."""
    if not isinstance(configs, Sequence) or not configs or not all(isinstance(each, Mapping) for each in configs):
        raise TypeError(f"configs must be a list of one or more dicts, not {configs!r}")
    if any(each.keys() != configs[0].keys() for each in configs):
        raise TypeError(f"every config must set the same constants, which are {', '.join(configs[0])} in the first")

    def decorate(kernel: JitFunction) -> JitFunction:
        if not isinstance(kernel, JitFunction):
            raise TypeError(f"autotune goes above @tilewright.jit, and cannot take {kernel!r}")
        return JitFunction(kernel.function, [*map(dict, configs)])

    return decorate
