"""Trains a small denoising network twice on tilewright's kernels and once on PyTorch's, and compares the three runs.

It needs PyTorch, and uses a GPU if there is one: python examples/train.py [--steps N]
"""

import argparse

import torch
import torch.nn.functional as F
from matplotlib import cbook, image

import tilewright as tw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, SIDE, WIDTH, NOISE = 16, 48, 32, 0.1

# A dense layer that halves the size, a depthwise one, a pointwise one, and a transposed one that restores the size.
SHAPES = (WIDTH, 3, 3, 3), (WIDTH, 1, 5, 5), (WIDTH, WIDTH, 1, 1), (WIDTH, 3, 4, 4)


def denoise(library, x, weights, bias, norm):
    """`library` is `tilewright` or `torch.nn.functional`: their functions take the same arguments."""
    dense, depthwise, pointwise, transposed = weights
    y = F.silu(library.conv2d(x, dense, bias, stride=2, padding=1))
    y = y + F.silu(library.conv2d(norm(library.conv2d(y, depthwise, padding=2, groups=WIDTH)), pointwise))
    return library.conv_transpose2d(y, transposed, stride=2, padding=1)


def crops(photo):
    corners = zip(*(torch.randint(size - SIDE, [BATCH]) for size in photo.shape[:2]), strict=True)
    return torch.stack([photo[top : top + SIDE, left : left + SIDE] for top, left in corners]).movedim(-1, 1)


def train(library, photo, steps):
    """Gives each step's loss, and the weights at the end."""
    torch.manual_seed(0)
    weights = [(0.1 * torch.randn(shape)).to(DEVICE, memory_format=torch.channels_last) for shape in SHAPES]
    bias, norm = torch.zeros(WIDTH, device=DEVICE), torch.nn.BatchNorm2d(WIDTH, device=DEVICE)
    learnt = [*weights, bias, *norm.parameters()]
    optimizer, losses = torch.optim.Adam([each.requires_grad_() for each in learnt], lr=2e-3), []
    for _ in range(steps):
        clean = crops(photo)
        with torch.autocast(DEVICE, torch.bfloat16):
            result = denoise(library, clean + NOISE * torch.randn_like(clean), weights, bias, norm)
        loss = F.mse_loss(result.float(), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), [*learnt, *norm.buffers()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    photo = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")), device=DEVICE) / 255 - 0.5

    theirs, _ = train(F, photo, steps)
    tw.enable()  # On a GPU, PyTorch's batch norm now runs on our kernels too.
    (ours, first), (_, second) = (train(tw, photo, steps) for _ in range(2))
    print(f"{'step':>5} {'tilewright':>11} {'PyTorch':>9}")
    for step in range(steps - 1, -1, -max(steps // 8, 1))[::-1]:
        print(f"{step + 1:5} {ours[step]:11.5f} {theirs[step]:9.5f}")
    if not torch.allclose(ours, theirs, rtol=0.05):
        raise SystemExit("The loss strays from PyTorch's.")
    if not all(map(torch.equal, first, second)):
        raise SystemExit("Two runs ended with different weights.")
    print(f"On {DEVICE}, the loss stays within 5% of PyTorch's, and two runs end with identical weights.")


if __name__ == "__main__":
    main()
