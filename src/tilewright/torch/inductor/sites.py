"""The objects that a compiled graph calls: one site for each of our calls, made when Inductor loads the graph's code.

A site's definition is plain text in that code, so it survives Inductor's cache. It is a function of the graph's size
symbols, and gives each operand's layout. A call passes only those sizes and the buffers that hold the operands. So no
view is made, no dispatcher runs, and all that is left to do is to patch addresses and launch.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tilewright.autograd import norms, operators
from tilewright.autograd.operators import cudnn_preferences
from tilewright.kernels.passes.many_jobs import Batch
from tilewright.kernels.passes.transpose import TransposePlan
from tilewright.ops import options_text
from tilewright.ops.describe import OPERATIONS
from tilewright.ops.describe.norm import describe_norm
from tilewright.ops.execute import call, saved_calls
from tilewright.ops.execute.norm_call import numbers_named, prepared_norm
from tilewright.ops.execute.precompile import Needed, compile_all, deferral, needed_by
from tilewright.ops.execute.saved_calls import SavedCall
from tilewright.problem import VECTOR_BYTES, Ints
from tilewright.records import Record, seen
from tilewright.runtime import bundle, emulation
from tilewright.runtime.arrays import PyTorch, Signature
from tilewright.runtime.engines import GpuEngine, engine_for
from tilewright.runtime.memo import remember
from tilewright.targets import H100, Chip
from tilewright.torch.layer import Layer, call_record
from tilewright.torch.norm import fused_norm_record

# A server may see new sizes for ever.
MOST_BINDINGS = 256

_kind = PyTorch()
_address, _deferral, _profiler = _kind.address, deferral.get, torch.autograd.profiler
_is_deterministic = _kind.is_deterministic


class Operand(NamedTuple):
    """A tensor that starts `offset_bytes` into the buffer that a call passes for it."""

    dtype: Any
    shape: Ints
    strides: Ints
    offset_bytes: int

    def signature(self, device: Any, buffer_remainder: int) -> Signature:
        remainder = (buffer_remainder + self.offset_bytes) % VECTOR_BYTES
        return _kind, device, self.dtype, self.shape, self.strides, remainder

    def without_memory(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class Binding(NamedTuple):
    """A site at one set of sizes and settings. `compute` takes the `numbers`, and then the operands' addresses."""

    compute: call.Compute
    numbers: Sequence[float]
    offsets_bytes: Sequence[int]
    record: Record | None


class Site(ABC):
    """One call in a graph, with the bindings that it has had. `graph` is the namespace of the graph's code."""

    # What PyTorch's profiler calls it, if it launches anything.
    name = ""

    def __init__(self, graph: Mapping[str, Any], device: str, definition: Callable[..., Any]) -> None:
        self._graph, self._device, self._definition = graph, torch.device(device), definition
        self._symbols = definition.__code__.co_varnames
        self._bindings: dict[Any, Binding] = {}
        # Gives the precision that PyTorch's flags allow now. Only fp32 has a choice.
        self._precision: Callable[[], str | None] | None = None

    def __call__(self, sizes: Ints, *buffers: Any) -> None:
        addresses = [*map(_address, buffers)]
        misaligned = functools.reduce(operator.or_, addresses, 0) % VECTOR_BYTES
        key = self._key(sizes, tuple(each % VECTOR_BYTES for each in addresses) if misaligned else ())
        compute, numbers, offsets_bytes, record = self._bindings.get(key) or self._bind_graph(key)
        operands = [*numbers, *map(operator.add, addresses, offsets_bytes)]
        if record and not _deferral():
            record.count += 1
        if not (_profiler._is_profiler_enabled and self.name):
            return compute(operands)
        with torch._C._profiler._RecordFunctionFast(f"tilewright::{self.name}"):
            return compute(operands)

    def _key(self, sizes: Ints, remainders: Ints) -> tuple[Any, ...]:
        """All that a binding depends on. It is on the path of every call."""
        precision = self._precision and self._precision()
        return sizes, remainders, cudnn_preferences(), _is_deterministic(), precision, emulation.chip, seen.generation

    def _bind_graph(self, key: tuple[Any, ...]) -> Binding:
        """Binds this site, and the graph's others whose sizes are now known, so that their kernels compile at once."""
        known, (binding, needed) = dict(zip(self._symbols, key[0], strict=True)), self._keep_binding(key)
        for site in [each for each in self._graph.values() if isinstance(each, Site) and each is not self]:
            if known.keys() >= set(site._symbols):
                own_key = site._key(tuple(map(known.__getitem__, site._symbols)), ())
                needed += [] if own_key in site._bindings else site._keep_binding(own_key)[1]
        compile_all(needed)
        return binding

    def begin_compiling(self) -> None:
        """For a site with no symbols. A call that cannot be planned is left to raise its error when it is made."""
        with contextlib.suppress(ValueError, TypeError, bundle.Miss):
            for engine, plan in self._bind(self._definition(), ())[1]:
                if isinstance(engine, GpuEngine):
                    engine.begin_compiling(launch.kernel for launch in plan.launches)

    def _keep_binding(self, key: tuple[Any, ...]) -> tuple[Binding, list[Needed]]:
        sizes, remainders, *_ = key
        binding, needed = self._bind(self._definition(*sizes), remainders)
        return remember(self._bindings, key, binding, MOST_BINDINGS), needed

    @abstractmethod
    def _bind(self, definition: Any, remainders: Ints) -> tuple[Binding, list[Needed]]:
        """Plans the call, and lists what it must compile. `remainders` is empty if every buffer is aligned."""


class Call(Site):
    """One of our operations. Its definition gives the operator's arguments, the output, and what ended the fusion.

    A call also passes a buffer for any preactivation and for any moments, just before the output.
    """

    def __init__(self, graph: Mapping[str, Any], device: str, definition: Any, name: str, dtype: Any) -> None:
        super().__init__(graph, device, definition)
        self.name, self._operation = name, OPERATIONS[name]
        if dtype is torch.float32:
            self._precision = functools.partial(_kind.default_precision, dtype, self._operation.precision_flag)

    def _bind(self, definition: Any, remainders: Ints) -> tuple[Binding, list[Needed]]:
        arguments, out, stopped_by = definition
        op_call, tensors = operators.read(self._operation, arguments)
        structure, numbers, operands, precision = op_call.request(tensors, out)
        remainders = (*remainders[: len(operands) - 1], remainders[-1]) if remainders else (0,) * len(operands)
        signatures = [each.signature(self._device, rest) for each, rest in zip(operands, remainders, strict=True)]
        precision = precision or (self._precision() if self._precision else None)
        prepared = call.prepared_for(structure, signatures, precision, cudnn_preferences())
        record = call_record(op_call, prepared, [each.without_memory() for each in (*operands[:2], out)], stopped_by)
        offsets_bytes = [each.offset_bytes for each in operands]
        offsets_bytes[-1:-1] = [0] * len(prepared.problem.epilogue.results)
        return Binding(prepared.compute, numbers, offsets_bytes, record), needed_by(prepared.pieces)


class NormCall(Site):
    """A norm, or its backward pass. Its definition gives the operator's arguments, any moments that a convolution has
    left for it, its results, and what reads them."""

    def __init__(self, graph: Mapping[str, Any], device: str, definition: Any, name: str) -> None:
        super().__init__(graph, device, definition)
        self.name = name

    def _bind(self, definition: Any, remainders: Ints) -> tuple[Binding, list[Needed]]:
        arguments, moments, results, stopped_by = definition
        options, numbers, given = norms.read(getattr(torch.ops.tilewright, self.name).default, arguments)
        given |= {"moments": moments} if moments else {}
        operands = [*given.values(), *results]
        remainders = remainders or (0,) * len(operands)
        signatures = [each.signature(self._device, rest) for each, rest in zip(operands, remainders, strict=True)]
        inputs = call.described_arrays([*given], signatures[: len(given)])
        problem = describe_norm(options, numbers_named(*numbers) | inputs)
        placed = call.described_arrays([each.name for each in problem.results], signatures[len(given) :])
        prepared = prepared_norm(replace(problem, results=tuple(placed.values())), _kind, self._device, emulation.chip)
        record = fused_norm_record(prepared, given["input"].without_memory(), stopped_by)
        offsets_bytes = [each.offset_bytes for each in operands]
        return Binding(prepared.compute, [*numbers.values()], offsets_bytes, record), needed_by(prepared.pieces)


class _Pass(Site):
    """A small kernel with one plan, no workspace and no record."""

    def _launching(
        self, saved: SavedCall, plan_on: Callable[[Chip], Any], offsets_bytes: Sequence[int]
    ) -> tuple[Binding, list[Needed]]:
        # A graph that was compiled inside `emulate` may be called outside it.
        engine = engine_for(_kind.gpu(self._device), emulation.chip or H100)
        assert engine is not None
        plan, stream = plan_on(engine.chip), _kind.stream_getter(self._device)
        saved_calls.enter(saved, [(engine, plan)])
        starter = functools.cache(lambda: engine.starter(plan.launches, *plan.arrays))
        return Binding(lambda operands: starter()(operands, stream()), (), offsets_bytes, None), [(engine, plan)]


class Weights(_Pass):
    """One launch of jobs on the graph's weights. Its definition gives the jobs, and each source's offset."""

    name = "prepare_weights"

    def _bind(self, definition: Any, remainders: Ints) -> tuple[Binding, list[Needed]]:
        jobs, offsets_bytes = definition
        saved = SavedCall(self.name, (), options_text.as_text({"jobs": jobs}))
        return self._launching(saved, functools.partial(Batch, jobs), [*offsets_bytes, 0])


class Transpose(_Pass):
    """A copy between channels-first and channels-last. Its definition gives the source and the destination."""

    name = "transpose"

    def _bind(self, definition: Any, remainders: Ints) -> tuple[Binding, list[Needed]]:
        signatures = [
            each.signature(self._device, rest) for each, rest in zip(definition, remainders or (0, 0), strict=True)
        ]
        source, destination = call.described_arrays(["source", "destination"], signatures).values()
        saved, plan_on = (
            SavedCall(self.name, (source, destination)),
            functools.partial(TransposePlan, source, destination),
        )
        return self._launching(saved, plan_on, [each.offset_bytes for each in definition])


class LeftLayer(Site):
    """Counts a convolution that stays with PyTorch, for `report`. Its definition gives the layer, and why it stays."""

    def _bind(self, definition: Any, remainders: Ints) -> tuple[Binding, list[Needed]]:
        fields, suffix, why = definition
        layer = Layer(**dict(fields))
        layer = replace(layer, input=layer.input.without_memory(), weight=layer.weight.without_memory())
        return Binding(lambda _: None, (), (), layer.record(suffix, "PyTorch", why)), []
