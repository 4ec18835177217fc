"""Tiny kernels that each show what one instruction does to raw bytes.

`python tests/recordings/probes.py FILE.npz` records their inputs and results on a Hopper GPU. `h100.npz` was made so,
and `h200.npz`, which keeps only the probes that the other lacks.
"""

import sys
from functools import partial

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright import lang
from tilewright.lang import bf16, e4m3, e5m2, f16, f32, i8, i64, u32
from tilewright.targets.nvidia import halves, mbarrier, mma, stmatrix, threads, tma, wgmma
from tilewright.targets.nvidia.tensor_map import TENSOR_MAP, Im2colMap, TensorMap

THREADS = 128
TILE_BYTES = 8192
IMAGE = (72, 7, 6, 3)  # C, W, H, N
IMAGE_STRIDES = (144, 144 * 7, 144 * 42)


def words(size_bytes):
    return lang.loop(lang.thread_index() * 4, size_bytes, THREADS * 4)


def tile_from(name, size_bytes):
    tile, source = lang.shared("tile", size_bytes, 1024), lang.pointer(name)
    for offset in words(size_bytes):
        lang.store(tile + offset, lang.load(u32, source + offset.to(i64)))
    tma.fence_proxy()
    lang.sync_block()
    return tile


def dump(tile, size_bytes):
    destination = lang.pointer("result") + (lang.block_index() * size_bytes).to(i64)
    for offset in words(size_bytes):
        lang.store(destination + offset.to(i64), lang.load(u32, tile + offset))


def tma_load(map, at, taps=None, skip_bytes=0, blocks=1):
    def load_probe(chip):
        lang.grid(lambda _: blocks, THREADS, blocks)
        handle, barrier = lang.parameter("map", lambda _: map, TENSOR_MAP), lang.shared("barrier", 8)
        tile = tile_from("result", TILE_BYTES)
        with lang.when(lang.thread_index() == 0):
            mbarrier.barrier_init(barrier, 1)
            mbarrier.arrive_expecting(barrier, int(np.prod(map.box)) * map.itemsize)
        mbarrier.publish()
        threads.sync_cluster()
        with lang.when((lang.thread_index() == 0) & (lang.block_index() == blocks - 1)):
            if taps:
                offsets = [lang.constant(tap, lang.i32) for tap in taps]
                tma.load_im2col(handle, tile + skip_bytes, barrier, at, offsets, blocks)
            else:
                tma.load(handle, tile + skip_bytes, barrier, at, blocks)
        mbarrier.wait(barrier, 0)
        threads.sync_cluster()
        dump(tile, TILE_BYTES)

    def arrays(random):
        image = np.arange(1, np.prod(IMAGE) + 1, dtype=np.uint16)
        return {"image": image, "result": np.full(blocks * TILE_BYTES // 2, 0xFFFF, np.uint16)}

    return load_probe, arrays


def tma_store(box, at):
    def store_probe(chip):
        lang.grid(lambda _: 1, THREADS)
        handle = lang.parameter("map", lambda _: TensorMap("result", 2, IMAGE, IMAGE_STRIDES, box), TENSOR_MAP)
        tile = tile_from("source", TILE_BYTES)
        with lang.when(lang.thread_index() == 0):
            tma.store(handle, tile, at)
            tma.commit_stores()
            tma.wait_for_stores()

    source = np.arange(1, TILE_BYTES // 2 + 1, dtype=np.uint16)
    return store_probe, lambda random: {"source": source, "result": np.zeros(np.prod(IMAGE), np.uint16)}


def product(shape, a_fields, b_fields, b_skip_bytes=0, whole_numbers=True):
    def wgmma_probe(chip):
        lang.grid(lambda _: 1, THREADS)
        a, b = tile_from("a", TILE_BYTES), tile_from("b", TILE_BYTES)
        sums = lang.Registers("sums", mma.sum_type(shape.a_type), shape.registers)
        descriptors = wgmma.descriptor(a, *a_fields), wgmma.descriptor(b + b_skip_bytes, *b_fields)
        wgmma.wgmma_fence()
        shape(sums, *descriptors, False)
        shape(sums, *descriptors, True)
        wgmma.wgmma_commit()
        wgmma.wgmma_wait(0, sums)
        dump_registers(sums)

    return wgmma_probe, partial(operands, (shape.a_type, shape.b_type), TILE_BYTES, shape.registers, whole_numbers)


def dump_registers(sums):
    destination = lang.pointer("result") + (lang.thread_index() * (4 * len(sums))).to(i64)
    for index, value in enumerate(sums):
        lang.store(destination + 4 * index, value)


def operands(types, size_bytes, registers, whole_numbers, random):
    draw = partial(random.integers, -2, 3) if whole_numbers else random.standard_normal
    values = draw((2, size_bytes // types[0].bytes))
    a, b = (each.astype(type.numpy).view(np.uint16) for each, type in zip(values, types, strict=True))
    return {"a": a, "b": b, "result": np.zeros(THREADS * registers, mma.sum_type(types[0]).numpy)}


def pack_and_store(type, store=stmatrix.store_transposed):
    def stmatrix_probe(chip):
        lang.grid(lambda _: 1, THREADS)
        tile, thread = lang.shared("tile", THREADS * 16), lang.thread_index()
        source = lang.pointer("source") + (thread * 32).to(i64)
        values = [lang.load(f32, source + 4 * index) for index in range(8)]
        pairs = [stmatrix.pack(type, *values[index : index + 2]) for index in range(0, 8, 2)]
        store(tile + thread * 37 % THREADS * 16, *pairs)
        lang.sync_block()
        dump(tile, THREADS * 16)

    def arrays(random):
        source = (random.standard_normal(THREADS * 8) * 10.0 ** random.integers(-8, 6, THREADS * 8)).astype(np.float32)
        ties = 1 + np.arange(8) * float(ml_dtypes.finfo(type.numpy).eps) / 2
        source[:12] = [*ties, np.inf, -np.inf, -0.0, 65520]
        return {"source": source, "result": np.zeros(THREADS * 8, np.uint16)}

    return stmatrix_probe, arrays


def tma_rounding():
    kernel, _ = tma_load(TensorMap("image", 4, (32, 32), (128,), (32, 32), rounds_to_tf32=True), (0, 0))
    return kernel, lambda random: {
        "image": awkward_for_tf32(random, 1024),
        "result": np.zeros(TILE_BYTES // 4, np.uint32),
    }


def awkward_for_tf32(random, count):
    values = (random.standard_normal(count) * 10.0 ** random.integers(-41, 38, count)).astype(np.float32)
    values[:12] = [*(1 + np.arange(8) * 2.0**-11), np.inf, -np.inf, -0.0, np.finfo(np.float32).max]
    return values


def convert_to_tf32():
    def cvt_probe(chip):
        lang.grid(lambda _: 1, THREADS)
        offset = (lang.thread_index() * 4).to(i64)
        lang.store(lang.pointer("result") + offset, mma.round_to_tf32(lang.load(f32, lang.pointer("source") + offset)))

    return cvt_probe, lambda random: {
        "source": awkward_for_tf32(random, THREADS),
        "result": np.zeros(THREADS, np.uint32),
    }


def warp_product(type, generation):
    """ldmatrix from scattered rows, and then mma.sync."""

    def mma_probe(chip):
        lang.grid(lambda _: 1, THREADS)
        instruction, thread = mma.mma_sync(type, type, generation), lang.thread_index()
        a, b = (instruction.fetch(tile_from(name, THREADS * 16) + thread * 37 % THREADS * 16) for name in "ab")
        sums = lang.Registers("sums", instruction.sum_type, 8)
        for index in range(8):
            sums[index] = index
        instruction.multiply(sums, a, b)
        dump_registers(sums)

    return mma_probe, partial(operands, (type, type), THREADS * 16, 8, True)


def warp_product_in_halves(generation):
    """The same with sums in fp16, two to a register. They are whole numbers, so no rounding shows."""

    def mma_probe(chip):
        lang.grid(lambda _: 1, THREADS)
        instruction, thread = mma.mma_sync(f16, f16, generation, f16), lang.thread_index()
        a, b = (instruction.fetch(tile_from(name, THREADS * 16) + thread * 37 % THREADS * 16) for name in "ab")
        sums = lang.Registers("sums", u32, 4)
        for index in range(4):
            sums[index] = int(np.array([index, -index], np.float16).view(np.uint32)[0])
        instruction.multiply(sums, a, b)
        dump_registers(sums)

    def arrays(random):
        return operands((f16, f16), THREADS * 16, 4, True, random) | {"result": np.zeros(THREADS * 8, np.float16)}

    return mma_probe, arrays


def transposed_load():
    def ldmatrix_probe(chip):
        lang.grid(lambda _: 1, THREADS)
        rows = tile_from("source", THREADS * 16) + lang.thread_index() * 37 % THREADS * 16
        dump_registers(lang.unpack(stmatrix.load_transposed(rows), u32))

    source = np.arange(1, THREADS * 8 + 1, dtype=np.uint16)
    return ldmatrix_probe, lambda random: {"source": source, "result": np.zeros(THREADS * 8, np.uint16)}


def pick_halves():
    def prmt_probe(chip):
        lang.grid(lambda _: 1, THREADS)
        thread = lang.thread_index()
        a, b = (lang.load(u32, lang.pointer("source") + (thread * 8 + at).to(i64)) for at in (0, 4))
        dump_registers([halves.same_halves(a, b, thread >> 2 & 1)])

    source = np.arange(THREADS * 4, dtype=np.uint16) * 127
    return prmt_probe, lambda random: {"source": source, "result": np.zeros(THREADS * 2, np.uint16)}


def halved_difference(type):
    """Of ordinary values, of the largest, and of those too small to be halved exactly."""

    def fma_probe(chip):
        lang.grid(lambda _: 1, THREADS)
        a, b = (lang.load(u32, lang.pointer("source") + (lang.thread_index() * 8 + at).to(i64)) for at in (0, 4))
        dump_registers([halves.scaled_add(type, b, -0.5, halves.scaled_add(type, a, 0.5))])

    def arrays(random):
        limits = ml_dtypes.finfo(type.numpy)
        scales = np.repeat([1, 1, float(limits.max), float(limits.tiny)], THREADS)
        source = (random.uniform(-1, 1, THREADS * 4) * scales).astype(type.numpy).view(np.uint16)
        return {"source": source, "result": np.zeros(THREADS * 2, np.uint16)}

    return fma_probe, arrays


def round_trip(type):
    """Every 8-bit value widened, and every value, tie and near tie narrowed, with those out of range."""

    def cvt_probe(chip):
        lang.grid(lambda _: 8, THREADS)
        index = (lang.block_index() * THREADS + lang.thread_index()).to(i64)
        narrowed = lang.load(f32, lang.pointer("source") + index * 4).to(type)
        lang.store(lang.pointer("result") + index * 4, narrowed.to(f32))

    values = np.sort(np.arange(256, dtype=np.uint8).view(type.numpy).astype(np.float32))
    ties = (values[1:] + np.nan_to_num(values[:-1], neginf=-1e5)) / 2
    source = [*values, *ties, *np.nextafter(ties, -np.inf), *np.nextafter(ties, np.inf), 1e9, -np.inf, np.nan]
    return cvt_probe, lambda random: {"source": np.array(source, np.float32), "result": np.zeros(1024, np.float32)}


def tiled(*box):
    return TensorMap("image", 2, IMAGE, IMAGE_STRIDES, box)


def im2col(channels, pixels, lower, upper, stride):
    return Im2colMap("image", 2, IMAGE, IMAGE_STRIDES, (channels, pixels), lower, upper, stride)


PROBES = {
    "load_swizzle_128": tma_load(tiled(64, 9, 5, 1), (0, -1, -1, 1)),
    "load_swizzle_64": tma_load(tiled(32, 10, 4, 2), (48, 2, 3, 2)),
    "load_swizzle_32": tma_load(tiled(16, 5, 7, 3), (64, -3, 0, 0)),
    "load_within_swizzle_pattern": tma_load(tiled(64, 4, 4, 1), (8, 0, 0, 0), skip_bytes=384),
    "load_multicast": tma_load(tiled(64, 8, 4, 1), (0, 0, 1, 2), skip_bytes=4096, blocks=2),
    "im2col_padded": tma_load(im2col(64, 64, (-1, -1), (-1, -1), (1, 1)), (0, 3, 2, 0), (2, 0)),
    "im2col_strided": tma_load(im2col(32, 48, (-2, -1), (-2, 0), (2, 3)), (56, 0, 2, 0), (4, 1)),
    "im2col_past_the_end": tma_load(im2col(16, 96, (0, 0), (-2, -1), (1, 2)), (16, 4, 4, 1), (1, 1), blocks=2),
    "store_clipped": tma_store((64, 8, 8, 1), (64, 0, 2, 1)),
    "store_swizzle_64": tma_store((32, 4, 4, 2), (8, 5, 0, 2)),
    "wgmma_swizzle_128": product(wgmma.Wgmma(f16, f16, 48), (128, 1024), (128, 1024), 64),
    "wgmma_swizzle_64": product(wgmma.Wgmma(bf16, bf16, 24), (64, 512), (64, 512), 32),
    "wgmma_swizzle_32": product(wgmma.Wgmma(f16, f16, 256), (32, 256), (32, 256)),
    "wgmma_patch_128": product(wgmma.Wgmma(f16, f16, 32), (128, 1024), (128, 1280), 11 * 128 + 96),
    "wgmma_patch_64": product(wgmma.Wgmma(f16, f16, 32), (64, 512), (64, 11 * 64), 13 * 64),
    "wgmma_patch_32": product(wgmma.Wgmma(f16, f16, 32), (32, 256), (32, 14 * 32), 19 * 32),
    "wgmma_a_transposed": product(wgmma.Wgmma(f16, f16, 16, a_transposed=True), (128, 1024, 2048), (128, 1024)),
    "wgmma_b_transposed": product(
        wgmma.Wgmma(bf16, bf16, 128, b_transposed=True), (128, 1024), (128, 1024, 4096), 2048
    ),
    "rounding_wgmma_f16": product(wgmma.Wgmma(f16, f16, 16), (128, 1024), (128, 1024), whole_numbers=False),
    "rounding_wgmma_bf16": product(wgmma.Wgmma(bf16, bf16, 16), (128, 1024), (128, 1024), whole_numbers=False),
    "rounding_wgmma_tf32": product(
        wgmma.Wgmma(mma.tf32, mma.tf32, 16), (128, 1024), (128, 1024), 32, whole_numbers=False
    ),
    "load_as_tf32": tma_rounding(),
    "cvt_tf32": convert_to_tf32(),
    "mma_f16": warp_product(f16, 80),
    "mma_f16_sm75": warp_product(f16, 75),
    "mma_f16_sums": warp_product_in_halves(80),
    "mma_f16_sums_sm75": warp_product_in_halves(75),
    "mma_bf16": warp_product(bf16, 80),
    "mma_tf32": warp_product(mma.tf32, 80),
    "mma_i8": warp_product(i8, 80),
    "mma_i8_sm75": warp_product(i8, 75),
    "mma_e4m3": warp_product(e4m3, 89),
    "wgmma_i8": product(wgmma.Wgmma(i8, i8, 48), (128, 1024), (128, 1024), 32),
    "wgmma_e4m3_e5m2": product(wgmma.Wgmma(e4m3, e5m2, 16), (64, 512), (64, 512)),
    "ldmatrix_transposed": transposed_load(),
    "prmt": pick_halves(),
    **{f"fma_{type}x2": halved_difference(type) for type in (f16, bf16)},
    **{f"cvt_{type}": round_trip(type) for type in (i8, e4m3, e5m2)},
    "stmatrix_f16": pack_and_store(f16),
    "stmatrix_bf16": pack_and_store(bf16),
    "stmatrix_plain": pack_and_store(f16, stmatrix.store_matrices),
}


def run_on_gpu(kernel, arrays):
    import torch

    on_gpu = {name: torch.from_numpy(array.copy()).cuda() for name, array in arrays.items()}
    tw.launch(kernel, **on_gpu)
    return on_gpu["result"].cpu().numpy()


def record(path):
    import torch

    recording = {"card": np.array(torch.cuda.get_device_name())}
    for name, (kernel, make_arrays) in PROBES.items():
        arrays = make_arrays(np.random.default_rng(0))
        recording |= {f"{name}.{key}": array for key, array in arrays.items()}
        recording[name] = run_on_gpu(kernel, arrays)
    with open(path, "xb") as file:
        np.savez_compressed(file, **recording)


if __name__ == "__main__":
    record(sys.argv[1])
