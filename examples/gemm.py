"""A matrix product on the tensor cores, run in the emulator. docs/kernels.md goes through it."""

import numpy as np

import tilewright as tw
from tilewright import lang, tiles
from tilewright.lang import f16, i64, u32x4

BLOCK, WARP, WARPS = 64, 32, 4  # A block sums 64 x 64 outputs, and each of its warps 32 x 32.
DEPTH, VECTOR = 64, 8  # The terms in one step, and in one load of 16 bytes.


def block_count(arrays):
    rows, columns = arrays["c"].shape
    return -(-rows // BLOCK) * -(-columns // BLOCK)


def element(matrix, width, row, column):
    return matrix + (row.to(i64) * width.to(i64) + column.to(i64)) * 2


def gemm(chip):
    """c = a @ b.T, for contiguous fp16 matrices. The rows of a and b must be a multiple of 8 long."""
    a, b, c = lang.pointer("a"), lang.pointer("b"), lang.pointer("c")
    m = lang.parameter("m", lambda arrays: arrays["a"].shape[0])
    n = lang.parameter("n", lambda arrays: arrays["b"].shape[0])
    k = lang.parameter("k", lambda arrays: arrays["a"].shape[1])
    threads = WARPS * chip.lanes
    lang.grid(block_count, threads)

    block, warp, across = lang.block_index(), lang.warp_index(), (n + BLOCK - 1) // BLOCK
    first_row, first_column = block // across * BLOCK, block % across * BLOCK
    a_tile, b_tile = (tiles.SharedMatrix(name, f16, BLOCK, DEPTH) for name in ("a_tile", "b_tile"))
    sums = tiles.WarpProduct(chip, a_tile, b_tile, size=(WARP, WARP), origin=(warp // 2 * WARP, warp % 2 * WARP))

    def copy(tile, matrix, first, rows, step):
        for start in range(0, BLOCK * DEPTH, threads * VECTOR):
            index = start + lang.thread_index() * VECTOR
            row, column = index // DEPTH, index % DEPTH
            inside = (first + row < rows) & (step + column < k)
            values = lang.load(u32x4, element(matrix, k, first + row, step + column), inside)
            lang.store(tile.address(row, column), values)

    for step in lang.loop(0, k, DEPTH):
        copy(a_tile, a, first_row, m, step)
        copy(b_tile, b, first_column, n, step)
        lang.sync_block()  # The tiles are whole.
        sums.accumulate()
        lang.sync_block()  # Every warp is done with them.

    for down, right, total in sums:
        row, column = first_row + down, first_column + right
        lang.store(element(c, n, row, column), total.to(f16), (row < m) & (column < n))


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 136)).astype(np.float16) for rows in (100, 70))
    c = np.empty((100, 70), np.float16)
    with tw.emulate("sm80") as run:
        tw.launch(gemm, a=a, b=b, c=c)
    exact = a.astype(np.float64) @ b.T
    print(f"error: {np.linalg.norm(c - exact) / np.linalg.norm(exact):.0e}")
    print(f"products: {sum(count for name, count in run.instructions.items() if name.startswith('mma'))}")
    print(f"bank conflicts: {run.launches[0].bank_conflicts}")
