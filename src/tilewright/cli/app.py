"""The commands and their options. Each command's work is imported only when it runs."""

from __future__ import annotations

import io
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import tilewright
from tilewright.cli import problems
from tilewright.runtime.bundle import STRICT_VARIABLE, VARIABLE
from tilewright.targets.chip import NAMES, Chip, named_chip

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class Dtype(StrEnum):
    fp16 = "fp16"
    bf16 = "bf16"
    fp32 = "fp32"
    int8 = "int8"
    fp8 = "fp8"


class Layout(StrEnum):
    channels_last = "channels-last"
    channels_first = "channels-first"


_PROBLEMS = (
    "Each is a layer or a family of the suite, a short form such as conv2d c=64 k=64 size=56 taps=3, a quoted "
    "MIOpenDriver or cutlass_profiler line, or a CSV file or a log. Any name=value after one changes it."
)
_TARGETS = f"A target or a card: {', '.join(NAMES)}."

Problems = Annotated[list[str], typer.Argument(metavar="PROBLEM...", help=_PROBLEMS, show_default=False)]
DtypeFlag = Annotated[Dtype | None, typer.Option(help="Give every problem this type.")]
LayoutFlag = Annotated[Layout | None, typer.Option(help="Give every convolution this layout.")]
KernelFlag = Annotated[str | None, typer.Option(help="Force this kernel of ours.")]
TargetFlag = Annotated[str, typer.Option(help=_TARGETS)]
SmsFlag = Annotated[
    int | None, typer.Option(min=1, max=4096, help="The card's multiprocessors, if not the target's usual count.")
]
FolderFlag = Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")]
CsvFlag = Annotated[Path | None, typer.Option(help="Also write a row for each problem to this new file.")]


def _flags(dtype: Dtype | None, layout: Layout | None) -> problems.Flags:
    return partial(problems.type_and_layout, str(dtype or ""), str(layout or ""))


def _chip(target: str, sms: int | None) -> Chip:
    return replace(typical := named_chip(target), sms=sms or typical.sms)


def _leave_any_bundle() -> None:
    """For the commands that compile and tune for themselves, as do the processes that they start."""
    for variable in (VARIABLE, STRICT_VARIABLE):
        os.environ.pop(variable, None)
    tilewright.use_bundle(None)


def _forcing(kernel: str | None) -> AbstractContextManager[None]:
    return nullcontext() if kernel is None else tilewright.force(kernel)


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
    from tilewright.cli.demo.command import run_demo

    _leave_any_bundle()
    run_demo(image, output)


@app.command()
def doctor() -> None:
    """Say what is installed, what will run, and how to mend what will not."""
    from tilewright.cli.doctor import run_doctor

    run_doctor()


@app.command()
def explain(
    arguments: Problems,
    target: Annotated[str | None, typer.Option(help=f"{_TARGETS} By default this machine's GPU, or an H100.")] = None,
    dtype: DtypeFlag = None,
    layout: LayoutFlag = None,
    kernel: KernelFlag = None,
    source: Annotated[bool, typer.Option("--source", help="Print only the kernels' source.")] = False,
    draw: Annotated[
        Path | None, typer.Option(help="Draw the tile, its lanes and a roofline in this new picture.")
    ] = None,
    csv: CsvFlag = None,
) -> None:
    """Show which kernel a problem gets, and why. Needs no GPU."""
    from tilewright.cli.explain.command import run_explain

    with _forcing(kernel):
        run_explain(problems.read_planned(arguments, _flags(dtype, layout)), target, source, csv, draw)


@app.command()
def tune(arguments: Problems, dtype: DtypeFlag = None, layout: LayoutFlag = None) -> None:
    """Time each problem's best candidates, and store the winners. Needs an NVIDIA GPU and PyTorch."""
    from tilewright.cli.tune import run_tune

    _leave_any_bundle()
    run_tune(problems.read_planned(arguments, _flags(dtype, layout)))


@app.command()
def bench(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROBLEM]...", help=f"{_PROBLEMS} By default, the suite.", show_default=False),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(help="fp32 takes PyTorch's default flags. int8 and fp8 give fp16, and have a peer in fp16."),
    ] = None,
    layout: Annotated[Layout | None, typer.Option(help="Of 2-D and 3-D layers. For 1-D ones, give layout=.")] = None,
    kernel: KernelFlag = None,
    tune: Annotated[
        bool, typer.Option(help="Tune our side. Without it, a stored winner or the cost model chooses.")
    ] = True,
    eager: Annotated[bool, typer.Option("--eager", help="Time eager calls by the wall clock, with no graph.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Let cuDNN try only its ten likeliest engines.")] = False,
    residual: Annotated[
        bool,
        typer.Option("--residual", help="Add a bias, a residual and ReLU, against PyTorch's faster way to do so."),
    ] = False,
    activation: Annotated[
        str | None, typer.Option(help="Add a bias and this activation, against our own bare call.")
    ] = None,
    fp16_sums: Annotated[bool, typer.Option("--fp16-sums", help="Let our side add in fp16.")] = False,
    winograd: Annotated[bool, typer.Option("--winograd", help="Let our side take Winograd's algorithm.")] = False,
    training: Annotated[bool, typer.Option("--training", help="Time the forward pass and both gradients.")] = False,
    models: Annotated[bool, typer.Option("--models", help="Time whole models, which the arguments then name.")] = False,
    json: Annotated[Path | None, typer.Option(help="Also write the results to this new file.")] = None,
    csv: CsvFlag = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw the ratios in this new picture.")] = None,
) -> None:
    """Time your problems, or layers of real models, beside cuDNN and cuBLAS. Needs an NVIDIA GPU and PyTorch."""
    from tilewright.cli.bench.command import run_bench
    from tilewright.cli.bench.results import Method

    _leave_any_bundle()
    accumulate = "fp16" if fp16_sums else "fp32"
    options = kernel, tune, eager, quick, residual, activation, accumulate, training, models, winograd
    with _forcing(kernel):
        run_bench(arguments or [], Method(str(dtype or ""), str(layout or ""), *options), json, csv, chart)


@app.command()
def survey(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROBLEM]...", help=f"{_PROBLEMS} By default, half the suite.", show_default=False),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new file.")] = Path("tilewright-survey.json"),
) -> None:
    """Check values and time kernels on this card, into a file that you can send us. Needs an NVIDIA GPU and PyTorch."""
    from tilewright.cli.survey import run_survey

    _leave_any_bundle()
    run_survey(arguments or [], output)


@app.command()
def bundle(
    arguments: Problems,
    target: TargetFlag,
    output: FolderFlag,
    sms: SmsFlag = None,
    dtype: DtypeFlag = None,
    layout: LayoutFlag = None,
) -> None:
    """Compile all that these problems need, and add their stored winners, for TILEWRIGHT_BUNDLE. Needs no GPU."""
    from tilewright.cli.bundle import run_bundle

    _leave_any_bundle()
    run_bundle(problems.read_all(arguments, _flags(dtype, layout)), _chip(target, sms), output)


@app.command()
def compile(
    arguments: Problems,
    target: TargetFlag,
    output: FolderFlag,
    sms: SmsFlag = None,
    dtype: DtypeFlag = None,
    layout: LayoutFlag = None,
    kernel: KernelFlag = None,
    prefix: Annotated[str, typer.Option(help="What the names in the C file start with.")] = "tw",
) -> None:
    """Write kernels as source and binaries, with how to launch them: in JSON, and for NVIDIA in C. Needs no GPU."""
    from tilewright.cli.compile.command import run_compile

    with _forcing(kernel):
        run_compile(problems.read(arguments, _flags(dtype, layout)), _chip(target, sms), output, prefix)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, ImportError) as error:
        sys.exit(f"tilewright: {str(error) or type(error).__name__}")
