"""The commands and their options. Each command's work is imported only when it runs."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import tilewright

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Dtype(StrEnum):
    fp16 = "fp16"
    bf16 = "bf16"
    fp32 = "fp32"
    int8 = "int8"
    fp8 = "fp8"


class Layout(StrEnum):
    channels_last = "channels-last"
    channels_first = "channels-first"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(tilewright.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Convolution and GEMM kernels for matrix engines, written in Python."""


@app.command()
def demo(
    image: Annotated[
        Path | None, typer.Argument(exists=True, dir_okay=False, help="A photo. By default, matplotlib's sample.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The picture to save. By default, tilewright-demo.png or the next free name."
        ),
    ] = None,
) -> None:
    """Run filter layers over a photo, on the GPU or else in the emulator, and check them against float64."""
    from tilewright.cli.demo import run_demo

    run_demo(image, output)


@app.command()
def bench(
    names: Annotated[
        list[str] | None, typer.Argument(help="Families or layers of the suite. By default, all.", show_default=False)
    ] = None,
    dtype: Annotated[
        Dtype, typer.Option(help="fp32 takes PyTorch's default flags. int8 and fp8 give fp16, and race a peer in fp16.")
    ] = Dtype.fp16,
    layout: Annotated[Layout, typer.Option(help="1-D layers are always channels-first.")] = Layout.channels_last,
    kernel: Annotated[str | None, typer.Option(help="Force this kernel of ours.")] = None,
    tune: Annotated[
        bool, typer.Option(help="Tune our side. Without it, a stored winner or the cost model chooses.")
    ] = True,
    eager: Annotated[bool, typer.Option("--eager", help="Time eager calls by the wall clock, with no graph.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Let cuDNN try only its ten likeliest engines.")] = False,
    residual: Annotated[
        bool,
        typer.Option("--residual", help="Add a bias, a residual and ReLU, and race PyTorch's faster way to do so."),
    ] = False,
    activation: Annotated[
        str | None, typer.Option(help="Add a bias and this activation, and race our own bare call.")
    ] = None,
    fp16_sums: Annotated[bool, typer.Option("--fp16-sums", help="Let our depthwise kernel add in fp16.")] = False,
    training: Annotated[bool, typer.Option("--training", help="Time the forward pass and both gradients.")] = False,
    models: Annotated[bool, typer.Option("--models", help="Time whole models, which NAMES then name.")] = False,
    json: Annotated[Path | None, typer.Option(help="Also write the results to this new file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw the ratios in this new picture.")] = None,
) -> None:
    """Race cuDNN and cuBLAS on layers of real models. Needs an NVIDIA GPU and PyTorch."""
    from tilewright.cli.bench import run_bench
    from tilewright.cli.results import Method

    accumulate = "fp16" if fp16_sums else "fp32"
    options = kernel, tune, eager, quick, residual, activation, accumulate, training, models
    method = Method(dtype.value, layout.value, *options)
    run_bench(names or [], method, json, chart)


@app.command()
def compile(
    problem: Annotated[
        list[str], typer.Argument(help="A layer of the suite, or such as: conv2d c=64 k=64 size=56 taps=3 padding=1")
    ],
    target: Annotated[str, typer.Option(help="sm75 to sm90, gfx908, gfx90a, gfx942, vortex8 or vortex32.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    kernel: Annotated[str | None, typer.Option(help="Force this kernel.")] = None,
) -> None:
    """Write a problem's kernels as source and binaries, with a JSON file that says how to launch them. Needs no GPU."""
    from tilewright.cli.export import run_compile

    with tilewright.force(kernel) if kernel else nullcontext():
        run_compile(" ".join(problem), target, output)


def main() -> None:
    try:
        app()
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        sys.exit(f"tilewright: {error}")
