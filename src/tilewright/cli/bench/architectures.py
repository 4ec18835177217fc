"""Two of the benchmark's models, which no library has in a plain form: a 3-D U-Net and an ESRGAN."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def _stage(channels: int, width: int, stride: int = 1) -> Any:
    def layer(channels: int, stride: int) -> list[Any]:
        return [nn.Conv3d(channels, width, 3, stride, 1), nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU()]

    return nn.Sequential(*layer(channels, stride), *layer(width, 1))


class UNet3d(nn.Module):
    """A segmentation network for volumes: strided layers down, transposed ones up, and concatenated skips."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 320), classes: int = 2) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.first = _stage(1, widths[0])
        self.down = nn.ModuleList(_stage(narrow, wide, stride=2) for narrow, wide in steps)
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(steps))
        self.merge = nn.ModuleList(_stage(2 * narrow, narrow) for narrow, _ in reversed(steps))
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Any) -> Any:
        x, skips = self.first(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class _DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(width + index * growth, growth, 3, padding=1) for index in range(4))
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: Any) -> Any:
        features = [x]
        for layer in self.growing:
            features.append(F.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(features, 1))


def esrgan(blocks: int = 6, width: int = 64, growth: int = 32) -> Any:
    """A network that makes an image four times as wide: dense blocks, and then twice nearest 2x with a 3x3 layer."""

    def doubling() -> list[Any]:
        return [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1), nn.LeakyReLU(0.2)]

    body = (_DenseBlock(width, growth) for _ in range(blocks))
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1), *body, *doubling(), *doubling(), nn.Conv2d(width, 3, 3, padding=1)
    )
