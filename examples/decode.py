"""Encodes and decodes a photo with Stable Diffusion's VAE on tilewright's kernels, beside eager PyTorch.

It needs an NVIDIA GPU and diffusers: python examples/decode.py [PHOTO] [--weights NAME_OR_FOLDER] [--size PIXELS]
"""

import argparse
import time

import numpy as np
import torch
from diffusers import AutoencoderKL
from huggingface_hub import try_to_load_from_cache
from matplotlib import cbook
from PIL import Image, ImageOps

WEIGHTS = "stabilityai/sd-vae-ft-mse"


def load(weights):
    """Weights that are named are downloaded. The usual ones are taken only if this machine has them already."""
    if weights or try_to_load_from_cache(WEIGHTS, "diffusion_pytorch_model.safetensors"):
        return AutoencoderKL.from_pretrained(weights or WEIGHTS)
    print(f"The weights are random, so the decoded picture is noise. For real ones, add --weights {WEIGHTS}")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)


def measure(function, x, calls=10):
    """The result, and a repeated call's milliseconds and peak MiB."""
    result = function(x)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    held, start = torch.cuda.memory_allocated(), time.perf_counter()
    for _ in range(calls):
        function(x)
    torch.cuda.synchronize()
    return result, (time.perf_counter() - start) / calls * 1e3, (torch.cuda.max_memory_allocated() - held) / 2**20


def round_trip(name, vae, photo):
    latent, encode_ms, encode_mib = measure(lambda x: vae.encode(x).latent_dist.mode(), photo)
    decoded, decode_ms, decode_mib = measure(lambda z: vae.decode(z).sample, latent)
    print(f"{name:10}  encode {encode_ms:6.1f} ms {encode_mib:5.0f} MiB", end="   ")
    print(f"decode {decode_ms:6.1f} ms {decode_mib:5.0f} MiB")
    return decoded.float().clamp(-1, 1)


def psnr(picture, reference):
    """For values from -1 to 1."""
    return float(10 * torch.log10(4 / (picture - reference).square().mean()))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", default=cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    parser.add_argument("--weights", help=f"a VAE for diffusers, such as {WEIGHTS}")
    parser.add_argument("--size", type=int, default=1024, help="the side of the square that the photo is fitted to")
    arguments = parser.parse_args()
    if arguments.size < 8 or arguments.size % 8:
        parser.error(f"--size must be a positive multiple of 8, not {arguments.size}")

    picture = ImageOps.fit(ImageOps.exif_transpose(Image.open(arguments.photo)).convert("RGB"), (arguments.size,) * 2)
    photo = (torch.from_numpy(np.array(picture)).cuda().permute(2, 0, 1)[None] / 127.5 - 1).half().contiguous()
    vae = load(arguments.weights).to("cuda", torch.float16).eval()
    print(f"{arguments.size}x{arguments.size} pixels in fp16, on {torch.cuda.get_device_name()}")
    eager = round_trip("PyTorch", vae, photo)

    vae.encoder.compile(backend="tilewright")
    vae.decoder.compile(backend="tilewright")
    ours = round_trip("tilewright", vae, photo)

    print(f"PSNR against eager PyTorch: {psnr(ours, eager):.1f} dB")
    print(f"PSNR against the photo: {psnr(ours, photo):.1f} dB, and PyTorch's {psnr(eager, photo):.1f} dB")


if __name__ == "__main__":
    main()
