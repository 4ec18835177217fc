"""The shared memory and the registers that a config of the portable mainloop takes, and so its count of stages."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from tilewright.kernels.portable.settings import Config, has_fp16_sums, promotion_period
from tilewright.lang import u32, u32x4
from tilewright.problem import VECTOR_BYTES
from tilewright.targets import Chip
from tilewright.tiles.core.access import Access
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.core.strided import chunk_channels, load_unit
from tilewright.tiles.epilogue.warp_writer import WarpBuffer
from tilewright.tiles.warp.operands import has_tap_masks
from tilewright.tiles.warp.patch_table import PatchLayout, patch_taps
from tilewright.tiles.warp.rows import rows_for
from tilewright.tiles.warp.staged_loader import takes_cp_async

MOST_STAGES = 4

# Of a thread's 255 registers, what sums and loads in flight may take. Addresses and operands need the rest.
REGISTER_BUDGET = 176

# What a thread usually has besides its sums.
_OTHER_REGISTERS = 110

# What sums, loads in flight and two sets of operands may take.
_PREFETCHING_BUDGET = 200


@dataclass(frozen=True)
class Memory:
    """A ring of `stages`, in each of which the filters come first, and then any `patches`. `bytes` is the block's."""

    stages: int
    stage_bytes: int
    filters_bytes: int
    patches: PatchLayout | None
    has_cp_async: bool
    bytes: int


def _sum_registers(spec: KernelSpec, config: Config, chip: Chip) -> int:
    totals = config.warp_filters * config.warp_pixels // chip.lanes
    return totals + (totals // 2 if has_fp16_sums(config) else totals if promotion_period(spec, config, chip) else 0)


def _blocks(spec: KernelSpec, config: Config, chip: Chip, shared_bytes: int) -> int:
    """How many share a multiprocessor."""
    registers = config.warps * chip.lanes * (_sum_registers(spec, config, chip) + _OTHER_REGISTERS)
    return min(max(chip.registers // registers, 1), (chip.shared_bytes + 1024) // (shared_bytes + 1024))


@lru_cache(maxsize=256)
def memory_for(spec: KernelSpec, config: Config, chip: Chip) -> Memory:
    """With cp.async there are three stages if those fit, and more if that leaves as many blocks on a multiprocessor."""
    instruction = config.instruction_for(spec, chip)
    row_bytes, taps = config.row_bytes(spec, chip), patch_taps(spec.window)
    pitch_bytes = rows_for(instruction, row_bytes).pitch_bytes
    stage_bytes = (config.filters + (0 if config.patch_places else config.pixels)) * pitch_bytes
    epilogue_bytes = config.warps * WarpBuffer(spec.output, config.warp_pixels, config.warp_filters).bytes
    has_cp_async = not spec.layer and any(takes_cp_async(each, instruction, chip) for each in (spec.weight, spec.input))

    def with_stages(stages: int) -> Memory:
        # A patch's last piece must have landed by the first step that reads it.
        layout = PatchLayout(config.patch_places, row_bytes, config.warps * chip.lanes, taps - max(stages - 2, 1))
        patches = layout if config.patch_places else None
        size_bytes = max(stages * stage_bytes + (patches.bytes if patches else 0), epilogue_bytes)
        return Memory(stages, stage_bytes, config.filters * pitch_bytes, patches, has_cp_async, size_bytes)

    most = min(MOST_STAGES, taps if config.patch_places else MOST_STAGES) if has_cp_async else 2
    fitting = [each for each in map(with_stages, range(most, 2, -1)) if each.bytes <= chip.shared_bytes]
    return max(fitting, key=lambda each: _blocks(spec, config, chip, each.bytes), default=with_stages(2))


def blocks_per_sm(spec: KernelSpec, config: Config, chip: Chip) -> int:
    return _blocks(spec, config, chip, memory_for(spec, config, chip).bytes)


def _sides(spec: KernelSpec, config: Config, chip: Chip) -> list[tuple[Access, float]]:
    """Each operand, with the chunks of it that a thread loads in a step."""
    row_chunks = config.row_bytes(spec, chip) / VECTOR_BYTES
    filters, pixels = (rows * row_chunks / (config.warps * chip.lanes) for rows in (config.filters, config.pixels))
    patches = memory_for(spec, config, chip).patches
    return [(spec.weight, filters), (spec.input, patches.piece_chunks if patches else pixels)]


def _in_flight(spec: KernelSpec, config: Config, chip: Chip) -> float:
    """The registers in which a thread's loads wait."""
    instruction = config.instruction_for(spec, chip)

    def of_chunk(access: Access) -> int:
        if not spec.layer and takes_cp_async(access, instruction, chip):
            return 0
        in_words = not spec.layer and load_unit(access, instruction.a_type) in (u32, u32x4)
        return 4 if in_words else chunk_channels(instruction.a_type)

    return sum(chunks * of_chunk(access) for access, chunks in _sides(spec, config, chip))


def prefetches(spec: KernelSpec, config: Config, chip: Chip) -> bool:
    """Whether a warp fetches its operands one step ahead."""
    in_flight, operands = _in_flight(spec, config, chip), (config.warp_filters + config.warp_pixels) // 2
    has_room = _sum_registers(spec, config, chip) + in_flight + operands <= _PREFETCHING_BUDGET
    return memory_for(spec, config, chip).has_cp_async and has_room and bool(config.patch_places or not in_flight)


def _addressing(spec: KernelSpec, config: Config, chip: Chip) -> float:
    """The registers for each chunk's address and mask. In a weight gradient it also holds its tap."""
    (_, filters), (_, pixels) = _sides(spec, config, chip)
    if not config.patch_places:
        return (filters + pixels) * (5 + spec.layer.rank if spec.layer else 3)
    # A patch has them in its table, and needs them only for as long as it takes to start the loads.
    return 8 if takes_cp_async(spec.input, config.instruction_for(spec, chip), chip) else max(8, 6 * pixels)


def registers(spec: KernelSpec, config: Config, chip: Chip) -> float:
    """Those that count towards `REGISTER_BUDGET`."""
    count = _sum_registers(spec, config, chip) + _in_flight(spec, config, chip) + _addressing(spec, config, chip)
    # A lane of plain FMA holds a chunk of each of its rows and columns. Rows without masks hold positions.
    count += 72 if config.instruction_for(spec, chip).registers == 1 else 0
    count += 0 if config.patch_places or has_tap_masks(spec.window) else 24
    # A deeper ring keeps two buffers' addresses, which tells where loads wait in registers too.
    is_deep = memory_for(spec, config, chip).stages > 2 and not config.patch_places
    count += 4 if is_deep and _in_flight(spec, config, chip) else 0
    # A volume's cursor has a further digit, which a second set of operands leaves little room for.
    count += 16 if spec.rank == 3 and not config.patch_places and prefetches(spec, config, chip) else 0
    # After sm89, the compiler widens the operands of an fp8 mma.sync in registers.
    return count + (48 if spec.product.is_fp8 and chip.generation > 89 else 0)
