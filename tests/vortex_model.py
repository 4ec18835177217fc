"""Runs Vortex binaries on Unicorn, which has one RISC-V thread. Lanes take turns at it, from one of the chip's own
instructions to the next, and those are done here."""

import ctypes
import struct
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import unicorn
from unicorn import riscv_const as riscv

from tilewright.emulator import Run
from tilewright.lang.tree import Pointer
from tilewright.runtime.binaries import binary
from tilewright.targets.toolchains import source_of
from tilewright.targets.vortex import arguments, wmma

PAGE, FIRST_ARRAY, SHARED, BANKS = 4096, 0xA0000000, 0xFF000000, 8
SIMT, WMMA, SYSTEM, FENCE = 0x0B, 0x7B, 0x73, 0x0F
X0, F0, PC = riscv.UC_RISCV_REG_X0, riscv.UC_RISCV_REG_F0, riscv.UC_RISCV_REG_PC
FORMATS = {"i32": "<i", "u32": "<I", "i64": "<q", "u64": "<Q"}


class Divergence(Exception):
    """Lanes went different ways with no split to guard them."""


@dataclass
class Warp:
    number: int
    registers: list
    pc: int = 0
    active: list = field(default_factory=list)
    splits: list = field(default_factory=list)
    barrier: int | None = None


class Core:
    """One of `cores`, which run one after another."""

    def __init__(self, lanes, warps=16, cores=1):
        self.lanes, self.warp_count, self.cores = lanes, warps, cores
        self.cpu, self.next_array, self.counts = (
            unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32),
            FIRST_ARRAY,
            Counter(),
        )
        self.cpu.reg_write(riscv.UC_RISCV_REG_MSTATUS, 0x6000)
        self.cpu.mem_map(arguments.ADDRESS, PAGE)
        self.cpu.mem_map(0x80000000, 1 << 22)
        self.cpu.mem_map(SHARED - (1 << 24), (1 << 24) + 128 * 1024)
        self.cpu.ctl_exits_enabled(True)
        self.cpu.hook_add(unicorn.UC_HOOK_BLOCK, lambda cpu, address, size, _: self.path.append((address, size)))
        accesses = unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE
        self.cpu.hook_add(accesses, lambda cpu, _, at, *rest: self.shared[-1].append(at), None, SHARED, 2**32 - 1)

    def place(self, data, like=0):
        """Between unmapped pages, and aligned `like` that address."""
        size, address = -(-(len(data) + like % 16 + 1) // PAGE) * PAGE, self.next_array
        self.cpu.mem_map(address, size)
        self.cpu.mem_write(address + like % 16, data)
        self.next_array += size + PAGE
        return address + like % 16

    def _load(self, elf):
        entry, table = struct.unpack_from("<II", elf, 24)
        self.words = {}
        for index in range(struct.unpack_from("<H", elf, 44)[0]):
            kind, offset, address, _, size, _, flags, _ = struct.unpack_from("<8I", elf, table + 32 * index)
            if kind == 1:
                self.cpu.mem_write(address, elf[offset : offset + size])
                code = enumerate(struct.unpack_from(f"<{size // 4 * (flags & 1)}I", elf, offset))
                self.words |= {
                    address + 4 * at: word for at, word in code if word & 0x7F in (SIMT, WMMA, SYSTEM, FENCE)
                }
        self.cpu.ctl_set_exits(list(self.words))
        self.cpu.ctl_flush_tb()
        assert entry == 0x80000000
        return entry

    def launch(self, elf, values):
        """`values` has the arguments' bytes by their offsets. Gives whether the kernel refused to run."""
        entry = self._load(elf)
        for offset, value in values.items():
            self.cpu.mem_write(arguments.ADDRESS + offset, value)
        for core in range(self.cores):
            self.core = core
            self.cpu.mem_write(SHARED, b"\xff" * 128 * 1024)
            self.warps = [
                Warp(each, [self.cpu.context_save() for _ in range(self.lanes)]) for each in range(self.warp_count)
            ]
            self.warps[0].pc, self.warps[0].active = entry, [0]
            while ready := [warp for warp in self.warps if warp.active and warp.barrier is None]:
                for warp in ready:
                    self._advance(warp)
            assert not any(warp.active for warp in self.warps), "deadlock"
        return any(self.cpu.mem_read(arguments.ADDRESS + arguments.REFUSED, 4))

    def _advance(self, warp):
        if warp.pc not in self.words:
            paths, self.shared = set(), []
            for lane in warp.active:
                self.path = []
                self.shared.append([])
                self.cpu.context_restore(warp.registers[lane])
                self.cpu.emu_start(warp.pc, 0)
                self.cpu.context_update(warp.registers[lane])
                paths.add((*self.path, self.cpu.reg_read(PC)))
            if len(paths) > 1:
                raise Divergence(f"after {warp.pc:#x}")
            *blocks, warp.pc = paths.pop()
            self.counts[f"instructions of warp {warp.number}"] += sum(
                at not in self.words for first, size in blocks for at in range(first, first + size, 4)
            )
            for addresses in zip(*self.shared, strict=False):
                self.counts["bank conflicts"] += max(Counter(at // 4 % BANKS for at in set(addresses)).values()) - 1
        word, warp.pc = self.words[warp.pc], warp.pc + 4
        self.counts[f"instructions of warp {warp.number}"] += 1
        opcode, result, function = word & 0x7F, word >> 7 & 31, word >> 12 & 7
        if opcode == WMMA:
            self._wmma(warp, 16 + 8 * result)
        elif opcode == SYSTEM:
            self._write(warp, result, lambda lane: self._csr(word >> 20, warp, lane))
        elif opcode == SIMT:
            first, second = (
                {lane: warp.registers[lane].reg_read(X0 + (word >> at & 31)) for lane in warp.active} for at in (15, 20)
            )
            [self._tmc, self._wspawn, self._split, self._join, self._bar][function](warp, result, first, second)

    def _write(self, warp, register, value):
        for lane in warp.active:
            warp.registers[lane].reg_write(X0 + register, value(lane))

    def _csr(self, number, warp, lane):
        hart = (self.core * self.warp_count + warp.number) * self.lanes + lane
        places, counts = (lane, warp.number, self.core), (self.lanes, self.warp_count, self.cores)
        return {0xF14: hart, **dict(enumerate(places, 0xCC0)), **dict(enumerate(counts, 0xFC0))}[number]

    def _tmc(self, warp, _, masks, __):
        warp.active = [lane for lane in range(self.lanes) if masks[max(masks)] >> lane & 1]

    def _wspawn(self, warp, _, counts, addresses):
        for other in self.warps[: counts[0]]:
            if other is not warp:
                other.pc, other.active = addresses[0], [0]

    def _split(self, warp, result, conditions, _):
        taken = [lane for lane in warp.active if conditions[lane] & 1]
        differ = 0 < len(taken) < len(warp.active)
        self._write(warp, result, lambda lane: int(differ))
        if differ:
            self.counts["divergent splits"] += 1
            warp.splits.append((warp.active, [lane for lane in warp.active if lane not in taken], warp.pc))
            warp.active = taken

    def _join(self, warp, _, tokens, __):
        if not tokens[max(tokens)]:
            return
        together, waiting, pc = warp.splits.pop()
        if waiting:
            warp.splits.append((together, None, warp.pc))
        elif pc != warp.pc:
            raise Divergence(f"the two sides of a split end at {pc:#x} and {warp.pc:#x}")
        warp.active, warp.pc = waiting or together, pc

    def _bar(self, warp, _, numbers, counts):
        warp.barrier = numbers[max(numbers)]
        assert warp.barrier < 8
        self.counts[f"barrier {warp.barrier}"] += 1
        if len(waiting := [each for each in self.warps if each.barrier == warp.barrier]) == counts[max(counts)]:
            for each in waiting:
                each.barrier = None

    def _wmma(self, warp, first_sum):
        assert len(warp.active) == self.lanes
        self.counts[f"wmma.f{first_sum}"] += 1
        numbers = [*range(16), *range(first_sum, first_sum + 8)]
        bits = [[lane.reg_read(F0 + each) & 0xFFFFFFFF for lane in warp.registers] for each in numbers]
        with np.errstate(all="ignore"):
            sums = wmma.products(*np.split(np.array(bits, np.uint32).view(np.float32), 3))
        for number, values in enumerate(sums.view(np.uint32).tolist(), first_sum):
            for lane, value in zip(warp.registers, values, strict=True):
                lane.reg_write(F0 + number, value | 0xFFFFFFFF << 32)


def as_binaries(monkeypatch, **size):
    """Makes `emulate` run each launch's binary instead. Gives the counts of what those did."""
    counts = Counter()

    def launch(run, launch, buffers):
        core, kernel, target, addresses = Core(run.chip.lanes, **size), launch.kernel, run.chip.target, {}
        values = {arguments.BLOCKS: struct.pack("<II", launch.blocks, 0)}
        for parameter, offset, value in zip(
            kernel.parameters, arguments.offsets(kernel), launch.arguments, strict=True
        ):
            type = parameter.symbol.type
            if isinstance(value, Pointer):
                pointer, name, value = value, value.operand, buffers[value.operand].address
                if type.name == "i64" and name not in addresses:
                    span = buffers[name].span_bytes
                    addresses[name] = (
                        core.place(ctypes.string_at(value + span.start, len(span)), value + span.start) - span.start
                    )
                value = pointer.at(addresses.get(name, value))
            values[offset] = np.array(value, type.numpy).tobytes()
        if core.launch(binary(source_of(kernel, target), target), values):
            raise RuntimeError("refused")
        for name, address in addresses.items():
            if (buffer := buffers[name]).writable:
                span = buffer.span_bytes
                ctypes.memmove(
                    buffer.address + span.start, bytes(core.cpu.mem_read(address + span.start, len(span))), len(span)
                )
        counts.update(core.counts)

    monkeypatch.setattr(Run, "launch", launch)
    return counts
