"""Writes problems.csv: layers of real models, drawn evenly from the families, both layouts and both gradients.

It needs `tilewright[models]`, and no GPU or weights: the models run on PyTorch's meta device.
"""

import itertools
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import diffusers
import timm
import torch
import transformers
from dataset import Row, write_problems
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.cli import problems
from tilewright.cli.bench import networks
from tilewright.cli.problems import settings
from tilewright.cli.problems.case import case_of
from tilewright.cli.roofline import floor_of
from tilewright.targets import H100

# A layer's settings, as `tilewright bench` takes them.
Layer = dict[str, Any]

DRAWS = {
    "dense": 200, "pointwise": 180, "gemm": 70, "small": 110, "thin": 110, "volume": 80, "audio": 110,
    "grouped": 120, "depthwise": 180, "large_depthwise": 60, "transposed": 80,
}  # fmt: skip
ROUNDS, LONGEST_US, SMALL_US = 4, 400, 3
LAYOUTS = "channels-first", "channels-last"

CLASSIFIERS = """
    resnet18 resnet50 resnet50d resnext50_32x4d resnext101_64x4d wide_resnet50_2 res2net50_26w_4s resnest50d vgg16
    regnetx_008 regnetx_040 regnety_004 regnety_016 regnety_032 regnety_080 regnetz_b16 nfnet_l0 dpn68 dla60x
    densenet121 inception_v3 inception_v4 xception41 hrnet_w18 cspdarknet53 ese_vovnet39b repvgg_b1g4 hgnetv2_b2
    mobilenetv1_100 mobilenetv2_100 mobilenetv3_large_100 mobilenetv4_conv_medium mnasnet_100 ghostnet_100 mixnet_m
    efficientnet_b0 efficientnet_b3 efficientnetv2_s convnext_tiny convnext_base convmixer_1024_20_ks9_p14
    inception_next_tiny focalnet_tiny_lrf fastvit_t12 mobilevit_s efficientvit_b1 edgenext_small
    vit_base_patch16_224 deit_small_patch16_224 mixer_b16_224
""".split()  # noqa: SIM905

# Layers on which an earlier cost model chose badly. They are never fitted to.
HARD = (
    "conv2d n=48 c=32 k=64 size=147 taps=3 padding=1",
    "conv2d n=48 c=512 k=128 size=14 taps=1",
    "conv2d c=64 k=64 size=112 taps=1",
    "conv2d c=4 k=512 size=128 taps=3 padding=1",
    "conv2d n=48 c=576 k=576 size=28 taps=3 stride=2 padding=1 groups=24",
    "conv2d n=16 c=1024 k=1024 size=7 taps=13 padding=6 groups=1024",
    "conv_transpose2d n=200 c=256 k=256 size=14 taps=2 stride=2",
)


class Listing(TorchDispatchMode):
    """Notes each convolution and linear layer that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.convolution.default:
            input, weight, _, stride, padding, dilation, transposed, output_padding, groups = args
            op = f"conv{'_transpose' if transposed else ''}{weight.dim() - 2}d"
            (n, c, *size), window = input.shape, {"stride": stride, "padding": padding, "dilation": dilation}
            window |= {"output_padding": output_padding} if transposed else {}
            sizes = {"n": n, "c": c, "k": result.shape[1], "size": size, "taps": weight.shape[2:], "groups": groups}
            self.layers.append({"op": op} | sizes | window)
        elif function in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default):
            self.layers.append({"op": "matmul", "m": result.shape[0], "n": result.shape[1], "k": args[-1].shape[0]})
        return result


def listed(build: Callable[[], Any], shape: tuple[int, ...], call: Callable[[Any, Any], Any] | None = None) -> Any:
    with torch.device("meta"), torch.no_grad():
        module, x = build().eval(), torch.empty(shape)
        with Listing() as listing:
            call(module, x) if call else module(x)
    return listing.layers


def unet(rank: int, widths: tuple[int, ...]) -> Any:
    """A plain U-Net's layers in a row, with a wider layer in place of each concatenation."""
    conv, up = (getattr(torch.nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose"))
    down, back = [conv(1, widths[0], 3, padding=1), conv(widths[0], widths[0], 3, padding=1)], []
    for outer, inner in itertools.pairwise(widths):
        down += conv(outer, inner, 3, 2, 1), conv(inner, inner, 3, padding=1)
        back[:0] = up(inner, outer, 2, 2), conv(outer, 2 * outer, 1), conv(2 * outer, outer, 3, padding=1)
    return torch.nn.Sequential(*down, *back)


def generator(widths: tuple[int, ...]) -> Any:
    """DCGAN's upsampling layers."""
    pairs = itertools.pairwise(widths)
    return torch.nn.Sequential(*(torch.nn.ConvTranspose2d(*pair, 4, 2, 1) for pair in pairs))


def by_transformers(name: str, model: str = "Model", **options: Any) -> Callable[[], Any]:
    return lambda: getattr(transformers, name + model)(getattr(transformers, name + "Config")(**options))


def real_layers() -> Iterator[tuple[str, list[Layer], tuple[int, ...]]]:
    """Each model's name, its layers for one sample, and the batch sizes at which it is run."""
    for name in CLASSIFIERS:
        yield name, listed(partial(timm.create_model, name), (1, 3, 224, 224)), (1, 8, 16, 32, 48, 64, 128, 256)
    for name in ("resnet50", "cspdarknet53", "efficientnet_b0", "regnety_016", "convnext_tiny", "hgnetv2_b2"):
        yield f"{name} backbone", listed(partial(timm.create_model, name), (1, 3, 640, 640)), (1, 2, 4, 8, 16)
    dilated = partial(timm.create_model, "resnet50", output_stride=8)
    yield "dilated resnet50", listed(dilated, (1, 3, 513, 513)), (1, 2, 4, 8)

    def coded(model: Any, x: Any) -> Any:
        return model.decoder(model.encoder(x)[:, :4])

    def vae() -> Any:
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        return diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=1, **blocks)

    denoiser, few = partial(diffusers.UNet2DConditionModel, cross_attention_dim=768), (1, 2, 4, 8)
    for side in (256, 512, 768):
        yield "sd_vae", listed(vae, (1, 3, side, side), coded), few
        yield "sd_unet", listed(denoiser, (1, 4, side // 8, side // 8), networks.denoised), few
    yield "tiny_vae", listed(diffusers.AutoencoderTiny, (1, 3, 512, 512), coded), few
    for size in ((30, 52), (16, 16)):
        yield "wan_vae", listed(networks.video_vae, (1, 16, 2, *size), networks.decoded), (1, 2)
    yield "cogvideox_vae", listed(lambda: diffusers.AutoencoderKLCogVideoX().decoder, (1, 16, 2, 20, 30)), (1, 2)
    for size in ((128, 128, 128), (64, 96, 96)):
        yield "unet3d", listed(partial(unet, 3, (32, 64, 128, 256, 320)), (1, 1, *size)), (1, 2, 4)
    yield "unet2d", listed(partial(unet, 2, (64, 128, 256, 512, 1024)), (1, 1, 256, 256)), (1, 4, 8, 16, 32)
    yield "dcgan", listed(partial(generator, (1024, 512, 256, 128, 64, 3)), (1, 1024, 4, 4)), (16, 64, 128, 256)

    batches = 1, 2, 4, 8, 16, 32
    yield "hifigan", listed(by_transformers("SpeechT5HifiGan", ""), (1, 512, 80)), batches
    yield "oobleck", listed(lambda: diffusers.AutoencoderOobleck().decoder, (1, 64, 64)), few
    yield "dac", listed(lambda: by_transformers("Dac")().decoder, (1, 1024, 150)), batches
    yield "wav2vec2", listed(lambda: by_transformers("Wav2Vec2")().feature_extractor, (1, 160000)), batches
    yield "whisper", listed(lambda: by_transformers("Whisper")().encoder, (1, 80, 3000)), batches

    # The suite has kinds that those libraries lack, such as RepLKNet's. They are drawn at other batch sizes.
    for _, given in problems.files.entries(problems.SUITE):
        kind, found = settings.read(given)
        layer = {"op": str(kind)} | {name: found[name] for name in kind.settings if name in SIZES}
        if kind.rank:
            layer["padding"] = [before for before, _ in layer["padding"]]
        count = layer.pop("n" if kind.rank else "m")
        yield "suite", [layer | {"n" if kind.rank else "m": 1}], (count // 4 or 3, count // 2 or 3, 2 * count)


SIZES = "m", "n", "c", "k", "size", "taps", "stride", "padding", "dilation", "groups"


def as_case(layer: Layer) -> problems.Case:
    spelled = {name: "x".join(map(str, v)) if isinstance(v, list | tuple) else str(v) for name, v in layer.items()}
    return case_of(spelled)


def floor_us(case: problems.Case) -> float:
    return floor_of(case, H100).us


def family_of(case: problems.Case) -> str:
    layer = case.problem
    families = {
        "gemm": not layer.rank,
        "transposed": case.operation.kind.is_transposed,
        "audio": layer.rank == 1,
        "volume": layer.rank == 3,
        "large_depthwise": layer.groups > 1 and layer.channels == 1 and layer.terms > 64,
        "depthwise": layer.groups > 1 and layer.channels == 1,
        "grouped": layer.groups > 1,
        "thin": min(layer.channels, layer.filters) <= 8,
        "small": floor_us(case) < SMALL_US,
        "pointwise": math.prod(layer.taps) == 1,
    }
    return next((family for family, fits in families.items() if fits), "dense")


def as_it_is_used(layer: Layer, family: str, draw: random.Random) -> Layer:
    """Forward with some epilogue, or as one of its gradients, in either layout and mostly in 16 bits."""
    (direction,) = draw.choices(("", "_input", "_weight"), (2, 1, 1))
    (types,) = draw.choices(({}, {"dtype": "fp32", "precision": "tf32"}, {"dtype": "fp32"}), (50, 4, 1))
    epilogue = {"bias": 1} | ({"beta": 1, "activation": "relu"} if draw.random() < 0.15 else {})
    if not direction and family in ("dense", "pointwise", "gemm") and draw.random() < 0.08:
        types = {"dtype": draw.choice(("int8", "fp8")), "out_dtype": "fp16"}
    if layer["op"] != "matmul":
        layout = {"layout": draw.choice(LAYOUTS), "op": layer["op"] + direction}
        return layer | layout | types | ({} if direction else epilogue)
    m, n, k = (layer[name] for name in "mnk")
    products = {"": {"b": "column-major"} | epilogue, "_input": {"n": k, "k": n}}
    return layer | types | products.get(direction, {"m": n, "n": k, "k": m, "a": "column-major"})


def is_held_out(layer: Layer) -> bool:
    """A layer is held out in all its batch sizes, layouts and gradients, or in none."""
    name = as_case(layer if layer["op"] == "matmul" else layer | {"n": 1}).text
    return random.Random(name).random() < 0.25 or name in (re.sub(r" n=\d+", "", text) for text in HARD)


def at_another_resolution(layer: Layer, draw: random.Random) -> Layer:
    scale = draw.choice((5 / 7, 6 / 7, 1, 8 / 7, 9 / 7, 10 / 7, 12 / 7, 2))
    if layer["op"] == "matmul":
        return layer | {"m": round(layer["m"] * scale)}
    axes = zip(layer["size"], layer["taps"], layer["padding"], strict=True)
    # An axis that is hardly longer than the filter stays as it is.
    size = [round(size * scale) if size > max(6, 2 * taps - 2) or pad else size for size, taps, pad in axes]
    return layer | {"size": size}


def pools_of_layers() -> dict[str, dict[str, list[tuple[Layer, bool]]]]:
    """By family and by model: each layer in each batch size, and whether it is held out."""
    pools: Any = defaultdict(lambda: defaultdict(list))
    for model, layers, batches in real_layers():
        for layer in {as_case(each).text: each for each in layers}.values():
            samples = "m" if layer["op"] == "matmul" else "n"
            for batched in (layer | {samples: layer[samples] * batch} for batch in batches):
                if 0.2 < floor_us(case := as_case(batched)) < LONGEST_US:
                    pools[family_of(case)][model].append((batched, is_held_out(layer)))
    return pools


def draw_rows() -> Iterator[Row]:
    """The first round takes layers as they are. The others add more to fit to, at other resolutions."""
    draw, pools = random.Random(0), pools_of_layers()
    for number, (family, count) in itertools.product(range(ROUNDS), DRAWS.items()):
        models, rows = pools[family], {}
        while len(rows) < count:
            # A deep model has more layers than a shallow one, but is not that much more important.
            (model,) = draw.choices(list(models), [len(each) ** 0.5 for each in models.values()])
            layer, held_out = draw.choice(models[model])
            resized = at_another_resolution(layer, draw) if number else layer
            if not number or not (held_out or is_held_out(resized) or floor_us(as_case(resized)) > LONGEST_US):
                text = as_case(as_it_is_used(resized, family, draw)).text
                rows[text] = Row(family, model, held_out, text)
        yield from rows.values()
    for text, direction, layout in itertools.product(HARD, ("", "_input", "_weight"), LAYOUTS):
        op, *words = text.split()
        given = settings.from_words(words) | {"op": op + direction, "layout": layout}
        yield Row(family_of(problems.read([text])[0]), "hard", True, case_of(given).text)


if __name__ == "__main__":
    write_problems({row.text: row for row in draw_rows()}.values())
