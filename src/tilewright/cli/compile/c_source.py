"""One C file and its header, which hold NVIDIA's binaries and launch them. The fixed code is in the two templates."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from string import Template
from typing import Any, NamedTuple

import numpy as np

from tilewright.cli.problems import Case
from tilewright.kernels.core.plan import Plan, workspace_bytes
from tilewright.lang import Kernel, Launch, Type
from tilewright.planning.manifest import place_of
from tilewright.problem import Tensor, round_up
from tilewright.targets.nvidia.tensor_map import Im2colMap, TensorMap
from tilewright.targets.nvidia.threads import starts_early
from tilewright.targets.toolchains import source_of

SCRATCH_ALIGNMENT_BYTES = 256

# The driver's numbers for a tensor map's unsigned elements and for its swizzles, by their bytes.
_ELEMENTS, _TFLOAT32, _SWIZZLES = {1: 0, 2: 1, 4: 2}, 11, {32: 1, 64: 2, 128: 3}


class Compiled(NamedTuple):
    kernel: Kernel
    code: bytes


def _braced(*values: Any) -> str:
    """C has no empty braces, and fills what they leave out with zeros."""
    return "{" + ", ".join(_braced(*each) if isinstance(each, tuple) else str(each) for each in values or [0]) + "}"


def _literal(text: str) -> str:
    """Any text as a C string. Nothing in it can end the string, or start a comment or a trigraph."""
    plain = (byte < 128 and (chr(byte).isalnum() or chr(byte) in " _=+-.,:()") for byte in text.encode())
    return '"' + "".join(chr(b) if keeps else f"\\{b:03o}" for b, keeps in zip(text.encode(), plain, strict=True)) + '"'


def _map(map: TensorMap) -> str:
    element = _TFLOAT32 if map.rounds_to_tf32 else _ELEMENTS[map.itemsize]
    array = (
        element,
        _SWIZZLES[map.row_bytes],
        len(map.shape),
        tuple(map.shape),
        tuple(map.strides_bytes),
        tuple(map.box),
    )
    if isinstance(map, Im2colMap):
        return _braced(1, *array, (1, *map.traversal, 1), tuple(map.lower), tuple(map.upper))
    return _braced(0, *array, (1,) * len(map.box), (), ())


def _bits(value: Any, type: Type) -> int:
    return int.from_bytes(np.array(value, type.numpy).tobytes(), "little")


@dataclass(frozen=True)
class Function:
    """One problem's C function. Its `arrays` end with the output, and its `numbers` are written into it."""

    name: str
    case: Case
    plans: Sequence[Plan]
    arrays: Sequence[Tensor]
    numbers: Mapping[str, float]

    @cached_property
    def launches(self) -> list[tuple[Plan, Launch]]:
        return [(plan, launch) for plan in self.plans for launch in plan.launches]

    @cached_property
    def _scratch_starts(self) -> dict[str | None, int]:
        """Where each piece of scratch starts in the one workspace, and under None where that ends."""
        sizes_bytes = workspace_bytes(self.plans)
        ends = itertools.accumulate(
            (round_up(each, SCRATCH_ALIGNMENT_BYTES) for each in sizes_bytes.values()), initial=0
        )
        return dict(zip([*sizes_bytes, None], ends, strict=True))

    def _signature(self, prefix: str) -> str:
        inputs = "".join(f"const void *{each.name}, " for each in self.arrays[:-1])
        return f"int {self.name}(const {prefix}_kernels *kernels, {inputs}void *output, void *workspace, void *stream)"

    def declaration(self, prefix: str) -> Iterator[str]:
        # The short form is of our own spelling, which has no asterisk.
        yield f"/* {self.case.text}"
        yield from (f"   {each.name}: {each.dtype}, shape {each.shape}, strides {each.strides}" for each in self.arrays)
        yield "*/"
        for each in self.arrays:
            yield f"#define {self.name.upper()}_{each.name.upper()}_BYTES ((size_t){len(each.span_bytes)})"
        yield f"size_t {self.name}_workspace_bytes(void);"
        yield f"{self._signature(prefix)};\n"

    def _argument(self, argument: Any, type: Type, plan: Plan, maps: Sequence[TensorMap]) -> str:
        if not hasattr(argument, "operand") or argument.operand in self.numbers:
            value = self.numbers[argument.operand] if hasattr(argument, "operand") else argument
            return _braced("NO_ARRAY", f"{_bits(value, type)}u", "NULL")
        name, offset_bytes = place_of(argument, plan)
        array = [*(each.name for each in self.arrays), name].index(name)
        offset_bytes += self._scratch_starts.get(name, 0)
        map = f"&maps[{maps.index(argument)}]" if isinstance(argument, TensorMap) else "NULL"
        return _braced(array, f"{offset_bytes % 2**64}u", map)

    def definition(self, prefix: str, sources: Sequence[str]) -> Iterator[str]:
        """A launch gives its kernel by that one's place among the `sources`."""
        every_argument = (each for _, launch in self.launches for each in launch.arguments)
        maps, rows = [*dict.fromkeys(each for each in every_argument if isinstance(each, TensorMap))], []
        yield f"size_t {self.name}_workspace_bytes(void) {{ return {self._scratch_starts[None]}u; }}\n"
        yield f"{self._signature(prefix)} {{"
        if maps:
            yield from ("    static const TensorMap maps[] = {", *(f"        {_map(each)}," for each in maps), "    };")
        for index, (plan, launch) in enumerate(self.launches):
            yield f"    static const Argument arguments_{index}[] = {{"
            for parameter, argument in zip(launch.kernel.parameters, launch.arguments, strict=True):
                symbol = parameter.symbol
                yield f"        {self._argument(argument, symbol.type, plan, maps)}, /* {symbol.name} */"
            yield "    };"
            kernel = sources.index(source_of(launch.kernel, plan.chip.target))
            rows.append(_braced(kernel, launch.blocks, len(launch.arguments), f"arguments_{index}"))
        yield f"    static const Launch launches[] = {_braced(*rows)};"
        yield f"    const void *arrays[] = {_braced(*(each.name for each in self.arrays), 'workspace')};"
        checked = len(self.arrays) + bool(self._scratch_starts[None])
        yield f"    return run(kernels, launches, {len(rows)}, arrays, {checked}, stream);"
        yield "}\n"


def _binary(index: int, code: bytes) -> Iterator[str]:
    yield f"alignas(16) static const unsigned char code_{index}[] = {{"
    yield from (",".join(map(str, code[first : first + 40])) + "," for first in range(0, len(code), 40))
    yield "};\n"


def _kernel(index: int, kernel: Kernel) -> str:
    launching = kernel.grid.threads, kernel.shared_bytes, int(starts_early(kernel))
    return _braced(_literal(kernel.name), f"code_{index}", *launching) + ","


def _lines(parts: Iterable[Iterable[str]]) -> str:
    return "\n".join(itertools.chain.from_iterable(parts))


def c_files(functions: Sequence[Function], compiled: Mapping[str, Compiled], prefix: str) -> dict[str, bytes]:
    """`compiled` has each kernel by its source. Every public name starts with the `prefix`."""
    chip, launches = functions[0].plans[0].chip, [launch for each in functions for _, launch in each.launches]
    fields = {
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "target": chip.target,
        "sms": chip.sms,
        "kernel_count": len(compiled),
        "most_arguments": max(len(each.arguments) for each in launches),
        "most_maps": max(1, *(sum(isinstance(value, TensorMap) for value in each.arguments) for each in launches)),
        "names": ", ".join(_literal(each.case.name) for each in functions),
        "declarations": _lines(each.declaration(prefix) for each in functions),
        "definitions": _lines(each.definition(prefix, [*compiled]) for each in functions),
        "binaries": _lines(_binary(index, each.code) for index, each in enumerate(compiled.values())),
        "kernels": textwrap.indent(
            "\n".join(_kernel(index, each.kernel) for index, each in enumerate(compiled.values())), " " * 8
        ),
    }
    templates = {name: resources.files(__package__) / f"{name}.in" for name in ("kernels.c", "kernels.h")}
    return {name: Template(file.read_text()).substitute(fields).encode() for name, file in templates.items()}
