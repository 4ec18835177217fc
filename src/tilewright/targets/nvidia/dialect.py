"""CUDA C++ as NVRTC takes it, with no header."""

from __future__ import annotations

from tilewright.lang import Kernel, Type, f32
from tilewright.lang.printer import print_kernel
from tilewright.lang.tree import Operation, Spelling
from tilewright.lang.types import SCALARS
from tilewright.targets.nvidia.ptx import Instruction

# The longest swizzle pattern repeats every 1024 bytes, and tiles must start where it does.
SHARED_ALIGNMENT_BYTES = 1024

_SPELLINGS = {
    "thread_index": Spelling("i32(threadIdx.x)"),
    # The shuffle tells the compiler that the lanes agree, so that what follows can use uniform registers.
    "warp_index": Spelling("__shfl_sync(0xffffffffu, i32(threadIdx.x / 32), 0)"),
    "block_index": Spelling("i32(blockIdx.x)"),
    "block_count": Spelling("i32(gridDim.x)"),
    "shared_base": Spelling("i32(__cvta_generic_to_shared(shared_memory))"),
    "select": Spelling("{0} ? {1} : {2}", infix=True),
    "minimum": Spelling("min({0}, {1})"),
    "maximum": Spelling("max({0}, {1})"),
    "multiply_high": Spelling("__umulhi({0}, {1})"),
    "sync_block": Spelling("__syncthreads()"),
}

_POINTERS = {"global": "(T*)__cvta_global_to_generic(address)", "shared": "(T*)__cvta_shared_to_generic(address)"}
_LOAD = """template <typename T>
__device__ __forceinline__ T load_{space}({address} address, bool mask) {{
    return mask ? *{pointer} : T();
}}"""
_STORE = """template <typename T>
__device__ __forceinline__ void store_{space}({address} address, T value, bool mask) {{
    if (mask) *{pointer} = value;
}}"""


def _conversion(operation: Operation, source: Type) -> Spelling | None:
    result = operation.result
    assert result is not None
    text = f"cvt{'' if result == f32 else '.rn'}.{result}.{source} $result, $value;"
    converter = Instruction(f"{source}_to_{result}", text, operation.meaning, {"value": source}, result, pure=True)
    return converter.operation.spelling


class Cuda:
    keep_loop = "#pragma unroll 1"

    def prelude(self, kernel: Kernel) -> str:
        records = {each.symbol.type for each in kernel.parameters} - set(SCALARS)
        shared = f"extern __shared__ __align__({SHARED_ALIGNMENT_BYTES}) char shared_memory[];"
        return "\n".join([*sorted(record.c_type for record in records), shared])

    def signature(self, kernel: Kernel, names: list[str]) -> str:
        grid = kernel.grid
        cluster = f" __cluster_dims__({grid.cluster}, 1, 1)" if grid.cluster > 1 else ""
        types = [each.symbol.type for each in kernel.parameters]
        parameters = ",".join(
            f"\n        const {'' if type in SCALARS else '__grid_constant__ '}{type} {name}"
            for type, name in zip(types, names, strict=True)
        )
        return f'extern "C" __global__ __launch_bounds__({grid.threads}, 1){cluster} void {kernel.name}({parameters})'

    def spell(self, operation: Operation, operands: tuple[Type, ...]) -> Spelling:
        name = operation.name
        access, _, space = name.partition("_")
        if space in _POINTERS:
            helper = (_LOAD if access == "load" else _STORE).format(
                space=space, address=operands[0], pointer=_POINTERS[space]
            )
            call = f"{name}<{operation.result}>({{0}}, {{1}})" if access == "load" else f"{name}({{0}}, {{1}}, {{2}})"
            return Spelling(call, helper)
        spelling = _conversion(operation, operands[0]) if name == "convert" else _SPELLINGS[name]
        assert spelling is not None
        return spelling


def cuda_source(kernel: Kernel) -> str:
    return print_kernel(kernel, Cuda())
