"""AMD: lane maps against AMD's own tables, each wave tile in the emulator and under the compiler, and the launcher."""

import ctypes
import json
import struct

import numpy as np
import pytest
import torch
from fusion import check_fused
from support import SHARED, Place, by_kind, check_matmul

import tilewright as tw
from tilewright.emulator import Buffer, Run
from tilewright.lang import Launch
from tilewright.ops.execute import call
from tilewright.runtime.engines import GpuEngine
from tilewright.targets import clang, named_chip
from tilewright.targets.amd import compiler, driver, mfma
from tilewright.targets.toolchains import source_of

ARCHITECTURES = {"gfx908": "cdna1", "gfx90a": "cdna2", "gfx942": "cdna3"}
E4M3, E5M2 = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
LANES = np.arange(64)


@pytest.fixture(scope="module")
def maps():
    if not (path := SHARED / "targets/mfma_maps.json").exists():
        pytest.skip(f"AMD's lane maps are not at {path}")
    return json.loads(path.read_text())


@pytest.mark.parametrize("target", ARCHITECTURES)
def test_the_table_and_its_lane_maps_are_amds(maps, target):
    theirs = {name: entry for name, entry in maps["instructions"][ARCHITECTURES[target]].items() if "xf32" not in name}
    ours = {each.mnemonic(target): each for each in mfma.TABLE if target in each.targets}
    assert ours.keys() == theirs.keys()
    for name, each in ours.items():
        entry = theirs[name]
        assert (each.size, each.size, each.depth, each.blocks) == tuple(entry[key] for key in ("m", "n", "k", "blocks"))
        block, line, depth = np.broadcast_arrays(*each.operand_place(LANES[:, None], np.arange(each.elements)))
        (row, column), (sum_block, below) = (
            each.lane_origin(LANES[:, None]),
            each.register_place(np.arange(each.registers)),
        )
        places = {"A": (block, line, depth), "B": (block, depth, line), "D": (sum_block, row + below, column)}
        for matrix, place in places.items():
            assert np.stack(np.broadcast_arrays(*place), axis=-1).tolist() == maps["layouts"][entry[matrix]]
        for modifiers, lanes in (entry.get("a_source_lane") or {}).items():
            assert mfma.Broadcast(*map(int, modifiers.split(","))).a_lane(LANES).tolist() == maps["lane_maps"][lanes]
        for blgp, lanes in (entry.get("b_source_lane") or {}).items():
            assert mfma.Broadcast(blgp=int(blgp)).b_lane(LANES).tolist() == maps["lane_maps"][lanes]


def test_the_wave_tiles_broadcast_as_xdlops_does(maps):
    ours = {
        f"{m}x{n}": [[each.cbsz, each.abid, each.blgp] for each in tile] for (m, n), tile in mfma.WAVE_TILES.items()
    }
    assert ours == maps["wave_tiles"]


def opcodes(code):
    """Of the words that are encoded as matrix instructions."""
    return {word >> 16 & 0x7F for (word,) in struct.iter_unpack("<I", code[: len(code) & -4]) if word >> 23 == 0x1A7}


@pytest.mark.parametrize(
    ("target", "types"),
    [
        *(("gfx908", (each, each)) for each in (torch.float32, torch.float16, torch.bfloat16)),
        *(("gfx90a", (each, each)) for each in (torch.bfloat16, torch.int8)),
        *(("gfx942", pair) for pair in ((torch.int8, torch.int8), (E4M3, E5M2), (E5M2, E4M3))),
    ],
    ids=str,
)
def test_each_wave_tile_is_right_and_compiles_to_its_instruction(target, types, sample):
    path = SHARED / "targets/mfma_maps.json"
    known = json.loads(path.read_text())["instructions"][ARCHITECTURES[target]] if path.exists() else None
    with Place(target) as place:
        a, b = place.randn(70, 37, dtype=types[0]), place.randn(37, 66, dtype=types[1])
        plans = {plan.config["instruction"]: plan for plan in tw.explain(tw.matmul, a, b)[::-1]}
        assert {name.rpartition("x")[0] for name in plans} >= {"16x16", "32x32"}
        for plan in sample(plans.values(), 2):
            check_fused(place, a, b, product=True, force=lambda _, plan=plan: tw.force("portable", **plan.config))
            (mnemonic,) = (name for name in place.run.launches[-1].instructions if name.startswith("v_mfma"))
            binary = compiler.compile_source(plan.source, target)
            assert mnemonic in binary.log
            assert binary.spilled_bytes == 0
            # AMD's table gives two of the int8 instructions the same opcode.
            assert not known or "i8" in mnemonic or known[mnemonic]["opcode"] in opcodes(binary.code)


def plans_of(place, dtype, groups):
    x, w = place.image(64, 256, 14, 14, dtype=dtype), place.image(256, 256 // groups, 3, 3, dtype=dtype).contiguous()
    fused = {"residual": x, "alpha": 2.0, "out_dtype": dtype, "activation": lambda x: np.tanh(np.sin(x) * np.log(x))}
    yield tw.explain(tw.conv2d, x, w, padding=1, groups=groups, **fused)
    if dtype.itemsize > 1:
        yield tw.explain(tw.grad.conv2d_weight, x, w.shape, x, padding=1, groups=groups)


@pytest.mark.parametrize(
    ("target", "dtype", "groups"),
    [("gfx908", torch.float16, 256), ("gfx90a", torch.bfloat16, 1), ("gfx90a", torch.int8, 4), ("gfx942", E4M3, 1)],
    ids=str,
)
def test_every_kernel_compiles_with_no_scratch(target, dtype, groups):
    with Place(target) as place:
        largest = [each for plans in plans_of(place, dtype, groups) for each in (plans[0], by_kind(plans)[-1][-1])]
    sources = {source_of(launch.kernel, target): plan for plan in largest for launch in plan.launches}
    for source, plan in sources.items():
        assert compiler.compile_source(source, target).spilled_bytes == 0, plan


@pytest.mark.parametrize(
    ("target", "dtype", "advice"),
    [("gfx942", torch.float8_e4m3fn, "float8_e4m3fnuz"), ("gfx90a", E4M3, "int8$"), ("sm90", E4M3, "float8_e4m3fn,")],
)
def test_a_type_that_the_chip_lacks_is_refused(target, dtype, advice):
    with Place(target) as place, pytest.raises(TypeError, match=f"which {target} lacks: use .*{advice}"):
        tw.matmul(*[place.randn(2, 2, dtype=dtype)] * 2)


def test_a_missing_compiler_names_the_extra(monkeypatch):
    monkeypatch.setattr(clang.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match=r"install tilewright\[amd\]"):
        compiler.compile_source("", "gfx942")


class StandIn:
    """Answers as HIP's documentation says that it does, and emulates what is launched on host memory."""

    def __init__(self, works):
        self.works, self.kernels, self.device, self.run = works, [], 5, Run(named_chip("gfx90a"))

    def hipGetDevice(self, device):
        device[0] = self.device

    def hipSetDevice(self, device):
        self.device = device

    def hipModuleLoadData(self, module, code):
        return not code.startswith(b"\x7fELF")

    def hipModuleGetFunction(self, function, module, name):
        function[0] = len(self.kernels)
        return name.decode() != self.kernels[-1].name

    def hipModuleLaunchKernel(self, function, *rest):
        kernel, (*sizes, _, places, extra) = self.kernels[function.value - 1], rest
        assert (self.device, sizes[1:], extra) == (0, [1, 1, kernel.grid.threads, 1, 1, 0], None)
        types = (each.symbol.type for each in kernel.parameters)
        values = [
            np.frombuffer(ctypes.string_at(at, type.bytes), type.numpy)[0]
            for at, type in zip(places, types, strict=True)
        ]
        if self.works:
            self.run.launch(Launch(kernel, sizes[0], values), {"all": Buffer(0, range(2**62), writable=True)})


@pytest.mark.parametrize("works", [True, False])
def test_the_launcher_and_its_first_product(monkeypatch, works):
    library = StandIn(works)
    device = driver.Device(library, 0)
    card, load = GpuEngine(device, library.run.chip), device.load
    monkeypatch.setattr(device, "load", lambda kernel, code: library.kernels.append(kernel) or load(kernel, code))
    monkeypatch.setattr(call, "engine_for", lambda *_: card)
    with Place("gfx90a") as place:
        for _ in range(2):
            if works:
                check_matmul(place.randn(9, 20), place.randn(20, 11))
            else:
                with pytest.raises(RuntimeError, match="got a small product wrong"):
                    tw.matmul(place.randn(9, 20), place.randn(20, 11))
    assert (len(library.run.launches), library.device) == (3 * works, 5)
