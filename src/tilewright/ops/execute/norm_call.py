"""From a norm's arrays to its results. All that depends only on shapes, types and options is done once, and kept."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.kernels.norms.layout import as_planes
from tilewright.kernels.norms.plan import NormPlan
from tilewright.ops.describe.norm import NormOptions, describe_norm, image_like
from tilewright.ops.execute import call, host_norm, saved_calls
from tilewright.ops.execute.kernel_call import SettledCall
from tilewright.ops.execute.precompile import needed_by
from tilewright.problem import Tensor
from tilewright.problem.norm import IMAGES, Norm
from tilewright.runtime import emulation
from tilewright.runtime.arrays import ArrayKind, Signature
from tilewright.runtime.engines import engine_for
from tilewright.targets import Chip


class PreparedNorm(NamedTuple):
    """`compute` takes the values of the problem's numbers, and then the addresses of all its arrays."""

    problem: Norm
    compute: call.Compute
    pieces: Sequence[SettledCall]


@functools.lru_cache(maxsize=4096)
def prepared_norm(problem: Norm, kind: ArrayKind, device: Any, emulated: Chip | None) -> PreparedNorm:
    if not problem.input.size:
        return PreparedNorm(problem, lambda _: None, ())
    engine = engine_for(kind.gpu(device), emulated)
    pieces = [SettledCall(NormPlan(problem, engine.chip), kind, device, engine)] if engine else []
    saved_calls.enter(saved_calls.of_norm(problem), needed_by(pieces))
    return PreparedNorm(problem, pieces[0].compute if pieces else functools.partial(host_norm.compute, problem), pieces)


def numbers_named(*names: str) -> dict[str, Tensor]:
    return {name: Tensor(name, "float32", (), ()) for name in names}


def copier(new: Callable[[], Any]) -> Callable[[Any], Any]:
    def copy(array: Any) -> Any:
        (copied := new())[...] = array
        return copied

    return copy


def _needs_copy(image: Tensor, dense: Tensor) -> bool:
    """A walk needs evenly spaced pixels, and is slow across the grain of an image."""
    return image.size > 0 and (as_planes(image) is None or (image.name != "input" and not image.lies_as(dense)))


@functools.lru_cache(maxsize=4096, typed=True)
def _prepare(
    signatures: Sequence[Signature], emulated: Chip | None, numbers: Sequence[str], names: Sequence[str], *options: Any
) -> Callable[[Sequence[float], list[Any]], list[Any]]:
    (kind, device, *_), tensors = signatures[0], call.described_arrays(names, signatures)
    # The arguments are checked as they were given, before a copy takes the input's shape.
    describe_norm(NormOptions(*options), tensors | numbers_named(*numbers))
    copiers = []
    for name in (each for each in IMAGES if each in tensors):
        if _needs_copy(tensors[name], dense := image_like(name, tensors["input"], tensors[name].dtype)):
            tensors[name] = dense
            copiers.append((names.index(name), copier(kind.allocator(dense, device))))
    problem = describe_norm(NormOptions(*options), numbers_named(*numbers) | tensors)
    compute, address = prepared_norm(problem, kind, device, emulated).compute, kind.address
    allocators = [kind.allocator(each, device) for each in problem.results]

    def run(values: Sequence[float], arrays: list[Any]) -> list[Any]:
        for index, copy in copiers:
            arrays[index] = copy(arrays[index])
        results = [*map(operator.call, allocators)]
        compute([*values, *map(address, arrays), *map(address, results)])
        return results

    return run


def execute_norm(options: NormOptions, numbers: Mapping[str, float], given: Mapping[str, Any]) -> list[Any]:
    """The results of `describe_norm`. Any array but the input may be None."""
    present = {name: each for name, each in given.items() if each is not None or name == "input"}
    names, originals = tuple(present), [*present.values()]
    arrays, signatures = call.plain_arrays(names, originals)
    results = _prepare(signatures, emulation.chip, tuple(numbers), names, *options)([*numbers.values()], [*arrays])
    return results if arrays is originals else [call.returned(each, arrays, originals) for each in results]
