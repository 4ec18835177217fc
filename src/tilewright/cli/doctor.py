"""`tilewright doctor`. Where it can, a check tries the thing itself."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

import tilewright
from tilewright.cli import outputs
from tilewright.cli.gpus import library_sees_gpu
from tilewright.planning import autotune
from tilewright.runtime import binaries, bundle, cache, dlpack
from tilewright.runtime.engines import CudaEngine, gpu, why_no_kernels
from tilewright.runtime.rotation import Rotation
from tilewright.targets import clang
from tilewright.targets.binary import CompileError
from tilewright.targets.nvidia import compiler
from tilewright.targets.toolchains import toolchain

PACKAGES = "numpy", "ml_dtypes", "torch", "cupy", "cuda-bindings", "ziglang"


class Absent(Exception):
    """Something optional is not here, which is no fault. The message says how to get it."""


def _versions() -> str:
    found = {"tilewright": tilewright.__version__, "Python": platform.python_version()}
    for package in PACKAGES:
        found[package] = "not installed"
        # CuPy's distributions are named for their CUDA.
        for name in (package, f"{package}-cuda12x", f"{package}-cuda13x"):
            with suppress(importlib.metadata.PackageNotFoundError):
                found[package] = importlib.metadata.version(name)
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _check_product(upload: Callable[[np.ndarray], object] = np.asarray) -> None:
    a = np.arange(24 * 32).reshape(24, 32) % 5
    product = tilewright.matmul(upload(a.astype(np.float16)), upload(a.T.astype(np.float16)))
    if product.tolist() != (a @ a.T).tolist():
        raise RuntimeError("a small product came out wrong: please report this, with the versions above")


def _host() -> str:
    _check_product()
    with tilewright.emulate("sm90"):
        _check_product()
    return "a small product is right, on NumPy and in the emulator"


def _compile_for(target: str) -> None:
    ones = np.ones((16, 16), np.float32)
    with tilewright.emulate(target):
        toolchain(target).compile(tilewright.explain(tilewright.matmul, ones, ones)[0].source, target)


def _nvrtc() -> str:
    try:
        major, minor = compiler.version()
    except CompileError:
        raise Absent(
            "NVIDIA has no NVRTC for macOS"
            if platform.system() == "Darwin"
            else f"there is no NVRTC. {compiler.INSTALL_HINT}"
        ) from None
    _compile_for("sm90")
    return f"NVRTC {major}.{minor} compiled a kernel"


def _clang(extra: str, target: str) -> str:
    if not importlib.util.find_spec("ziglang"):
        raise Absent(f"it needs clang: install tilewright[{extra}]")
    _compile_for(target)
    return f"the clang of ziglang {clang.version(extra)} compiled a kernel"


def _timing(card: CudaEngine, upload: Callable[[np.ndarray], object]) -> str:
    """Times a product as the autotuner would, which asks more of the driver than a call does."""
    a = upload(np.ones((256, 256), np.float16))
    kind, plan = dlpack.with_kind("a", a)[1], tilewright.explain(tilewright.matmul, a, a)[0]
    bench = autotune.Bench([plan], card, [kind.address(a)] * 2, Rotation(card, kind, kind.signature(a)[1]))
    (timed,) = bench.time_plans([plan], rounds=3)
    return f"Tuning can time kernels: a product of 256x256 matrices takes {timed.time_us:.1f} us"


def _gpu(has_bundle: bool) -> str:
    upload: Callable[[np.ndarray], object]
    if library_sees_gpu("torch"):
        upload = partial(importlib.import_module("torch").as_tensor, device="cuda")
    elif library_sees_gpu("cupy"):
        upload = importlib.import_module("cupy").asarray
    elif shutil.which("nvidia-smi"):
        raise Absent(
            "NVIDIA's driver is installed, but neither PyTorch nor CuPy sees a GPU. See that nvidia-smi lists one and "
            "that CUDA_VISIBLE_DEVICES does not hide it, and install a CUDA build of PyTorch: tilewright[torch]"
        )
    else:
        raise Absent("no GPU was found. The kernels, bench and tune need one, with its driver and tilewright[torch]")
    if reason := why_no_kernels(0):
        if has_bundle:
            raise Absent(f"{reason}. Only the bundle's kernels can run")
        raise RuntimeError(f"{reason}. Until then, enable() and the backend leave every call with PyTorch")
    _check_product(upload)
    card = gpu(0)
    chip, timing = card.chip, f". {_timing(card, upload)}" if isinstance(card, CudaEngine) else ""
    kernels = "the Hopper kernels" if chip.generation == 90 else "the portable kernels, which have not been timed on it"
    return f"a small product is right on {chip.name} ({chip.target}), which takes {kernels}{timing}"


def _pytorch() -> str:
    if not importlib.util.find_spec("torch"):
        raise Absent("gradients, enable() and the backend need PyTorch: install tilewright[torch]")
    if (version := importlib.import_module("torch").__version__) < (2, 9):
        raise RuntimeError(f"PyTorch {version} is too old: install 2.9 or later")
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="tilewright"):
        raise Absent("torch.compile finds the backend only if tilewright is installed: run pip install in its clone")
    return "enable() and the torch.compile backend are there"


def _cache(has_bundle: bool) -> str:
    if reason := cache.why_unwritable():
        if has_bundle:
            raise Absent(f"{reason}. What the bundle holds needs no cache")
        raise RuntimeError(f"{reason}. Until then, every process compiles and tunes anew")
    sizes, winners = [each.st_size for each in cache.listing(binaries.FILES).values()], cache.listing("tuning/*/*.json")
    size = f"{sum(sizes) / 2**20:.1f} of at most {binaries.limit_bytes() >> 20} MiB"
    return f"{cache.folder()} holds {len(sizes)} binaries in {size}, and {len(winners)} tuning results"


def _bundle(found: bundle.Bundle | None) -> str:
    if not found:
        raise Absent(f"{bundle.VARIABLE} names none. With one, a process compiles nothing: see tilewright bundle")
    card = gpu(0) if library_sees_gpu("torch") or library_sees_gpu("cupy") else None
    reason = found.why_unusable(card.chip, card.newest_cuda) if card else found.why_unusable()
    if reason or not (index := found.index):
        raise RuntimeError(f"{found.folder} is passed over: {reason}")
    if damaged := [name for name in index.checksums if found.whole(name) is None]:
        raise RuntimeError(f"{found.folder} has files that are damaged or cannot be read, such as {damaged[0]}")
    counts = Counter(name.partition("/")[0] for name in index.checksums)
    contents = f"{counts['binaries']} binaries and {counts['tuning']} tuning results"
    made_for = f"{index.target} with {index.multiprocessors} multiprocessors"
    return f"{found.folder} holds {contents}, for {made_for}" + (", and is strict" if found.is_strict else "")


def _checks(found: bundle.Bundle | None) -> dict[str, Callable[[], str]]:
    return {
        "host arrays": _host,
        "GPU": partial(_gpu, bool(found)),
        "PyTorch models": _pytorch,
        "compiling for NVIDIA": _nvrtc,
        "compiling for AMD": partial(_clang, "amd", "gfx942"),
        "compiling for Vortex": partial(_clang, "vortex", "vortex8"),
        "cache": partial(_cache, bool(found)),
        "bundle": partial(_bundle, found),
    }


def _outcome(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return "works", check()
    except Absent as absence:
        return "absent", str(absence)
    # A broken installation can raise anything, and reporting that is this command's job.
    except Exception as error:
        return "BROKEN", str(error) or type(error).__name__


def run_doctor() -> None:
    checks = _checks(bundle.current)
    # The other checks make calls that no bundle has.
    tilewright.use_bundle(None)
    outcomes = {name: _outcome(check) for name, check in checks.items()}
    outputs.print_facts([("versions", _versions()), *((name, ": ".join(each)) for name, each in outcomes.items())])
    if broken := [name for name, (state, _) in outcomes.items() if state == "BROKEN"]:
        raise RuntimeError(f"these are broken: {', '.join(broken)}")
