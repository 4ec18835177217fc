"""Times a user's kernel on copies of its arrays, and chooses among its configs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.custom.calls import Call, Values
from tilewright.planning import store
from tilewright.runtime import cache
from tilewright.runtime.engines import CudaEngine
from tilewright.runtime.rotation import Rotation
from tilewright.targets.toolchains import source_of

ROUNDS = 11


def times_us(calls: Sequence[Call], values: Values) -> list[float]:
    """The calls differ only in their constants. Every array is copied first, so the caller's are never written."""
    first = calls[0]
    if not isinstance(engine := first.engine, CudaEngine):
        raise ValueError(f"a kernel can be timed only on an NVIDIA GPU, and not on {engine.chip.name}")
    kind, device, tensors = first.arrays
    rotation = Rotation(engine, kind, device)
    given = dict(zip((each.name for each in (*first.inputs, *first.outputs)), first.operands(values), strict=True))
    sets = [
        given | {name: rotation.copy(tensor, given[name]) for name, tensor in tensors.items()}
        for _ in range(rotation.set_count(tensors.values()))
    ]
    engine.load(call.variant.kernel for call in calls)
    contenders = [
        (call.starter(values), [[own[each.name] for each in (*call.inputs, *call.outputs)] for own in sets])
        for call in calls
    ]
    return rotation.times_us(contenders, ROUNDS)


def _subject(calls: Sequence[Call], configs: Sequence[Any]) -> dict[str, Any]:
    """What a winner holds for. An edit to the kernel changes its sources, and so has it tuned again."""
    kernels, target = [call.variant.kernel for call in calls], calls[0].engine.chip.target
    return {
        "name": kernels[0].name,
        "sources": cache.digest(*(source_of(kernel, target) for kernel in kernels)),
        "configs": [*map(repr, configs)],
        "arrays": {name: [each.dtype, each.shape, each.strides] for name, each in calls[0].arrays.tensors.items()},
    }


def fastest(calls: Sequence[Call], configs: Sequence[Any], values: Values) -> int | None:
    """The index of the stored winner, or else of a new one. None during graph capture, when nothing can be timed."""
    (kind, device, _), engine = calls[0].arrays, calls[0].engine
    if not isinstance(engine, CudaEngine) or kind.is_deterministic() or calls[0].launch(values) is None:
        return 0
    subject = _subject(calls, configs)
    if (winner := store.load_config(subject, engine.chip)) in range(len(calls)):
        return winner
    if engine.device.is_capturing(kind.stream_getter(device)()):
        return None
    measured_us = times_us(calls, values)
    winner = measured_us.index(min(measured_us))
    store.save_config(subject, engine.chip, winner, measured_us)
    return winner
