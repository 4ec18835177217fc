"""A user's kernel function, and the table from a call's arguments to what it launches."""

from __future__ import annotations

import inspect
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from tilewright.custom import timing
from tilewright.custom.binding import Arrays
from tilewright.custom.calls import Call, Values
from tilewright.custom.variant import Variant, number_type, variant
from tilewright.kernels.core.signature import ArgumentType, Constant, array_type
from tilewright.lang import TraceError, constexpr
from tilewright.runtime import emulation
from tilewright.runtime.arrays import kind_of
from tilewright.runtime.memo import remember
from tilewright.targets import Chip

# A server may see new shapes for ever.
MOST_CALLS = 1024

Config = Mapping[str, Any]

# By their `identity`, which is all that a traced graph can hold.
functions: WeakValueDictionary[str, KernelFunction] = WeakValueDictionary()


class Parameter(NamedTuple):
    name: str
    is_constant: bool

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> Parameter:
        annotation = parameter.annotation
        is_named = isinstance(annotation, str) and annotation.rpartition(".")[-1] == constexpr.__name__
        return cls(parameter.name, annotation is constexpr or is_named)


def _constant(name: str, value: Any) -> Constant:
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{name} is compiled in, so it must be hashable, as a tuple is: not {value!r}") from None
    return Constant(type(value), value)


def _is_deterministic() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and (kind := kind_of(torch.Tensor)) and kind.is_deterministic())


class KernelFunction:
    """The function takes the chip first. Calls pass its other parameters, but for the constants that `configs` set."""

    def __init__(self, function: Callable[..., None], configs: Sequence[Config]) -> None:
        self.function, self.configs, self.identity = function, configs, uuid.uuid4().hex
        every = list(inspect.signature(function).parameters.values())
        if not every or any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in every[1:]):
            raise TypeError(f"{function.__name__} must take the chip first, and then only parameters that have names")
        if unknown := configs[0].keys() - {each.name for each in every[1:] if Parameter.of(each).is_constant}:
            raise TypeError(f"a config sets {', '.join(unknown)}, which is no lang.constexpr of {function.__name__}")
        self.__signature__ = inspect.Signature([each for each in every[1:] if each.name not in configs[0]])
        self.parameters = [*map(Parameter.of, self.__signature__.parameters.values())]
        # The config that the latest call ran with.
        self.best_config: Config | None = None
        self._calls: dict[tuple[Any, ...], tuple[Call, Config]] = {}
        functions[self.identity] = self

    def run_time_arguments(self, values: Values) -> dict[str, Any]:
        """The arrays and numbers, by name. None is compiled in, so that a kernel can test for it."""
        pairs = zip(self.parameters, values, strict=True)
        return {name: value for (name, is_constant), value in pairs if not is_constant and value is not None}

    def arrays(self, values: Values) -> Arrays:
        given = self.run_time_arguments(values).items()
        return Arrays.of({name: kind.signature(each) for name, each in given if (kind := kind_of(type(each)))})

    def types(self, values: Values, array_types: Mapping[str, ArgumentType]) -> dict[str, ArgumentType]:
        at_run_time = self.run_time_arguments(values)
        return {
            name: (array_types.get(name) or number_type(name, value)) if name in at_run_time else _constant(name, value)
            for (name, _), value in zip(self.parameters, values, strict=True)
        }

    def types_on(self, chip: Chip, values: Values) -> dict[str, ArgumentType]:
        return self.types(values, {name: array_type(each, chip) for name, each in self.arrays(values).tensors.items()})

    def variants(self, chip: Chip, types: Mapping[str, ArgumentType]) -> list[tuple[Variant, Config]]:
        """A variant for each config whose shared memory fits the chip."""
        found = []
        for config in self.configs:
            constants = {name: _constant(name, value) for name, value in config.items()}
            found.append((variant(self.function, chip, (*types.items(), *constants.items())), config))
        if not (fitting := [each for each in found if each[0].kernel.shared_bytes <= chip.shared_bytes]):
            least = min(each.kernel.shared_bytes for each, _ in found)
            room = f"{least} bytes of shared memory, and {chip.target} has {chip.shared_bytes}"
            raise TraceError(f"{self.function.__name__} needs {room}")
        return fitting

    def _prepare(self, key: tuple[Any, ...], values: Values) -> tuple[Call, Config]:
        arrays = self.arrays(values)
        types = self.types_on(chip := arrays.engine().chip, values)
        variants, configs = zip(*self.variants(chip, types), strict=True)
        calls = [Call(each, arrays, types) for each in variants]
        if (winner := timing.fastest(calls, configs, values) if len(calls) > 1 else 0) is None:
            return calls[0], configs[0]
        return remember(self._calls, key, (calls[winner], configs[winner]), MOST_CALLS)

    def prepared(self, values: Values) -> Call:
        """The prepared call for these arguments. Every call looks it up here, so the key is cheap to build."""
        parts: list[Any] = [emulation.chip, len(self.configs) > 1 and _is_deterministic()]
        for (name, is_constant), value in zip(self.parameters, values, strict=False):
            if is_constant or value is None:
                parts.append((type(value), value))
            else:
                parts.append(kind.signature(value) if (kind := kind_of(type(value))) else number_type(name, value).name)
        try:
            found = self._calls.get(key := tuple(parts))
        except TypeError:
            # A constant is unhashable, and is refused by its name.
            found = None
        call, self.best_config = found or self._prepare(key, values)
        return call
