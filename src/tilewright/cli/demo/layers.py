"""The demo's three layers, which colour a photo's edges by their direction, and a float64 convolution to check them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.colors import hsv_to_rgb
from numpy.typing import NDArray

DIRECTIONS, SCALES = 16, (0.7, 0.9, 1.2, 1.6)


@dataclass(frozen=True)
class FilterLayer:
    """`weight` is (K, R, S, C). The padding keeps the image's size."""

    name: str
    weight: NDArray[np.float16]

    @property
    def padding(self) -> int:
        return int(self.weight.shape[1]) // 2

    def exactly(self, image: NDArray[Any]) -> NDArray[np.float64]:
        """The layer on an (H, W, C) image."""
        height, width, _ = image.shape
        padded = np.pad(image.astype(np.float64), ((self.padding,) * 2, (self.padding,) * 2, (0, 0)))
        result = np.zeros((height, width, len(self.weight)))
        for row, column in np.ndindex(self.weight.shape[1:3]):
            result += padded[row : row + height, column : column + width] @ self.weight[:, row, column].T.astype(float)
        return result


def filter_layers() -> list[FilterLayer]:
    turns = np.tile(np.arange(DIRECTIONS) / DIRECTIONS, len(SCALES))
    angles, scales = np.pi * turns[:, None, None], np.repeat(SCALES, DIRECTIONS)[:, None, None]
    down, across = np.mgrid[-2:3, -2:3]
    slopes = (across * np.cos(angles) + down * np.sin(angles)) * np.exp(-(across**2 + down**2) / (2 * scales**2))
    brightness = np.array([0.3, 0.59, 0.11])
    edges = (slopes / abs(slopes).sum(axis=(1, 2), keepdims=True))[..., None] * brightness

    blur = np.outer([1, 6, 1], [1, 6, 1]) / 64
    smooth = np.eye(len(turns))[:, None, None, :] * blur[:, :, None]

    # Taking most of the grey out of each hue leaves only what the strongest direction adds.
    hues = hsv_to_rgb(np.stack([turns, np.ones_like(turns), np.ones_like(turns)], axis=1)) - 0.4
    colours = hues.T[:, None, None, :]

    weights = {"5x5 edges in 16 directions": edges, "3x3 smoothing": smooth, "1x1 colouring": colours}
    return [FilterLayer(name, np.ascontiguousarray(weight, np.float16)) for name, weight in weights.items()]
