"""Runs an exported program on the GPU. docs/shipping.md makes `model.pt2`, and puts both into a container."""

import torch
from torch.export.passes import move_to_device_pass

import tilewright.torch  # noqa: F401

model = move_to_device_pass(torch.export.load("model.pt2"), "cuda").module()
for batch in (1, 4):
    images = torch.rand(batch, 3, 32, 32, dtype=torch.float16, device="cuda")
    print(tuple(model(images).shape))
