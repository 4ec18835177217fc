"""The same box in a few samples, one after another. Each patch is copied while the one before is multiplied."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tilewright.lang import Value, loop, minimum, parameter, shared, when
from tilewright.problem import round_up
from tilewright.targets import Chip
from tilewright.tiles.direct.box_copy import finish_copies
from tilewright.tiles.direct.boxes import Box

# Copies whose rows straddle these lines of shared memory made 3x3 depthwise layers 10% slower on an H100.
LINE_BYTES = 128


def buffers_bytes(samples: int, size_bytes: int) -> int:
    return size_bytes if samples == 1 else round_up(size_bytes, LINE_BYTES) + size_bytes


class Patches:
    """Starts the first copy at once. `copy(buffer, box)` starts one, and `box.sample` counts runs of `samples`."""

    def __init__(self, box: Box, samples: int, size_bytes: int, copy: Callable[[Value, Box], None], chip: Chip) -> None:
        self._samples, self._pitch, self._copy, self._chip = samples, round_up(size_bytes, LINE_BYTES), copy, chip
        self._buffers = shared("patches", buffers_bytes(samples, size_bytes), LINE_BYTES)
        self._first = Box(box.first, box.sample * samples, box.thread)
        copy(self._buffers, self._first)

    def __iter__(self) -> Iterator[tuple[Value, Box]]:
        """Each box with its patch, once every copy that the block has started is done."""
        first = self._first
        if self._samples == 1:
            finish_copies(self._chip)
            yield self._buffers, first
            return
        count = minimum(parameter("samples", lambda problem: problem.samples) - first.sample, self._samples)
        for turn in loop(0, count, name="turn"):
            finish_copies(self._chip)
            with when(turn + 1 < count):
                self._copy(self._buffers + (turn + 1 & 1) * self._pitch, first.in_sample(first.sample + turn + 1))
            yield self._buffers + (turn & 1) * self._pitch, first.in_sample(first.sample + turn)
