"""Keeping long sums accurate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tilewright.lang import Int, Registers, Value, f16, f32, loop, minimum, u32, unpack


def clear(arrays: Sequence[Registers]) -> None:
    for array in arrays:
        for index in range(len(array)):
            array[index] = 0


def _widened(sums: Registers, index: int) -> Value:
    """Words hold two sums of fp16."""
    return unpack(sums[index // 2], f16)[index % 2].to(f32) if sums.type == u32 else sums[index]


def promote(sums: Sequence[Registers], totals: Sequence[Registers]) -> None:
    for total, partial in zip(totals, sums, strict=True):
        for index in range(len(total)):
            total[index] += _widened(partial, index)


def promoted_steps(
    count: Int,
    period: int,
    sums: Sequence[Registers],
    totals: Sequence[Registers],
    restart: Callable[[], None],
    settle: Callable[[], None] = lambda: None,
) -> Iterator[Value]:
    """A loop of `count` steps, in which the sums are restarted, settled and added to the totals once in each period."""
    clear(totals)
    for first in loop(0, count, period, "first_step"):
        restart()
        yield from loop(first, minimum(first + period, count), name="step")
        settle()
        promote(sums, totals)
