"""The start-up code: wakes every warp and lane, and deals a launch's blocks out to the warps of each core.

A core holds as many blocks as its warps, its shared memory and its barriers allow, each in a slot of its own.
"""

from __future__ import annotations

from tilewright.lang import Kernel
from tilewright.problem import round_up
from tilewright.targets.chip import Chip
from tilewright.targets.vortex import arguments

ENTRY, SHARED_MEMORY, STACK_BYTES, BARRIERS = 0x80000000, 0xFF000000, 8208, 8

# The swizzle works on addresses, so each slot starts where its pattern does.
_SLOT_ALIGNMENT_BYTES = 1024

# The SIMT instructions share an opcode, and differ in funct3.
OPCODE = 0x0B
TMC, WSPAWN, SPLIT, JOIN, BAR = range(5)
LANE, WARP, CORE, LANES, WARPS, CORES, HART = 0xCC0, 0xCC1, 0xCC2, 0xFC0, 0xFC1, 0xFC2, 0xF14


def simt(function: int, result: str, first: str, second: str = "x0") -> str:
    return f".insn r {OPCODE:#x}, {function}, 0, {result}, {first}, {second}"


# A warp wakes with one lane. The stacks lie below shared memory.
_START = f"""asm(R"(
.text
.globl _start
_start:
    csrr t0, {WARPS:#x}
    la t1, 1f
    {simt(WSPAWN, "x0", "t0", "t1")}
1:  li t0, -1
    {simt(TMC, "x0", "t0")}
    csrr t0, {HART:#x}
    li t1, {STACK_BYTES}
    mul t0, t0, t1
    li sp, {SHARED_MEMORY:#x}
    sub sp, sp, t0
    j tw_main
)");

template <int number> INLINE u32 vx_csr() {{
    u32 value;
    asm volatile("csrr %0, %1" : "=r"(value) : "i"(number));
    return value;
}}

template <typename T> INLINE T& vx_argument(u32 offset) {{ return *(T*)({arguments.ADDRESS:#x} + offset); }}"""


def start_up(kernel: Kernel, chip: Chip) -> str:
    warps, pitch = kernel.grid.threads // chip.lanes, round_up(max(kernel.shared_bytes, 1), _SLOT_ALIGNMENT_BYTES)
    most = min(chip.shared_bytes // pitch, BARRIERS)
    places = zip(kernel.parameters, arguments.offsets(kernel), strict=True)
    values = "".join(f",\n            vx_argument<{each.symbol.type}>({offset})" for each, offset in places)
    return f"""{_START}

extern "C" [[noreturn]] void tw_main() {{
    const u32 warp = vx_csr<{WARP:#x}>(), slot = warp / {warps}, room = vx_csr<{WARPS:#x}>() / {warps};
    const u32 slots = room < {most} ? room : {most}, blocks = vx_argument<u32>({arguments.BLOCKS});
    if (slots == 0 || vx_csr<{LANES:#x}>() != {chip.lanes}) {{
        vx_argument<u32>({arguments.REFUSED}) = 1;
    }} else if (slot < slots) {{
        for (u32 block = vx_csr<{CORE:#x}>() * slots + slot; block < blocks; block += vx_csr<{CORES:#x}>() * slots) {{
            // Read anew, or each warp would work out ahead what every branch needs, and keep that on its stack.
            const u32 own = vx_csr<{WARP:#x}>(), lane = vx_csr<{LANE:#x}>() % {chip.lanes};
            const i32 place = own / {warps}, rank = own % {warps}, thread = rank * {chip.lanes} + lane;
            const i32 shared = {SHARED_MEMORY:#x} + place * {pitch};
            const Place vx = {{thread, rank, i32(block), i32(blocks), shared, place, {warps}}};
            {kernel.name}(vx{values});
            vx_sync_block(vx);
        }}
    }}
    asm volatile("{simt(TMC, "x0", "x0")}");
    __builtin_unreachable();
}}
"""
