"""`enable` under real libraries' models, built small, and under distributed training."""

import copy
import socket

import pytest
import torch
import torch.distributed as dist
from support import Place, enabled, ran_on_ours
from torch import nn

import tilewright as tw
from tilewright.cli.bench import networks


def mamba():
    from transformers import MambaConfig, MambaModel

    return MambaModel(MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, state_size=2))


def same_padding():
    return pytest.importorskip("timm.layers").Conv2dSame(3, 8, 3, stride=2)


def small_unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return networks.unet_with_lora(**blocks, layers_per_block=1, norm_num_groups=2, cross_attention_dim=8)


def small_vocoder():
    upsampling = {"upsample_initial_channel": 16, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    blocks = {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[3]]}
    model = networks.vocoder(model_in_dim=8, initializer_range=0.2, **upsampling, **blocks)
    model.apply_weight_norm()
    return model


MODELS = {
    "video VAE": networks.Network(
        lambda: networks.video_vae(base_dim=4, z_dim=4, dim_mult=[1, 1], num_res_blocks=0, temperal_downsample=[True]),
        (1, 4, 2, 2, 2),
        networks.decoded,
    ),
    "UNet with LoRA": networks.Network(small_unet, (1, 4, 3, 3), networks.denoised),
    "Mamba": networks.Network(mamba, (2, 6, 8), lambda model, x: model(inputs_embeds=x).last_hidden_state),
    "vocoder": networks.Network(small_vocoder, (1, 5, 8)),
    "Conv2dSame": networks.Network(same_padding, (1, 3, 6, 7)),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_librarys_model(kernels, name):
    if name == "Conv2dSame" and kernels.run:
        pytest.skip("timm needs torchvision, which the tests without a GPU do not have")
    network = MODELS[name]
    model, x = network.build().to(kernels.device).eval(), kernels.randn(*network.shape, dtype=torch.float32)
    with enabled():
        ours = network.call(model, x)
        tw.disable()
        theirs = network.call(model, x)
    assert ran_on_ours()
    assert ours.stride() == theirs.stride()
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def train_in_two_ways(rank, folder):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    with Place("emulator") as place:
        model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.Tanh(), nn.Conv2d(4, 4, 2, groups=4))
        x, whole, sharded = place.randn(4, 2, 4, 4, dtype=torch.float32), copy.deepcopy(model), copy.deepcopy(model)
        whole(x).square().mean().backward()
        fully_shard(sharded, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        for wrapped in (nn.parallel.DistributedDataParallel(model), sharded):
            with enabled():
                wrapped(x.chunk(2)[rank]).square().mean().backward()
            assert ran_on_ours() == 4
            for ours, expected in zip(wrapped.parameters(), whole.parameters(), strict=True):
                torch.testing.assert_close(ours.grad.full_tensor() if wrapped is sharded else ours.grad, expected.grad)
        assert place.run.launches
    dist.destroy_process_group()


def train_with_synchronised_norms(rank, folder):
    """Both processes share the one GPU. PyTorch has no such norm on the CPU."""
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    place, layers = (
        Place("gpu"),
        [nn.Conv2d(2, 8, 2), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 2), nn.GroupNorm(2, 8)],
    )
    whole, x = nn.Sequential(*layers).cuda(), place.randn(4, 2, 5, 6, dtype=torch.float32)
    shared = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)))
    with enabled():
        whole(x).sin().mean().backward()
        for run in (shared, torch.compile(shared, backend="tilewright")):
            shared.zero_grad()
            run(x.chunk(2)[rank]).sin().mean().backward()
            for ours, expected in zip(shared.parameters(), whole.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, expected.grad)
    assert ran_on_ours()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "train", [train_in_two_ways, pytest.param(train_with_synchronised_norms, marks=pytest.mark.gpu)]
)
def test_distributed_training_gives_one_process_s_gradients(train, tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    torch.multiprocessing.spawn(train, (tmp_path,), nprocs=2)
