"""Plain C++ with clang's AMDGPU builtins, and no header."""

from __future__ import annotations

import math

from tilewright.lang import Kernel, Type, bf16, f16, f32, i8, u64
from tilewright.lang.printer import Dialect, Unspellable, print_kernel
from tilewright.lang.tree import Operation, Spelling
from tilewright.lang.types import FNUZ, largest

_PRELUDE = """#define GLOBAL __attribute__((address_space(1)))
#define SHARED __attribute__((address_space(3)))
#define INLINE static inline __attribute__((always_inline))
template <typename T, int length> using Vector = T __attribute__((ext_vector_type(length)));"""


def _function(result: str, name: str, parameters: str, body: str) -> Spelling:
    count = len(parameters.split(",")) if parameters else 0
    call = f"{name}({', '.join(f'{{{index}}}' for index in range(count))})"
    return Spelling(call, f"INLINE {result} {name}({parameters}) {{\n    {body}\n}}")


def _barrier(name: str, scope: str, instruction: str) -> Spelling:
    fences = (f'__builtin_amdgcn_fence(__ATOMIC_{order}, "{scope}");' for order in ("RELEASE", "ACQUIRE"))
    return _function("void", name, "", f"\n    __builtin_amdgcn_{instruction}();\n    ".join(fences))


def _of_turns(name: str) -> Spelling:
    """The instruction takes whole turns, and only a few of them."""
    return Spelling(f"__builtin_amdgcn_{name}f(__builtin_amdgcn_fractf(({{0}}) * {1 / math.tau}f))")


_SPELLINGS = {
    "thread_index": Spelling("i32(__builtin_amdgcn_workitem_id_x())"),
    # This tells the compiler that the lanes agree, so that what follows can use scalar registers.
    "warp_index": Spelling("__builtin_amdgcn_readfirstlane(i32(__builtin_amdgcn_workitem_id_x() / 64))"),
    "block_index": Spelling("i32(__builtin_amdgcn_workgroup_id_x())"),
    "block_count": Spelling("i32(__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x())"),
    "shared_base": Spelling("i32(u64(shared_memory))"),
    "select": Spelling("{0} ? {1} : {2}", infix=True),
    "fma": Spelling("__builtin_fmaf({0}, {1}, {2})"),
    **{name: Spelling(f"__builtin_{name}f({{0}})") for name in ("fabs", "floor", "rint")},
    "exp2": Spelling("__builtin_amdgcn_exp2f({0})"),
    "log2": Spelling("__builtin_amdgcn_logf({0})"),
    "reciprocal": Spelling("__builtin_amdgcn_rcpf({0})"),
    "sqrt": Spelling("__builtin_amdgcn_sqrtf({0})"),
    "sin": _of_turns("sin"),
    "cos": _of_turns("cos"),
    "sync_warp": _barrier("sync_warp", "wavefront", "wave_barrier"),
    "sync_block": _barrier("sync_block", "workgroup", "s_barrier"),
}

_LOAD = """template <typename T> INLINE T load_{space}({address} address, bool mask) {{
    T value = T();
    if (mask) __builtin_memcpy(&value, {pointer}, sizeof(T));
    return value;
}}"""
_STORE = """template <typename T> INLINE void store_{space}({address} address, T value, bool mask) {{
    if (mask) __builtin_memcpy({pointer}, &value, sizeof(T));
}}"""
_POINTERS = {"global": "(GLOBAL T*)address", "shared": "(SHARED T*)u64(address)"}

# The instruction names a lane by the address of its word, and ignores the bits above the warp's.
_SHUFFLE = """const i32 address = (i32(__builtin_amdgcn_workitem_id_x()) ^ bits) * 4;
    return __builtin_bit_cast({type}, __builtin_amdgcn_ds_bpermute(address, __builtin_bit_cast(i32, x)));"""

_CONVERSIONS = {
    (f16, f32): "return __builtin_bit_cast(_Float16, x);",
    (f32, f16): "return __builtin_bit_cast(f16, _Float16(x));",
    (bf16, f32): "return __builtin_bit_cast(f32, u32(x) << 16);",
    (f32, bf16): "const u32 bits = __builtin_bit_cast(u32, x);\n"
    "    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;",
    (i8, f32): "return (signed char)x;",
    (f32, i8): "return x != x ? 0 : i32(__builtin_rintf(__builtin_amdgcn_fmed3f(x, -128, 127)));",
}
for _type, _name in zip(FNUZ, ("fp8", "bf8"), strict=True):
    _CONVERSIONS[_type, f32] = f"return __builtin_amdgcn_cvt_f32_{_name}(x, 0);"
    _CONVERSIONS[f32, _type] = (
        f"const f32 y = x != x ? x : __builtin_amdgcn_fmed3f(x, -{largest(_type)}f, {largest(_type)}f);\n"
        f"    return __builtin_amdgcn_cvt_pk_{_name}_f32(y, y, 0, false);"
    )


class Amd(Dialect):
    def prelude(self, kernel: Kernel) -> str:
        size_bytes, attributes = max(kernel.shared_bytes, 1), "__attribute__((loader_uninitialized, aligned(1024)))"
        return f"{_PRELUDE}\nstatic SHARED char shared_memory[{size_bytes}] {attributes};"

    def signature(self, kernel: Kernel, names: list[str]) -> str:
        threads = kernel.grid.threads
        attributes = f'amdgpu_kernel, visibility("default"), amdgpu_flat_work_group_size({threads}, {threads})'
        return f'extern "C" __attribute__(({attributes}))\nvoid {kernel.name}({self.parameters(kernel, names)})'

    def spell(self, operation: Operation, operands: tuple[Type, ...]) -> Spelling:
        name, result = operation.name, operation.result
        if operation.spelling:
            return operation.spelling
        access, _, space = name.partition("_")
        if space in _POINTERS:
            template = _LOAD if access == "load" else _STORE
            return self.access(operation, template.format(space=space, address=operands[0], pointer=_POINTERS[space]))
        if name == "shuffle_xor":
            return _function(f"{result}", f"{name}_{result}", f"{result} x, i32 bits", _SHUFFLE.format(type=result))
        if name == "convert" and result:
            if (operands[0], result) not in _CONVERSIONS:
                raise Unspellable(f"AMD's chips cannot convert {operands[0]} to {result}")
            return _function(
                f"{result}", f"{operands[0]}_to_{result}", f"{operands[0]} x", _CONVERSIONS[operands[0], result]
            )
        if name in ("minimum", "maximum"):
            body = f"return a != a || a {'<' if name == 'minimum' else '>'} b ? a : b;"
            return _function(f"{result}", f"{name}_{result}", f"{result} a, {result} b", body)
        if name == "multiply_high":
            wide, bits = ("unsigned __int128", 64) if result == u64 else ("u64", 32)
            return Spelling(f"{result}(({wide})({{0}}) * ({{1}}) >> {bits})")
        return _SPELLINGS[name]


def amd_source(kernel: Kernel) -> str:
    return print_kernel(kernel, Amd())
