"""Every config, every family, threads, graphs, many shapes and no memory. `scripts/hard-test` runs these in full."""

import functools
import gc
import itertools
import multiprocessing
import random
import resource
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from fusion import CHANNEL_ACTIVATIONS, assert_statistics_of, through_prologue
from nonfinite import assert_same_values, plant
from norms import norm_operands, norm_sums_call
from support import (
    Place,
    assert_close,
    check_conv,
    check_matmul,
    command,
    enabled,
    exact_conv,
    guarded_allocations,
    has_portable_patch,
)

import tilewright as tw
from tilewright.cli import problems
from tilewright.kernels import ALGORITHMS
from tilewright.ops.execute import call, saved_calls
from tilewright.planning.reuse import sum_order
from tilewright.problem import Tensor
from tilewright.records import seen
from tilewright.runtime.engines import gpu
from tilewright.targets import H100
from tilewright.torch.attention import ATTENTION
from tilewright.torch.eager import override

# Between them these offer every kernel, with splits, repacking, folds and each store variant. No side is a whole tile.
LAYERS = [
    "conv2d n=2 c=72 k=136 size=13x17 taps=3 padding=1 bias=yes beta=1 activation=relu",
    "conv2d n=2 c=72 k=88 size=19x11 taps=3 padding=1 winograd=yes",
    "conv2d n=2 c=70 k=42 size=11x18 taps=3 padding=1 layout=channels-first dtype=bf16",
    "conv2d n=3 c=136 k=200 size=17x8 taps=1 layout=channels-first bias=yes beta=1 activation=relu",
    "conv2d c=3 k=24 size=31x37 taps=5 stride=2 padding=2 padding_mode=reflect layout=channels-first",
    "conv3d c=24 k=40 size=3x6x9 taps=2x3x3 padding=1 dtype=fp32 precision=tf32",
    "conv2d c=48 k=72 size=9x11 taps=3 dtype=int8",
    "conv_transpose2d c=32 k=24 size=7x9 taps=2 stride=2",
    "conv_transpose2d c=24 k=20 size=7x10 taps=1x4 stride=1x2 padding=0x1 layout=channels-first",
    "conv2d_input n=2 c=40 k=24 size=11x13 taps=3 padding=1",
    "conv2d n=3 c=48 k=48 groups=6 size=9x19 taps=3 padding=1",
    "conv2d n=2 c=24 k=24 groups=24 size=13x19 taps=7 padding=3 activation=gelu",
    "conv2d n=2 c=6 k=12 groups=6 size=20x26 taps=3x9 padding=same layout=channels-first",
    "conv2d n=2 c=8 k=8 groups=8 size=11x13 taps=5 padding=2",
    "conv1d n=2 c=10 k=10 groups=10 size=300 taps=4 padding=3+0 activation=silu",
    "matmul m=200 n=136 k=520",
    "matmul m=136 n=72 k=272 b=column-major dtype=e4m3fn out_dtype=fp16",
    "matmul m=70 n=50 k=530 a=column-major dtype=fp32",
    "conv2d_weight n=3 c=32 k=40 size=15x18 taps=3 padding=1",
    "conv2d_weight n=3 c=8 k=8 groups=8 size=15x18 taps=7 padding=3 layout=channels-first",
    "conv2d_weight n=3 c=20 k=70 size=9x15 taps=3 padding=1 layout=channels-first",
    "conv2d_weight n=3 c=40 k=24 size=9x16 taps=1 layout=channels-first",
]
SHARES = 8
LRU_CACHE = type(functools.lru_cache(len))
STATM = Path("/proc/self/statm")


def plans_of(case, place):
    (plans,) = case.plans(place.run.chip if place.run else gpu(0).chip)
    return plans


def check_plans(case, plans, place):
    operands = reference.operands_of(case, place)
    checks = [(operands, reference.exact(case, operands))]
    # The emulator is slow to recompute sums, and has the smaller layers of test_nonfinite.py for that.
    if place.name == "gpu" and case.operands[0].itemsize > 1 and not case.op_call.activation:
        spoiled = reference.operands_of(case, place)
        for seed, name in enumerate(case.operation.names):
            plant(spoiled[name], random.Random(seed))
        checks.append((spoiled, reference.exact(case, {name: each.cpu() for name, each in spoiled.items()})))
    for plan, (given, exact) in itertools.product(plans, checks):
        with tw.force(plan.kernel, **plan.config):
            assert_same_values(reference.ours(case, given), exact, reference.tolerance(case), plan)


def family_of(plan):
    return plan.kernel, has_portable_patch(plan), plan.config["splits"] > 1, plan.config.get("chunks")


def of_each_family(plans):
    return {family_of(plan): plan for plan in reversed(plans)}.values()


@pytest.mark.parametrize("share", range(SHARES))
def test_every_candidate(kernels, share, hard, sample):
    for case in problems.read(LAYERS if hard else sample(LAYERS[share::SHARES], 1)):
        plans = plans_of(case, kernels)
        with guarded_allocations():
            check_plans(case, plans[share::SHARES] if hard else [random.Random(share).choice(plans)], kernels)


@pytest.mark.parametrize("layer", LAYERS)
def test_each_family(kernels, layer, sample):
    """This is what runs under compute-sanitizer, so no guard hides an array's end."""
    (case,) = problems.read([layer])
    check_plans(case, sample(of_each_family(plans_of(case, kernels)), 1), kernels)


def check_steps_between_layers(place, x, w, activation):
    """Each in the kernel and as a pass."""
    scale, gain = place.randn(len(x), x.shape[1]), place.randn(len(w)).abs() + 0.5
    keywords = {"padding": 1, "in_scale": scale, "in_activation": "sigmoid", "preactivation": True}
    keywords["activation"] = CHANNEL_ACTIVATIONS[activation][0](gain, gain)
    exact = exact_conv(through_prologue(x, scale, None, "sigmoid"), w, padding=1)
    for is_fused in (False, True):
        with tw.force("halo", prologue_in_loader=is_fused, activation_in_epilogue=is_fused):
            assert_close(tw.conv2d(x, w, **keywords)[1], exact)
    norm_sums_call(place.image(2, 72, 9, 11), place.image(16, 72, 3, 3), x, 8, False)[1]()
    query = place.randn(1, 1, 40, 16)
    assert ATTENTION(query, query, query, None, False).isfinite().all()


@pytest.mark.parametrize("last", [False, True])
def test_each_family_of_norms(kernels, last):
    """This runs under compute-sanitizer too."""
    x, w, bias = kernels.layer(2, 16, 9, 11, 72 if last else 24, 3, 3)
    for plan in of_each_family(tw.explain(tw.conv2d, x, w, statistics="channel")) if kernels.name == "gpu" else ():
        with tw.force(plan.kernel, **plan.config):
            y, *moments = tw.conv2d(x, w, bias, statistics="channel")
        assert_statistics_of(y, "channel", *moments)
    if kernels.name == "gpu":
        check_steps_between_layers(kernels, x, w, "rms_norm and silu" if last else "learned snake")
    x, weight, bias, residual, gradient = norm_operands(kernels, (2, 8, 5, 8), last, torch.float16, has_residual=True)
    ours, wide = (
        [each.to(dtype).detach().requires_grad_() for each in (x, weight, bias, residual)]
        for dtype in (x.dtype, torch.float64)
    )
    tw.group_norm(ours[0], 2, *ours[1:3], residual=ours[3], activation="tanh").backward(gradient)
    (torch.group_norm(wide[0].contiguous(), 2, *wide[1:3]) + wide[3]).tanh().backward(gradient.double())
    for actual, exact in zip(ours, wide, strict=True):
        assert_close(actual.grad, exact.grad)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [layer for layer in LAYERS if "_weight" not in layer])
def test_plans_that_may_stand_in_for_each_other_give_the_same_bits(layer, hard):
    """Not in the emulator, where BLAS chooses the order within each product."""
    (case,) = problems.read([layer])
    operands, (plans,) = reference.operands_of(case, Place("gpu")), case.plans(gpu(0).chip)
    for best in {plan.kernel: plan for plan in reversed(plans)}.values():
        alike, results = [plan for plan in plans if sum_order(plan) == sum_order(best)], []
        for plan in [best, *random.Random(0).choices(alike, k=16 if hard else 4)]:
            with tw.force(plan.kernel, **plan.config):
                results.append(reference.ours(case, operands))
            assert torch.equal(results[0], results[-1]), (best, plan)


def test_the_layers_reach_every_family():
    plans = [plan for case in problems.read(LAYERS) for plan in of_each_family(case.plans(H100)[0])]
    launched = {launch.kernel.name.removeprefix("tw_") for plan in plans for launch in plan.launches}
    assert launched == ALGORITHMS.keys() - {"specialised"} | {
        "repack",
        "transform_filters",
        "sum_parts",
        "sum_many_parts",
        "to_channels_last",
    }


def test_eight_threads_on_their_own_streams(kernels):
    """They meet the problem at once, so they also plan, compile and launch its one plan together."""
    layers = [kernels.layer(1, 24, 9, 10, 40, 3, 3) for _ in range(8)]
    on_gpu = kernels.name == "gpu"

    def repeat(x, w, bias):
        if on_gpu:
            torch.cuda.set_stream(stream := torch.cuda.Stream())
            stream.wait_stream(torch.cuda.default_stream())
        first, *others = (tw.conv2d(x, w.contiguous(), bias, padding=2) for _ in range(200 if on_gpu else 2))
        assert_close(first, exact_conv(x, w, bias, padding=2))
        return all(torch.equal(first, other) for other in others)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(repeat, *zip(*layers, strict=True)))


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_capture_and_replay(layer):
    (case,) = problems.read([layer])
    place, graph = Place("gpu"), torch.cuda.CUDAGraph()
    operands = reference.operands_of(case, place)
    with torch.cuda.graph(graph):
        captured = reference.ours(case, operands)
    for _ in range(3):
        for name, fresh in reference.operands_of(case, place).items():
            operands[name].copy_(fresh)
        graph.replay()
        assert torch.equal(captured, reference.ours(case, operands))


@pytest.mark.parametrize("layer", LAYERS)
def test_planning_keeps_nothing_of_its_caller_alive(layer):
    """Otherwise tensors would wait for the garbage collector, and a CUDA graph might be destroyed during a capture."""

    def caller():
        local = np.empty(1)
        problems.read([layer])[0].plans(H100)
        return weakref.ref(local)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()


def descriptions_kept(place, lengths):
    """How many more tensor descriptions live after some new shapes, besides those in tables of a bounded size."""

    def count():
        modules = [module for name, module in sys.modules.items() if name.startswith("tilewright")]
        for each in (each for module in modules for each in vars(module).values()):
            if type(each) is LRU_CACHE and each.cache_info().maxsize:
                each.cache_clear()
        override.forget_routes()
        saved_calls.made.clear()
        seen.clear()
        gc.collect()
        return sum(type(each) is Tensor for each in gc.get_objects())

    before = count()
    with enabled():
        for length in lengths:
            torch.conv1d(place.randn(1, 8, length), place.randn(8, 8, 3), stride=64)
            tw.matmul(place.randn(length, 8), place.randn(8, 8))
    place.run.launches.clear()
    return count() - before


def test_only_bounded_tables_remember_a_shape(monkeypatch):
    with Place("emulator") as place:
        descriptions_kept(place, [8])
        assert descriptions_kept(place, range(9, 15)) <= 0
        monkeypatch.setattr(call, "describe_tensors", leaking(call.describe_tensors))
        assert descriptions_kept(place, range(15, 17)) > 0


def leaking(function):
    results = []
    return lambda *arguments: results.append(function(*arguments)) or results[-1]


def resident_mebibytes():
    """Not getrusage's peak, which a process inherits from its parent."""
    return int(STATM.read_text().split()[1]) * resource.getpagesize() >> 20


def sizes_at_half_and_whole(where, count):
    """The exact results come from the CPU, since cuDNN and cuBLAS keep plans for each shape too."""
    sizes, saved_calls.MOST_CALLS = [], 4096
    with Place(where) as place, enabled():
        w = place.randn(8, 8, 3)
        # Arrays that grew steadily would fragment the C heap by themselves.
        for done, number in enumerate(random.Random(0).sample(range(count), count), 1):
            if number % 8:
                x = place.randn(1, 8, number // 8 + 3).expand(number % 8, -1, -1)
                assert_close(torch.conv1d(x, w, stride=64).cpu(), exact_conv(x.cpu(), w.cpu(), stride=64))
            else:
                a, b = place.randn(number // 8 % 50 + 1, 8), place.randn(8, number // 400 + 1)
                assert_close(tw.matmul(a, b).cpu(), a.cpu().double() @ b.cpu().double())
            if place.run:
                place.run.launches.clear()
            if done in (count // 2, count):
                sizes.append(resident_mebibytes())
    return sizes


@pytest.mark.skipif(not STATM.exists(), reason="it needs Linux")
@pytest.mark.parametrize("where", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_host_memory_stays_bounded_over_many_shapes(where, hard):
    """Every table is full by the 5,000th shape. A new process has no freed memory for a leak to hide in."""
    if not hard:
        pytest.skip("it needs --hard: fewer shapes would not fill the tables")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        half, whole = pool.submit(sizes_at_half_and_whole, where, 10_000).result()
    print(f"{half} MiB after half the shapes, and {whole} after all")
    assert whole - half < 48


def test_no_memory_is_the_allocators_own_error(anywhere):
    x, w, _ = anywhere.layer(1, 8, 1, 1, 8, 1, 1)
    shape = 2**20, 8, 2**14, 2**14
    if anywhere.name == "gpu":
        huge, error = (x.expand(shape), w), torch.OutOfMemoryError
    else:
        huge, error = (np.broadcast_to(x.numpy(), shape), w.numpy()), MemoryError
    with pytest.raises(error):
        tw.conv2d(*huge)
    check_conv(x, w)


@pytest.mark.gpu
def test_eight_processes_tune_into_one_cache(empty_cache, tmp_path):
    def tune(rows):
        return command(f"tune matmul m={rows} n=64 k=64 matmul m=99 n=64 k=64", tmp_path, gpu=True)

    with ThreadPoolExecutor(8) as pool:
        assert [done.stderr for done in pool.map(tune, range(1, 9)) if done.returncode] == []
    for rows in (*range(1, 9), 99):
        operands = Place("gpu").randn(rows, 64), Place("gpu").randn(64, 64)
        assert tw.explain(tw.matmul, *operands)[0].measured_us
        check_matmul(*operands)
