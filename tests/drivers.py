"""Processes that run on `shipping/fake_driver.c`, which takes the place of NVIDIA's driver and runs no kernel."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from support import ROOT, python

# Host arrays then count as a GPU's. `enable` and the backend take them inside `emulate`.
AS_IF_ON_A_GPU = """
import tilewright as tw
from tilewright.runtime import arrays
arrays.NumPy.gpu = arrays.PyTorch.gpu = lambda *_: 0
"""

NO_COMPILER = """
import sys, cuda.bindings
sys.modules["cuda.bindings.nvrtc"] = None
"""

# Python itself may lie in root's home, so imports stay root's.
AS_ANOTHER_USER = """
import importlib, os
def imported(*arguments, find=importlib._bootstrap._find_and_load):
    user = os.geteuid()
    os.seteuid(0)
    try:
        return find(*arguments)
    finally:
        os.seteuid(user)
if os.geteuid() == 0:
    importlib._bootstrap._find_and_load = imported
    os.seteuid(65534)
"""


def cuda_headers():
    """NVIDIA's wheel has them, or else a toolkit."""
    import nvidia

    folders = [*(each for top in nvidia.__path__ for each in Path(top).glob("*/include")), "/usr/local/cuda/include"]
    return next(each for each in folders if Path(each, "cuda.h").exists())


def cc(*arguments, compiler="cc"):
    done = subprocess.run([compiler, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@functools.cache
def fake_driver():
    """The folder of its libcuda.so.1, which any user may read."""
    folder = Path(tempfile.mkdtemp(prefix="tilewright-driver-"))
    atexit.register(shutil.rmtree, folder)
    folder.chmod(0o755)
    source, library = ROOT / "tests/shipping/fake_driver.c", folder / "libcuda.so.1"
    cc("-shared", "-fPIC", f"-I{cuda_headers()}", "-Wl,-soname,libcuda.so.1", source, "-o", library)
    return folder


def on_fake_driver(script, *arguments, cwd, **environment):
    return python("-c", AS_IF_ON_A_GPU + script, *arguments, cwd=cwd, LD_LIBRARY_PATH=str(fake_driver()), **environment)


def launches(stderr):
    """Each one's kernel, the hash of its binary, its grid, block, shared memory and stream, and then its arguments."""
    return [line.split()[1:] for line in stderr.splitlines() if line.startswith("launch ")]
