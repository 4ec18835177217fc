"""A matrix product with Hopper's TMA and wgmma, run in the emulator. docs/kernels.md goes through it."""

import numpy as np

import tilewright as tw
from tilewright import lang, tiles

DEPTH = 64  # The terms in one step, which are 128 bytes of each row.
BAND = 16  # Tiles run down so many rows of tiles before they move across, so that those in flight share L2.

CONFIGS = [
    {"rows": 128, "columns": 256, "stages": 4},
    {"rows": 256, "columns": 128, "stages": 4},
    {"rows": 128, "columns": 192, "stages": 4},
    {"rows": 128, "columns": 128, "stages": 6},
    {"rows": 128, "columns": 64, "stages": 8},
]


@tw.autotune(CONFIGS)
@tw.jit
def gemm(chip, a, b, c, rows: lang.constexpr, columns: lang.constexpr, stages: lang.constexpr):
    """c = a @ b.T, for fp16 or bf16 matrices whose rows are dense, and a multiple of 8 long."""
    down, across = lang.cdiv(c.shape[0], rows), lang.cdiv(c.shape[1], columns)
    roles = tiles.CooperativeRoles()
    lang.grid(lang.minimum(down * across, chip.sms), roles.threads)

    def own_tiles():
        """The first row and column of each of this block's tiles. The block stays on its SM for all of them."""
        for number in lang.loop(lang.block_index(), down * across, lang.block_count()):
            top, within = number // (BAND * across) * BAND, number % (BAND * across)
            height = lang.minimum(down - top, BAND)
            yield (top + within % height) * rows, within // height * columns

    a_loader, b_loader = tiles.TmaLoader(a, rows, DEPTH), tiles.TmaLoader(b, columns, DEPTH)
    pipeline = tiles.Pipeline("operands", stages, [a_loader, b_loader], roles.readers)
    output = tiles.TmaStore(roles, c)
    roles.start()

    with roles.producers(), roles.producer():
        for row, column in own_tiles():
            for term in lang.loop(0, a.shape[1], DEPTH):
                with pipeline.producer_acquire() as stage:
                    a_loader.load(stage, row, term)
                    b_loader.load(stage, column, term)

    with roles.consumers():
        for row, column in own_tiles():
            product = tiles.WarpgroupProduct(roles, pipeline, a_loader, b_loader)
            for _ in lang.loop(0, a.shape[1], DEPTH):
                product.accumulate()
            product.finish()
            output.store(product, row, column)
        output.finish()


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((count, 328)).astype(np.float16) for count in (300, 72))
    c = np.zeros((300, 72), np.float16)
    with tw.emulate("sm90") as run:
        gemm(a, b, c)
    exact = a.astype(np.float64) @ b.T
    print(f"error: {np.linalg.norm(c - exact) / np.linalg.norm(exact):.0e}")
    print(f"never written: {run.launches[0].unwritten('c')}")
