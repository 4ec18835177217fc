"""A softmax over the rows of a matrix, run in the emulator. docs/kernels.md goes through it."""

from functools import reduce

import numpy as np

import tilewright as tw
from tilewright import lang

THREADS, VECTOR = 128, 8  # A block's threads, and the neighbouring columns that each takes at a time.


@tw.jit
def softmax(chip, x, y, width: lang.constexpr):
    """y = softmax(x), for rows of at most `width` columns. A block keeps one row in its registers."""
    lang.grid(x.shape[0], THREADS)
    row = lang.block_index()
    columns = [first + lang.thread_index() * VECTOR for first in range(0, width, THREADS * VECTOR)]
    values = [each.to(lang.f32) for column in columns for each in x.load_vector((row, column), VECTOR, other=-np.inf)]

    largest = lang.block_max(reduce(lang.maximum, values))
    powers = [lang.exp(each - largest) for each in values]
    scale = 1 / lang.block_sum(sum(powers))

    for index, column in enumerate(columns):
        own = powers[index * VECTOR :][:VECTOR]
        y.store_vector((row, column), [(each * scale).to(y.dtype) for each in own])


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((3, 1500)).astype(np.float32)
    exact = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    for target in ("sm90", "gfx942", "vortex8"):
        y = np.zeros_like(x)
        with tw.emulate(target):
            softmax(x, y, width=x.shape[1])
        print(f"{target}: {'right' if np.allclose(y, exact, rtol=1e-5, atol=0) else 'wrong'}")
