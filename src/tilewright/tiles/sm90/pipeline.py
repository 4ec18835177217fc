"""A pipeline: a ring of shared-memory stages between a producer and its consumers.

Each stage has two mbarriers. `full` completes when the stage's bytes have landed, and `empty` when every warp that
reads it has let it go. Each thread walks the ring with a cursor of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from tilewright.lang import Int, TraceError, Value, Variable, loop, shared, sync_warp, thread_index, when
from tilewright.targets.nvidia import mbarrier, tma
from tilewright.targets.nvidia.dialect import SHARED_ALIGNMENT_BYTES
from tilewright.targets.nvidia.threads import LANES, in_block
from tilewright.tiles.core.smem_layouts import Layout, SharedTile


class Loader(Protocol):
    @property
    def layout(self) -> Layout: ...

    @property
    def blocks(self) -> int:
        """How many blocks of the cluster each of its copies writes to."""


@dataclass(frozen=True)
class Stage:
    tiles: dict[Loader, SharedTile]
    full: Value

    def __getitem__(self, loader: Loader) -> SharedTile:
        if loader not in self.tiles:
            raise TraceError("this loader is not one of those that the pipeline was made with")
        return self.tiles[loader]


def _announce_stores(barrier: Value) -> None:
    """A warp arrives, once wgmma can see what it has stored."""
    tma.fence_proxy()
    sync_warp()
    with when(thread_index() % LANES == 0):
        mbarrier.arrive(barrier)


class Pipeline:
    """Each stage holds one tile for each loader. `readers` and `writers` count one block's warps."""

    def __init__(self, name: str, stages: int, loaders: Sequence[Loader], readers: int, writers: int = 1) -> None:
        if not isinstance(stages, int) or stages < 1 or not loaders:
            raise TraceError(f"a pipeline needs a loader, and a positive Python number of stages, not {stages!r}")
        self._stages, self._loaders = stages, loaders
        self._blocks = max(loader.blocks for loader in loaders)
        self._stage_bytes = sum(loader.layout.aligned_bytes for loader in loaders)
        self._data = shared(name, stages * self._stage_bytes, SHARED_ALIGNMENT_BYTES)
        self._full = shared(f"{name}_full", stages * mbarrier.BYTES)
        self._empty = shared(f"{name}_empty", stages * mbarrier.BYTES)
        self.index, self._phase = Variable(f"{name}_stage", 0), Variable(f"{name}_phase", 0)
        with when((thread := thread_index()) < stages):
            mbarrier.barrier_init(self._full + thread * mbarrier.BYTES, writers)
            mbarrier.barrier_init(self._empty + thread * mbarrier.BYTES, readers * self._blocks)

    def _stage(self) -> Stage:
        address, tiles = self._data + self.index * self._stage_bytes, {}
        for loader in self._loaders:
            tiles[loader] = SharedTile(address, loader.layout)
            address += loader.layout.aligned_bytes
        return Stage(tiles, self._full + self.index * mbarrier.BYTES)

    def _wait_until_empty(self) -> None:
        mbarrier.wait(self._empty + self.index * mbarrier.BYTES, self._phase ^ 1)

    def _advance(self) -> None:
        self.index.set(self.index + 1)
        with when(self.index == self._stages):
            self.index.set(0)
            self._next_lap()

    def _next_lap(self) -> None:
        self._phase.set(self._phase ^ 1)

    @contextmanager
    def producer_acquire(self) -> Iterator[Stage]:
        """For the producer: the next stage, once it is empty. Every loader must then load its tile."""
        self._wait_until_empty()
        stage = self._stage()
        mbarrier.arrive_expecting(stage.full, sum(loader.layout.bytes for loader in self._loaders))
        yield stage
        self._advance()

    @contextmanager
    def writer_acquire(self) -> Iterator[Stage]:
        """As `producer_acquire`, for each of the warps that write a stage with ordinary stores."""
        self._wait_until_empty()
        stage = self._stage()
        yield stage
        _announce_stores(stage.full)
        self._advance()

    def drain(self) -> None:
        """For the producer, at its end: keeps the block alive while other blocks may still signal its barriers."""
        if self._blocks > 1:
            for _ in loop(0, self._stages):
                self._wait_until_empty()
                self._advance()

    @contextmanager
    def consumer_wait(self) -> Iterator[Stage]:
        """For a consumer: the next stage, once it is full. It stays the consumer's until `release`."""
        stage = self._stage()
        mbarrier.wait(stage.full, self._phase)
        yield stage
        self._advance()

    def release(self, index: Value) -> None:
        """Lets a stage go, in every block that writes to it. A negative index stands for no stage."""
        lane, empty = thread_index() % LANES, self._empty + index * mbarrier.BYTES
        with when((index >= 0) & (lane < self._blocks)):
            if self._blocks == 1:
                mbarrier.arrive(empty)
            else:
                mbarrier.arrive_in_cluster(in_block(empty, lane))

    def skip(self, stages: Int) -> None:
        """For a consumer: passes over stages that another consumer reads."""
        position = self.index + stages
        self._phase.set(self._phase ^ (position // self._stages & 1))
        self.index.set(position % self._stages)


class TransformPipeline(Pipeline):
    """A pipeline whose stages so many `transformers`, which are warps, change in place before the consumers read them.

    Each stage has a third mbarrier, `ready`, which completes when they all have.
    """

    def __init__(self, name: str, stages: int, loaders: Sequence[Loader], readers: int, transformers: int) -> None:
        super().__init__(name, stages, loaders, readers)
        self._ready = shared(f"{name}_ready", stages * mbarrier.BYTES)
        with when((thread := thread_index()) < stages):
            mbarrier.barrier_init(self._ready + thread * mbarrier.BYTES, transformers)

    @contextmanager
    def transformer_wait(self) -> Iterator[Stage]:
        """For a transformer: the next stage, once it is full."""
        with super().consumer_wait() as stage:
            yield stage
            _announce_stores(self._ready + self.index * mbarrier.BYTES)

    @contextmanager
    def consumer_wait(self) -> Iterator[Stage]:
        mbarrier.wait(self._ready + self.index * mbarrier.BYTES, self._phase)
        yield self._stage()
        self._advance()


class ResidentPipeline(Pipeline):
    """A pipeline that is filled once, and then read whole for every tile."""

    def _next_lap(self) -> None:
        pass

    def release(self, index: Value) -> None:
        pass

    def skip(self, stages: Int) -> None:
        pass
