"""The models that `bench --models` times, with random weights. They need timm, diffusers, transformers and peft."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

_NORMS = torch.nn.BatchNorm2d, torch.nn.GroupNorm, torch.nn.LayerNorm


@dataclass(frozen=True)
class Network:
    """`call(module, x)` gives one tensor, for an input of this shape."""

    build: Callable[[], Any]
    shape: tuple[int, ...]
    call: Callable[[Any, Any], Any] = lambda module, x: module(x)
    trains: bool = False


@torch.no_grad()
def with_real_norms(module: Any, run: Callable[[], Any] | None = None) -> Any:
    """Fresh models scale their residual branches by zero, which would hide wrong results. `run` gives statistics."""
    for name, parameter in module.named_parameters():
        if name.endswith(".gamma"):
            parameter.uniform_(0.5, 1)
    for norm in (each for each in module.modules() if isinstance(each, _NORMS)):
        norm.momentum = None
        norm.weight.uniform_(0.5, 1)
        norm.bias.normal_(0, 0.2)
    if run and any(isinstance(each, torch.nn.BatchNorm2d) for each in module.modules()):
        module.train()
        run()
    return module.eval()


def _timm(name: str) -> Any:
    import timm

    return timm.create_model(name)


def _image_decoder() -> Any:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).decoder


def video_vae(**settings: Any) -> Any:
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(**settings)


def vocoder(**settings: Any) -> Any:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    model = SpeechT5HifiGan(SpeechT5HifiGanConfig(**{"initializer_range": 0.03} | settings))
    model.apply_weight_norm()
    return model


def unet_with_lora(**settings: Any) -> Any:
    from diffusers import UNet2DConditionModel
    from peft import LoraConfig

    model = UNet2DConditionModel(**{"cross_attention_dim": 768} | settings)
    model.add_adapter(LoraConfig(r=4, target_modules=["conv1", "conv2", "to_q", "to_v"], init_lora_weights=False))
    return model


def denoised(model: Any, x: Any) -> Any:
    prompt = x.flatten(1)[:, :77, None].expand(-1, -1, model.config.cross_attention_dim)
    return model(x, x.new_ones(()), prompt).sample


_TIMM_NAMES = "resnet50", "resnext50_32x4d", "regnety_032", "mobilenetv2_100", "efficientnet_b0", "convnext_tiny"

# Timed in channels-last under CUDA graphs.
SERVED = {name: Network(partial(_timm, name), (64, 3, 224, 224)) for name in _TIMM_NAMES}
SERVED["sd_vae_decoder"] = Network(_image_decoder, (1, 4, 128, 128))

# Timed as most people run them: eagerly, and in the default layout.
EVERYDAY = {
    "wan_vae_decode": Network(video_vae, (1, 16, 3, 60, 104), lambda model, z: model.decode(z).sample),
    "hifigan": Network(vocoder, (1, 512, 80)),
    "sd_unet_lora": Network(unet_with_lora, (2, 4, 64, 64), denoised),
    "resnet50_batch_1": Network(partial(_timm, "resnet50"), (1, 3, 224, 224)),
    "convnext_training": Network(partial(_timm, "convnext_tiny"), (64, 3, 224, 224), trains=True),
}
