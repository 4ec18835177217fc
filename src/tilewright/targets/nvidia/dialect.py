"""CUDA C++ as NVRTC takes it, with no header."""

from __future__ import annotations

from tilewright.lang import Kernel, Type, f32, u64
from tilewright.lang.printer import Dialect, print_kernel
from tilewright.lang.tree import Operation, Spelling
from tilewright.lang.types import SCALARS
from tilewright.targets.nvidia.conversions import conversion

# The longest swizzle pattern repeats every 1024 bytes, and tiles must start where it does.
SHARED_ALIGNMENT_BYTES = 1024


def _approximation(name: str) -> Spelling:
    body = f'f32 y; asm("{name}.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y;'
    return Spelling(f"fast_{name}({{0}})", f"__device__ __forceinline__ f32 fast_{name}(f32 x) {{\n    {body}\n}}")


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
    "fma": Spelling("__fmaf_rn({0}, {1}, {2})"),
    "fabs": Spelling("fabsf({0})"),
    "floor": Spelling("floorf({0})"),
    "rint": Spelling("rintf({0})"),
    "exp2": _approximation("ex2"),
    "log2": _approximation("lg2"),
    "reciprocal": _approximation("rcp"),
    "sqrt": _approximation("sqrt"),
    "sin": _approximation("sin"),
    "cos": _approximation("cos"),
    "shuffle_xor": Spelling("__shfl_xor_sync(0xffffffffu, {0}, {1})"),
    "sync_warp": Spelling("__syncwarp()"),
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

_EXTREME = """__device__ __forceinline__ f32 {name}(f32 a, f32 b) {{
    #if __CUDA_ARCH__ >= 800
    f32 y; asm("{short}.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y;
    #else
    return a != a || b != b ? a + b : {short}(a, b);
    #endif
}}"""


class Cuda(Dialect):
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
        bounds = f"__launch_bounds__({grid.threads}, {grid.blocks_per_sm})"
        return f'extern "C" __global__ {bounds}{cluster} void {kernel.name}({parameters})'

    def spell(self, operation: Operation, operands: tuple[Type, ...]) -> Spelling:
        name = operation.name
        if operation.spelling:
            return operation.spelling
        access, _, space = name.partition("_")
        if space in _POINTERS:
            template = _LOAD if access == "load" else _STORE
            return self.access(operation, template.format(space=space, address=operands[0], pointer=_POINTERS[space]))
        if name == "convert" and operation.result:
            return conversion(operands[0], operation.result)
        if name in ("minimum", "maximum") and operation.result == f32:
            return Spelling(f"{name}({{0}}, {{1}})", _EXTREME.format(name=name, short=name[:3]))
        if name == "multiply_high":
            return Spelling("__umul64hi({0}, {1})" if operation.result == u64 else "__umulhi({0}, {1})")
        return _SPELLINGS[name]


def cuda_source(kernel: Kernel) -> str:
    return print_kernel(kernel, Cuda())
