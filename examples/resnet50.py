"""Classifies a photo with ResNet-50 on tilewright's kernels, and compares the top five with PyTorch's.

It needs an NVIDIA GPU and timm: python examples/resnet50.py [PHOTO] [--weights FILE]
"""

import argparse

import timm
import torch
from matplotlib import cbook
from PIL import Image

import tilewright as tw

MODEL = "resnet50.a1_in1k"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", default=cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    parser.add_argument("--weights", help=f"a copy of timm/{MODEL}'s weights, in place of the download")
    arguments = parser.parse_args()

    overlay = {"file": arguments.weights} if arguments.weights else None
    model = timm.create_model(MODEL, pretrained=True, pretrained_cfg_overlay=overlay).eval().requires_grad_(False)
    model.to("cuda", torch.float16, memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photo = transform(Image.open(arguments.photo).convert("RGB"))[None]
    photo = photo.to("cuda", torch.float16, memory_format=torch.channels_last)
    expected = model(photo)[0].float().softmax(0)

    tw.enable()
    ours = model(photo)[0].float().softmax(0)

    count = sum(record.count for record in tw.report() if record.ran_on == "tilewright")
    print(f"{count} convolutions ran on tilewright, on {torch.cuda.get_device_name()}")
    print(f"{'tilewright':>10} {'PyTorch':>8}")
    top_five, labels = ours.topk(5).indices.tolist(), timm.data.ImageNetInfo()
    for index in top_five:
        print(f"{ours[index]:10.2%} {expected[index]:8.2%}  {labels.index_to_description(index)}")
    if top_five != expected.topk(5).indices.tolist():
        raise SystemExit("The top five differ from PyTorch's.")
    print("The top five are PyTorch's.")


if __name__ == "__main__":
    main()
