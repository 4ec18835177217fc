"""The models that `bench --models` times, with random weights. They need timm, diffusers, transformers and peft."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tilewright.cli.bench.architectures import UNet3d, esrgan

_NORMS = torch.nn.BatchNorm2d, torch.nn.GroupNorm, torch.nn.LayerNorm


@dataclass(frozen=True)
class Network:
    """`call(module, x)` gives one tensor, for an input of this shape.

    Where it passes the module's own `forward` by, `compiled_part` names the child that is to be compiled.
    """

    build: Callable[[], Any]
    shape: tuple[int, ...]
    call: Callable[[Any, Any], Any] = lambda module, x: module(x)
    trains: bool = False
    is_compiled: bool = True
    compiled_part: str = ""


@torch.no_grad()
def with_real_norms(module: Any, run: Callable[[], Any] | None = None) -> Any:
    """Fresh models scale their residual branches by zero, which would hide wrong results. `run` gives statistics."""
    for name, parameter in module.named_parameters():
        if name.endswith(".gamma"):
            parameter.uniform_(0.5, 1)
    for norm in (each for each in module.modules() if isinstance(each, _NORMS)):
        norm.weight.uniform_(0.5, 1)
        norm.bias.normal_(0, 0.2)
    if run and (
        momenta := {each: each.momentum for each in module.modules() if isinstance(each, torch.nn.BatchNorm2d)}
    ):
        for norm in momenta:
            norm.momentum = 1.0
        module.train()
        run()
        for norm, momentum in momenta.items():
            norm.momentum = momentum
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


def video_vae_in_one_graph(**settings: Any) -> Any:
    """`WanResample` compares a tensor with "Rep", where PyTorch 2.11 breaks the graph. Here it tests the type."""
    model = video_vae(**settings)
    resamplers = [each for each in model.modules() if type(each).__name__ == "WanResample"]
    base = type(resamplers[0])
    source = textwrap.dedent(inspect.getsource(base.forward))
    for comparison, test in (("==", "isinstance"), ("!=", "not isinstance")):
        source = source.replace(f'feat_cache[idx] {comparison} "Rep"', f"{test}(feat_cache[idx], str)")
    methods: dict[str, Any] = {}
    exec(source, base.forward.__globals__, methods)
    mended = type(base.__name__, (base,), methods)
    for each in resamplers:
        each.__class__ = mended
    return model


def vocoder(**settings: Any) -> Any:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig(**{"initializer_range": 0.03} | settings))


def unet_with_lora(**settings: Any) -> Any:
    from diffusers import UNet2DConditionModel
    from peft import LoraConfig

    model = UNet2DConditionModel(**{"cross_attention_dim": 768} | settings)
    model.add_adapter(LoraConfig(r=4, target_modules=["conv1", "conv2", "to_q", "to_v"], init_lora_weights=False))
    return model


def decoded(model: Any, z: Any) -> Any:
    return model.decode(z).sample


def denoised(model: Any, x: Any) -> Any:
    prompt = x.flatten(1)[:, :77, None].expand(-1, -1, model.config.cross_attention_dim)
    return model(x, x.new_ones(()), prompt).sample


_TIMM_NAMES = "resnet50", "resnext50_32x4d", "regnety_032", "mobilenetv2_100", "efficientnet_b0", "convnext_tiny"

# These are also timed as a server would run them: tuned, channels-last, and under CUDA graphs.
SERVED = {name: Network(partial(_timm, name), (64, 3, 224, 224)) for name in _TIMM_NAMES}
SERVED["sd_vae_decoder"] = Network(_image_decoder, (1, 4, 128, 128))

_TRAINED = {"resnet50": "resnet50", "mobilenetv2": "mobilenetv2_100", "convnext": "convnext_tiny"}
_VOLUMES = 2, 1, 128, 128, 128

MODELS = {
    **SERVED,
    "resnet50_batch_1": Network(partial(_timm, "resnet50"), (1, 3, 224, 224)),
    **{
        f"{short}_training": Network(partial(_timm, name), (128, 3, 224, 224), trains=True)
        for short, name in _TRAINED.items()
    },
    "unet3d": Network(UNet3d, _VOLUMES),
    "unet3d_training": Network(UNet3d, _VOLUMES, trains=True),
    "wan_vae_decode": Network(video_vae_in_one_graph, (1, 16, 3, 60, 104), decoded, compiled_part="decoder"),
    "esrgan": Network(esrgan, (1, 3, 512, 512)),
    "hifigan": Network(vocoder, (16, 512, 80)),
    "sd_unet_lora": Network(unet_with_lora, (2, 4, 64, 64), denoised, is_compiled=False),
}
