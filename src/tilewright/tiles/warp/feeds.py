"""How the portable loop gets an operand: through a ring of buffers, or from a patch (tiles/warp/patch_loader.py)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from tilewright.lang import Int, Value
from tilewright.tiles.warp.staged_loader import ChunkLoader
from tilewright.tiles.warp.warp_gemm import Chunks


class Feed(Protocol):
    """One operand's way into shared memory. A `buffer` is the address of one stage of the ring."""

    def preload(self, stage: int) -> None:
        """Starts loading what one of the first steps needs."""

    def steps(self, load: Value) -> Iterator[None]:
        """A loop over the steps that one load of this operand serves."""

    def tile(self, buffer: Value) -> Chunks:
        """What this step multiplies."""

    def start(self, buffer: Value) -> None:
        """Starts loading for a later step."""

    def finish(self) -> None:
        """Stores whatever has gone through registers."""


@dataclass(frozen=True)
class RingFeed:
    """A new tile for each step, which lies so far into its buffer."""

    loader: ChunkLoader
    buffer_of: Callable[[Int], Value]
    offset_bytes: int

    def preload(self, stage: int) -> None:
        self.start(self.buffer_of(stage))

    def steps(self, load: Value) -> Iterator[None]:
        yield

    def tile(self, buffer: Value) -> Chunks:
        return partial(self.loader.layout.chunk, buffer + self.offset_bytes)

    def start(self, buffer: Value) -> None:
        self.loader.start(buffer + self.offset_bytes)

    def finish(self) -> None:
        self.loader.finish()
