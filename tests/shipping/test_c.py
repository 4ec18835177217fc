"""The C file that `tilewright compile` writes, and `examples/launch.c`."""

import csv
import ctypes
import subprocess

import pytest
from drivers import cc, cuda_headers, fake_driver, launches, on_fake_driver
from support import ROOT, assert_close, exact_conv

from tilewright.cli import problems
from tilewright.cli.bench import calls
from tilewright.cli.compile.command import run_compile
from tilewright.ops.execute import call
from tilewright.runtime.engines import gpu
from tilewright.targets import H100

pytestmark = pytest.mark.nvrtc

STRICT = "-Wall", "-Wextra", "-Wpedantic", "-Werror"

LAYERS = {
    "hopper": "conv2d n=8 c=64 k=64 size=56 taps=3 padding=1",
    "split": "conv2d c=1024 k=64 size=7 taps=3 stride=2",
    "depthwise": "conv2d n=2 c=32 k=32 groups=32 size=30 taps=3",
    "mixed": "conv2d c=16 k=24 size=20 taps=3 dtype=fp32 weight_dtype=fp16",
}
PROBLEMS = [*LAYERS.values(), "conv_transpose1d c=8 k=8 size=40 taps=4 stride=2 bias=yes alpha=0.5 beta=2"]
NAME = 'a */ "\\ ??/ %s $prefix é'

# Each problem is called from Python and then from C, on the same arrays. Python's scratch is cut from C's workspace.
BOTH_WAYS = """
import ctypes, itertools, sys
import numpy as np
from tilewright.cli import problems
from tilewright.ops.execute import call
from tilewright.runtime.engines import gpu

def empty(tensor):
    return np.ndarray(tensor.shape, tensor.dtype, np.empty(len(tensor.span_bytes), np.uint8), 0,
                      [each * tensor.itemsize for each in tensor.strides])

def allocator(kind, tensor, device):
    if tensor.name == "output":
        return lambda: output
    start = starts.setdefault(tensor.name, ends[-1])
    ends.append(start + -(-tensor.bytes // 256) * 256)
    return lambda: workspace[start:]

arrays.NumPy.allocator = allocator
library, kernels, workspace = ctypes.CDLL("./kernels.so"), ctypes.c_void_p(), np.empty(2**26, np.uint8)
assert library.tw_load(ctypes.byref(kernels)) == 0
for number, case in enumerate(problems.read(["problems.csv"]), 1):
    given, output, starts, ends = {name: empty(each) for name, each in case.arrays.items()}, empty(case.result), {}, [0]
    call.execute(*case.request(given))
    print("from C", file=sys.stderr, flush=True)
    name = f"tw_{case.operation.name}_{number}"
    pointers = [ctypes.c_void_p(each.ctypes.data) for each in (*given.values(), output, workspace)]
    assert getattr(library, name)(kernels, *pointers, None) == 0
    assert getattr(library, name + "_workspace_bytes")() == max(ends)
    assert getattr(library, name)(kernels, None, *pointers[1:], None) == -1
    assert getattr(library, name)(kernels, ctypes.c_void_p(pointers[0].value + 2), *pointers[1:], None) == -2
    print("next", file=sys.stderr, flush=True)
print(ctypes.c_char_p.in_dll(library, "tw_names").value.decode())
"""


def write_table(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
        writer.writeheader()
        writer.writerows(rows)


def build_example(folder, *libraries):
    sources = ROOT / "examples/launch.c", folder / "kernels.c"
    cc("-std=c11", *STRICT, f"-I{folder}", "-isystem", cuda_headers(), *sources, *libraries, "-o", folder / "launch")
    return folder / "launch"


def test_c_launches_just_what_python_does(tmp_path):
    rows = [dict(word.split("=") for word in f"op={each}".split()) for each in PROBLEMS]
    write_table(tmp_path / "problems.csv", [rows[0] | {"name": NAME}, *rows[1:]])
    run_compile(problems.read([str(tmp_path / "problems.csv")]), H100, tmp_path / "kernels")
    source, driver = tmp_path / "kernels/kernels.c", fake_driver() / "libcuda.so.1"
    cc("-std=c11", *STRICT, "-shared", "-fPIC", source, driver, "-o", tmp_path / "kernels.so")
    cc("-x", "c++", *STRICT, "-fsyntax-only", source, compiler="c++")
    done = on_fake_driver(BOTH_WAYS, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, NAME + "\n"), done.stderr[-2000:]
    pairs = [[*map(launches, each.split("from C"))] for each in done.stderr.split("next")[:-1]]
    assert len(pairs) == len(PROBLEMS)
    for from_python, from_c in pairs:
        assert from_python == from_c
    assert {"tw_halo", "tw_im2col", "tw_sum_parts", "tw_depthwise"} <= {each[0] for _, both in pairs for each in both}


def test_the_example_runs_and_gets_the_drivers_errors(tmp_path):
    (case,) = problems.read([LAYERS["hopper"]])
    run_compile([case], H100, tmp_path)
    program = build_example(tmp_path, fake_driver() / "libcuda.so.1")
    given, environment = bytes(sum(each.bytes for each in case.operands)), {"LD_LIBRARY_PATH": str(fake_driver())}
    done = subprocess.run(program, input=given, env=environment, capture_output=True, check=True)
    assert (len(done.stdout), [each[0] for each in launches(done.stderr.decode())]) == (case.result.bytes, ["tw_halo"])
    done = subprocess.run(program, input=given, env=environment | {"FAKE_REFUSES": "1"}, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"launch: the fake driver refuses\n")


def test_a_prefix_must_be_a_name(tmp_path):
    with pytest.raises(ValueError, match="--prefix must be a name in C"):
        run_compile(problems.read([LAYERS["hopper"]]), H100, tmp_path / "new", "a b")
    assert not (tmp_path / "new").exists()


def memory_of(tensor):
    return ctypes.string_at((host := tensor.cpu()).data_ptr(), host.nbytes)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_the_example_gives_pythons_bits(tmp_path, layer):
    (case,) = problems.read([LAYERS[layer]])
    run_compile([case], gpu(0).chip, tmp_path)
    x, w = calls.random_operands(case, "cuda")
    expected = call.execute(*case.request({"input": x, "weight": w}))
    assert_close(
        expected, exact_conv(x, w, **{name: case.op_call.options[name] for name in ("stride", "padding", "groups")})
    )
    program = build_example(tmp_path, "-l:libcuda.so.1")
    done = subprocess.run(program, input=memory_of(x) + memory_of(w), capture_output=True, check=True)
    assert done.stdout == memory_of(expected)
