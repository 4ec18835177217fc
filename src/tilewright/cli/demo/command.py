"""`tilewright demo`."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import cbook
from numpy.typing import NDArray
from PIL import Image, ImageOps
from rich.table import Table

import tilewright
from tilewright.cli import outputs
from tilewright.cli.bench.results import TOLERANCES, Method
from tilewright.cli.demo.layers import filter_layers
from tilewright.cli.gpus import library_sees_gpu, why_no_gpu
from tilewright.runtime.engines import gpu

GPU_PIXELS, EMULATOR_PIXELS = 1024, 88


def _read_photo(path: Path | None, longest_side: int) -> NDArray[np.float16]:
    try:
        with Image.open(path or str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))) as opened:
            photo = ImageOps.exif_transpose(opened).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path} as an image: {error}") from None
    photo.thumbnail((longest_side, longest_side))
    return (np.asarray(photo) / 255).astype(np.float16)


def _transfers(library: str) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Functions that take a NumPy array to this library's device, and back."""
    module = importlib.import_module(library)
    if library == "torch":
        return lambda array: module.from_numpy(array).cuda(), lambda tensor: tensor.cpu().numpy()
    return module.asarray, getattr(module, "asnumpy", np.asarray)


def _race(x: Any, weight: Any, padding: int) -> list[str]:
    import torch

    from tilewright.cli.bench.timing import ROTATION_BYTES, median_times_us

    sets = [(x.clone(), weight) for _ in range(min(ROTATION_BYTES // x.nbytes + 2, 16))]
    calls = [lambda x, w, conv=conv: conv(x, w, padding=padding) for conv in (tilewright.conv2d, torch.conv2d)]
    ours, peer = median_times_us([(call, sets) for call in calls], Method(tuned=False))
    return [f"{ours:.1f}", f"{peer:.1f}", f"{peer / ours:.2f}"]


def _run_layers(photo: NDArray[np.float16], library: str) -> tuple[NDArray[Any], Table]:
    upload, download = _transfers(library)
    racing = library == "torch"
    table = Table("layer", "channels", "kernel", "error", *(("ours, us", "cuDNN, us", "ratio") if racing else ()))
    image = photo
    for layer in filter_layers():
        x, weight = (upload(array.transpose(0, 3, 1, 2)) for array in (image.reshape(1, *image.shape), layer.weight))
        result = download(tilewright.conv2d(x, weight, padding=layer.padding))[0].transpose(1, 2, 0)
        exact = layer.exactly(image)
        # Against the input's size too, since a plain photo has next to no edges.
        error = np.linalg.norm(result - exact) / max(np.linalg.norm(exact), 1e-3 * exact.size**0.5)
        if not error < TOLERANCES["float16"]:
            raise RuntimeError(f"the layer {layer.name!r} is wrong: its error against float64 is {error:.1e}")
        kernel = tilewright.explain(tilewright.conv2d, x, weight, padding=layer.padding)[0].kernel
        times = _race(x, weight, layer.padding) if racing else []
        table.add_row(layer.name, f"{x.shape[1]} to {len(weight)}", kernel, f"{error:.0e}", *times)
        # The absolute value between layers makes an edge count whichever side of it is brighter.
        image = np.ascontiguousarray(abs(result))
    return np.maximum(result.astype(np.float32), 0), table


def _save_picture(photo: NDArray[Any], edges: NDArray[Any], path: Path) -> None:
    pictures = {
        "photo": photo.astype(np.float32),
        "edges, coloured by direction": edges / (np.quantile(edges, 0.98) + 1e-6),
    }
    with outputs.picture(path, 9, 5.4) as figure:
        for axes, (title, picture) in zip(figure.subplots(1, 2), pictures.items(), strict=True):
            axes.imshow(picture.clip(0, 1))
            axes.set_title(title)
            axes.set_axis_off()


def _free_name() -> Path:
    names = itertools.chain(["tilewright-demo.png"], (f"tilewright-demo-{number}.png" for number in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def run_demo(image: Path | None, output: Path | None) -> None:
    output = output or _free_name()
    outputs.check_new(pictures=[output])
    console, no_gpu = outputs.console(), why_no_gpu("torch", "cupy")
    photo = _read_photo(image, EMULATOR_PIXELS if no_gpu else GPU_PIXELS)
    size = f"{photo.shape[1]}x{photo.shape[0]}"
    if no_gpu:
        console.print(f"Running the Hopper kernels in the emulator, on a {size} copy of the photo: {no_gpu}.")
    else:
        console.print(f"Running on {gpu(0).chip.name}, on the photo at {size}.")

    library = "numpy" if no_gpu else next(filter(library_sees_gpu, ("torch", "cupy")))
    with tilewright.emulate("sm90") if no_gpu else nullcontext() as run:
        edges, table = _run_layers(photo, library)
    console.print(table)
    console.print(f"Every layer matches float64 to within {TOLERANCES['float16']:g}.")
    if run:
        products = sum(count for name, count in run.instructions.items() if name.startswith("wgmma.mma"))
        console.print(f"Warps ran {products:,} wgmma instructions, with no race, deadlock or stray access.")
    _save_picture(photo, edges, output)
    console.print(f"Saved {output}")
