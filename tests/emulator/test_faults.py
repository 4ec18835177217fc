"""Each of the emulator's reports, proved on a kernel with that fault planted in it."""

import linecache
import re
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from support import Place

import tilewright as tw
from tilewright import lang
from tilewright.emulator.memory import bank_conflicts
from tilewright.kernels import ALGORITHMS
from tilewright.lang import f16, f32, i32, i64
from tilewright.targets.nvidia import mbarrier, threads, tma, wgmma
from tilewright.targets.nvidia.tensor_map import TENSOR_MAP, TensorMap
from tilewright.tiles.sm90.pipeline import Pipeline
from tilewright.tiles.sm90.warpgroup_gemm import WarpgroupGemm

STEPS, TILE_BYTES = 3, 64 * 16 * 2


def pipeline(fault):
    """A producer warp feeds one stage, and a warpgroup sums tile @ tile.T. It sends the sums out by TMA."""

    def planted(chip):
        lang.grid(lambda _: 1, 160)
        source = lang.parameter("source", lambda _: TensorMap("x", 2, (16, 64 * STEPS), (32,), (16, 64)), TENSOR_MAP)
        result = lang.parameter("result", lambda _: TensorMap("y", 4, (8, 128), (32,), (8, 128)), TENSOR_MAP)
        tile, staging = lang.shared("tile", TILE_BYTES, 1024), lang.shared("staging", 128 * 32, 1024)
        full, empty, thread = lang.shared("full", 8), lang.shared("empty", 8), lang.thread_index()
        with lang.when(thread == 0):
            mbarrier.barrier_init(full, 1)
            mbarrier.barrier_init(empty, 128)
        if fault != "no barrier after set-up":
            lang.sync_block()

        with lang.when(thread == 128):
            for step in lang.loop(0, STEPS):
                if fault != "producer does not wait":
                    mbarrier.wait(empty, step & 1 ^ 1)
                announced = TILE_BYTES + {"too many bytes": 16, "too few bytes": -16}.get(fault, 0)
                mbarrier.arrive_expecting(full, announced)
                tma.load(source, tile, full, [0, step * 64])

        with lang.when(thread < 128):
            sums = lang.Registers("sums", f32, 8)
            for step in lang.loop(0, STEPS):
                if fault != "consumer does not wait":
                    mbarrier.wait(full, step & 1)
                descriptor = wgmma.descriptor(tile, 32, 256)
                wgmma.wgmma_fence()
                wgmma.Wgmma(f16, f16, 16)(sums, descriptor, descriptor, step > 0)
                wgmma.wgmma_commit()
                if fault == "early release":
                    mbarrier.arrive(empty)
                if fault == "sums read early":
                    sums[0] += 0.0
                wgmma.wgmma_wait(0, sums)
                if fault != "early release":
                    mbarrier.arrive(empty)
            for index, value in enumerate(sums):
                lang.store(staging + thread * 32 + index * 4, value)
            if fault != "no proxy fence":
                tma.fence_proxy()
            threads.sync_named(1, 128)
            with lang.when(thread == 0):
                tma.store(result, staging, [0, 0])
                tma.commit_stores()
                if fault != "exit during a store":
                    tma.wait_for_stores()

    y = np.zeros((128, 8), np.float32)
    with tw.emulate("sm90"):
        tw.launch(planted, x=np.ones((64 * STEPS, 16), np.float16), y=y)
    return y


def test_the_pipeline_is_right_with_no_fault_planted():
    assert (pipeline(None) == 16 * STEPS).all()


@pytest.mark.parametrize(
    ("fault", "kind", "phrases"),
    [
        ("consumer does not wait", "race", ["tma.load(source", "wgmma.Wgmma(f16, f16, 16)"]),
        ("producer does not wait", "illegal|race", ["mbarrier.arrive_expecting|tma.load"]),
        ("early release", "race", ["asynchronous read", "wgmma.Wgmma(f16, f16, 16)", "tma.load(source"]),
        ("sums read early", "race", ["registers are used with no wait", "sums[0] += 0.0"]),
        ("too many bytes", "deadlock", ["expects 2064 bytes but was sent 2048", "mbarrier.wait(full"]),
        ("too few bytes", "deadlock", ["expects 2032 bytes but was sent 2048", "mbarrier.wait(full"]),
        ("no proxy fence", "race", ["no proxy fence", "lang.store(staging", "tma.store(result"]),
        ("exit during a store", "race", ["may end before", "tma.store(result"]),
        ("no barrier after set-up", "race", ["mbarrier.barrier_init(full"]),
    ],
)
def test_a_planted_fault_is_reported_with_its_lines(fault, kind, phrases):
    with pytest.raises(tw.KernelFault) as caught:
        pipeline(fault)
    report = str(caught.value)
    assert caught.value.kind in kind.split("|")
    for phrase in phrases:
        assert any(option in report for option in phrase.split("|")), report
    file, line, text = re.search(r'File "(.+)", line (\d+): (.+)', report).groups()
    assert file == __file__
    assert linecache.getline(file, int(line)).strip() == text


def run(body, threads=64, cluster=1):
    def planted(chip):
        lang.grid(lambda _: cluster, threads, cluster)
        body(lang.shared("buffer", 256), lang.pointer("x"), lang.thread_index())

    with tw.emulate("sm90") as emulated:
        tw.launch(planted, x=np.zeros(64, np.int32))
    return emulated.launches[0]


@pytest.mark.parametrize("writer", [0, 1])
def test_a_race_is_found_whichever_warp_runs_first(writer):
    def body(buffer, x, thread):
        lang.store(buffer + thread * 4, thread)
        lang.sync_block()
        lang.store(buffer, thread, thread == 32 * writer)
        lang.load(i32, buffer, thread == 32 * (1 - writer))

    with pytest.raises(tw.KernelFault, match="race: nothing orders"):
        run(body)


def uneven_barrier(buffer, x, thread):
    with lang.when(thread < 32):
        lang.sync_block()


def divergent_barrier(buffer, x, thread):
    with lang.when(thread < 5):
        lang.sync_block()


def passes_to_the_next_lane(buffer, x, thread, synced=False):
    lang.store(buffer + thread * 4, thread)
    if synced:
        lang.sync_warp()
    return lang.load(i32, buffer + (thread ^ 1) * 4)


def overwrites_what_a_lane_reads(buffer, x, thread):
    theirs = passes_to_the_next_lane(buffer, x, thread, synced=True)
    lang.store(buffer + thread * 4, theirs + lang.load(i32, buffer + thread * 4))


def overwrites_part_of_a_wider_write(buffer, x, thread):
    lang.store(x, lang.pack([thread] * 4), thread == 0)
    lang.store(x + 8, thread, thread == 32)


def endless_loop(buffer, x, thread):
    for _ in lang.loop(0, 4, thread):
        pass


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (lambda buffer, x, t: lang.store(buffer + t * 4 + 4, t), "out of bounds: 4 bytes at offset 256"),
        (lambda buffer, x, t: lang.store(buffer - 4, t, t == 0), "out of bounds: 4 bytes at offset -4"),
        (lambda buffer, x, t: lang.load(i32, x + (t * 4 + 4).to(i64)), "out of bounds: global"),
        (lambda buffer, x, t: lang.store(x - 4, t), "out of bounds: global"),
        (lambda buffer, x, t: lang.load(i32, x + 2), "misaligned: 4 bytes at global"),
        (lambda buffer, x, t: lang.store(buffer + 1, t, t == 0), "misaligned: 4 bytes at shared"),
        (lambda buffer, x, t: lang.load(i32, buffer + 8), "unwritten: .* offset 8"),
        (lambda buffer, x, t: lang.store(buffer, t), "race: two lanes"),
        (lambda buffer, x, t: 1 << t, "illegal: << and >> need a count from 0 to 31"),
        (lambda buffer, x, t: (t - 1) // 2, "illegal: // and %"),
        (lambda buffer, x, t: lang.store(x, t), "race: two lanes .* global address"),
        (lambda buffer, x, t: lang.store(x, t, t % 32 == 0), "race: .* global address:(?s:.*)warp 0(?s:.*)warp 1"),
        (overwrites_part_of_a_wider_write, "race: .* two writes to one global address"),
        (passes_to_the_next_lane, "race: .* no sync_warp:\\s+write by warp 0"),
        (overwrites_what_a_lane_reads, "race: .* no sync_warp:\\s+read by warp 0"),
        (uneven_barrier, "deadlock: (?s:.*) has 32 of 64 threads"),
        (divergent_barrier, "illegal: .* needs every lane"),
        (endless_loop, "deadlock: a loop never ends"),
    ],
)
def test_small_faults(body, report):
    with pytest.raises(tw.KernelFault, match=report):
        run(body)


def test_two_blocks_may_not_write_one_address():
    def planted(chip):
        lang.grid(lambda _: 2, 32)
        lang.store(lang.pointer("x"), lang.block_index(), lang.thread_index() == 0)

    with tw.emulate("sm80"), pytest.raises(tw.KernelFault, match=r"warp 0 of block 0(?s:.*)warp 0 of block 1"):
        tw.launch(planted, x=np.zeros(1, np.int32))


def test_ordered_accesses_are_no_fault():
    def body(buffer, x, thread):
        lang.store(buffer + thread * 4, thread)
        lang.store(buffer + thread * 4, lang.load(i32, buffer + thread * 4) + 1)
        passes_to_the_next_lane(buffer, x, thread, synced=True)
        lang.store(x, thread, thread == 40)
        lang.sync_block()
        lang.store(x, thread, thread == 0)

    assert run(body).bytes["global write"] == 8


def test_the_outputs_that_were_never_written_are_listed():
    def planted(chip):
        lang.grid(lambda _: 1, 32)
        thread = lang.thread_index()
        lang.store(lang.pointer("y") + (thread * 2).to(i64), thread.to(f16), (thread < 12) & (thread != 5))

    with tw.emulate("sm80") as emulated:
        tw.launch(planted, x=np.zeros(2), y=np.zeros((4, 2), np.float32).T)
    (record,) = emulated.launches
    assert (record.unwritten("x"), record.unwritten("y")) == ([(0,), (1,)], [(0, 1), (0, 3), (1, 3)])
    with pytest.raises(ValueError, match="one of x, y, not 'z'"):
        record.unwritten("z")


def test_a_masked_access_is_not_made():
    record = run(lambda buffer, x, t: lang.load(i32, x + (t * 400).to(i64), t == 0))
    assert record.bytes["global read"] == 4


@pytest.mark.parametrize(("step_bytes", "conflicts"), [(4, 0), (8, 1)])
def test_bank_conflicts_are_counted(step_bytes, conflicts):
    record = run(lambda buffer, x, t: lang.store(buffer + t * step_bytes, t), threads=32)
    assert (record.bank_conflicts, record.bytes["shared write"]) == (conflicts, 128)


@pytest.mark.parametrize(
    ("width", "step_bytes", "conflicts"), [(2, 2, 0), (4, 0, 0), (4, 128, 31), (8, 16, 2), (16, 16, 0), (16, 128, 28)]
)
def test_lanes_share_a_word_freely_and_wide_ones_take_turns(width, step_bytes, conflicts):
    assert bank_conflicts(np.arange(32) * step_bytes, width) == conflicts


@contextmanager
def release_at_once(self, pipeline):
    with pipeline.consumer_wait() as stage:
        yield stage
        pipeline.release(pipeline.index)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "report"),
    [
        (WarpgroupGemm, "consumer_wait", release_at_once, "race: nothing orders"),
        (Pipeline, "drain", lambda self: None, "race: block . may end before"),
        (tma, "fence_proxy", lambda: None, "no proxy fence"),
        (tma, "wait_for_stores", lambda: None, "race"),
        (mbarrier, "publish", lambda: None, "race: another block's mbarrier is used before"),
    ],
)
def test_faults_planted_in_a_shipped_kernel(monkeypatch, owner, name, replacement, report):
    monkeypatch.setattr(owner, name, replacement)
    shipped = ALGORITHMS["im2col"]
    # A new function, so that it is traced anew and the damaged trace is never reused.
    damaged = replace(shipped, function=lambda *arguments: shipped.function(*arguments))
    with Place("emulator") as place, tw.force(damaged, on_rows="filters", pixels=64, multicast="filters", splits=1):
        operands = place.layer(1, 64, 16, 16, 8, 3, 3)
        with pytest.raises(tw.KernelFault, match=report):
            tw.conv2d(*operands)


def test_one_lane_cannot_hand_over_what_the_others_wrote(monkeypatch):
    monkeypatch.setattr("tilewright.tiles.sm90.pipeline.sync_warp", lambda: None)
    shipped = ALGORITHMS["gather"]
    damaged = replace(shipped, function=lambda *arguments: shipped.function(*arguments))
    with Place("emulator") as place, tw.force(damaged), pytest.raises(tw.KernelFault, match="race: nothing orders"):
        tw.conv2d(*place.layer(1, 16, 6, 6, 8, 3, 3))
