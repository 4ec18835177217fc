"""Convolutions and norms on DTensors, in several processes, against the whole image in one."""

import contextlib
import copy
import datetime
import multiprocessing
import os
import socket
from functools import partial
from unittest import mock

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist
import torch.nn.functional as F
from support import Place
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor

import tilewright as tw
from tilewright.ops.execute import call, norm_call

randn = partial(torch.randn, dtype=torch.float32)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


def assert_same(ours, exact):
    for actual, expected in zip(ours, exact, strict=True):
        assert (whole(actual) - expected).norm() <= 2e-5 * expected.norm()


def step(function, x, *others):
    y = whole(function(x, *others))
    return y, *torch.autograd.grad((y * torch.arange(y.numel()).view(y.shape).sin()).sum(), [x, *others])


def check(mesh, placements, function, shape, *shapes, trains=True):
    """The other operands are plain tensors, the same on every rank."""
    x, *others = (randn(each).requires_grad_() for each in (shape, *shapes))
    sharded = distribute_tensor(x.detach(), mesh, placements).requires_grad_()
    with torch.no_grad():
        y = function(sharded, *others)
        assert y.placements == tuple(placements)
        assert_same([y], [function(x, *others)])
    if trains:
        assert_same(step(function, sharded, *others), step(function, x, *others))


def fused(x, w, scale, residual):
    return tw.conv2d(x, w, padding=1, in_scale=scale, residual=residual, activation="tanh")


def normed(x, weight, bias):
    return tw.group_norm(x + 30, 2, weight, bias, activation="silu")


# Each with its input's shape, and those of its other operands. The third axis is the one that is sharded.
CALLS = [
    (partial(tw.conv2d, padding=1), (2, 2, 9, 3), (4, 2, 3, 3), (4,)),
    (partial(tw.conv1d, stride=2, padding=((0, 1),)), (2, 2, 10), (3, 2, 3)),
    (partial(tw.conv1d, dilation=3, padding=((6, 0),)), (1, 2, 7), (2, 2, 3)),
    (partial(tw.conv1d, padding=2, padding_mode="reflect"), (1, 2, 11), (2, 2, 5)),
    (partial(tw.conv2d, groups=2), (1, 2, 5, 4), (2, 1, 3, 3)),
    (partial(tw.conv_transpose1d, stride=3, padding=1, output_padding=2), (1, 2, 5), (2, 3, 2)),
    (partial(tw.conv2d, padding=1, upsample=2), (1, 2, 5, 2), (2, 2, 3, 3)),
    (fused, (2, 2, 6, 3), (3, 2, 3, 3), (2, 2), (2, 3, 6, 3)),
    (normed, (2, 4, 5, 3), (4,), (4,)),
]


def direct_calls(world):
    """Four ranks leave some shards short or empty, and need rows from beyond their neighbours."""
    line, square = init_device_mesh("cpu", (world,)), init_device_mesh("cpu", (2, world // 2))
    for each in CALLS:
        check(line, [Shard(2)], *each)
    for each in (CALLS[0], *CALLS[-2:]):
        check(square, [Shard(0), Shard(3)], *each)
    x = distribute_tensor(randn(1, 2, 8), line, [Shard(2)])
    with pytest.raises(NotImplementedError, match="circular padding along a sharded axis"):
        tw.conv1d(x, randn(2, 2, 3), padding=1, padding_mode="circular")
    with pytest.raises(ValueError, match="the input must be one"):
        tw.conv1d(randn(1, 2, 8), distribute_tensor(randn(2, 2, 3), line, [Replicate()]))


def on_the_kernels(world):
    with Place("emulator") as place:
        for each in (CALLS[0], CALLS[-1]):
            check(init_device_mesh("cpu", (world,)), [Shard(2)], *each)
    assert {"tw_merge_moments", "tw_merge_channel_sums", "tw_norm_input_gradient"} <= {
        each.kernel for each in place.run.launches
    }


@contextlib.contextmanager
def on_the_host_path():
    """The backend rewrites as it does for the emulator, but the calls are far quicker, and Inductor compiles no C++."""
    # In that mode Inductor forgets that an in-place all-reduce returns its argument, and would reuse it.
    eagerly = torch._inductor.config.patch(fallback_by_default=True, allow_buffer_reuse=False)
    with tw.emulate(), eagerly, contextlib.ExitStack() as stack:
        for module in (call, norm_call):
            stack.enter_context(mock.patch.object(module, "engine_for", return_value=None))
        yield


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.Conv2d(8, 8, 3, padding=1)
        self.batch, self.group = nn.BatchNorm2d(8), nn.GroupNorm(2, 8)

    def forward(self, x):
        x = self.batch(self.first(x)).relu()
        return F.silu(self.group(self.second(F.interpolate(x, scale_factor=2))))


def a_model(world):
    mesh, model, x = init_device_mesh("cpu", (world,)), Decoder(), randn(2, 4, 7, 3)

    def step_of(function, model, x):
        y = whole(function(x))
        gradients = torch.autograd.grad((y * torch.arange(y.numel()).view(y.shape).sin()).sum(), [*model.parameters()])
        return y, *gradients, model.batch.running_var

    exact, sharded = step_of(twin := copy.deepcopy(model), twin, x), distribute_tensor(x, mesh, [Shard(2)])
    for wrap in (lambda each: each, partial(torch.compile, backend="tilewright", fullgraph=True)):
        own = distribute_module(copy.deepcopy(model), mesh)
        with on_the_host_path(), tw.sharded():
            assert_same(step_of(wrap(own), own, sharded), exact)


@torch.no_grad()
def an_image_decoder(world):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    decoder, z = AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **blocks).decoder.eval(), randn(1, 4, 8, 3)
    exact, mesh = decoder(z), init_device_mesh("cpu", (world,))
    compiled = torch.compile(distribute_module(decoder, mesh), backend="tilewright", fullgraph=True)
    with on_the_host_path(), tw.sharded():
        y = compiled(distribute_tensor(z, mesh, [Shard(2)]))
    assert y.placements == (Shard(2),)
    assert_same([y], [exact])
    assert "conv_transpose2d" in {each.operation for each in tw.report()}


def in_a_rank(rank, world, folder, checks):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    meeting = {"init_method": f"file://{folder}/meeting", "timeout": datetime.timedelta(seconds=120)}
    dist.init_process_group("gloo", rank=rank, world_size=world, **meeting)
    torch.manual_seed(0)
    for each in checks:
        each(world)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("world", "checks"), [(4, [direct_calls, on_the_kernels]), (2, [direct_calls, a_model, an_image_decoder])]
)
def test_shards_give_the_whole_images_result(world, checks, tmp_path):
    # The ranks share these imports, which take longer than most checks.
    multiprocessing.set_forkserver_preload(["torch._inductor.compile_fx", "torch.distributed.tensor", "tilewright"])
    torch.multiprocessing.start_processes(in_a_rank, (world, tmp_path, checks), world, start_method="forkserver")
