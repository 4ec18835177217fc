"""Between f32 and the narrow types. Chips that lack an instruction do the same by arithmetic. PTX ISA: "cvt"."""

from __future__ import annotations

from tilewright.lang import Type, bf16, e4m3, e5m2, f16, f32, i8
from tilewright.lang.printer import Unspellable
from tilewright.lang.tree import Spelling


def _from_generation(generation: int, instruction: str, older: str) -> str:
    return "\n    ".join([f"#if __CUDA_ARCH__ >= {generation}0", instruction, "#else", older, "#endif"])


def _to_fp8(type: Type, fraction_bits: int, largest: float) -> str:
    # Once scaled, a normal number's exponent is the narrow type's. Below that range, adding rounds to a whole count.
    bias, dropped = (1 << 6 - fraction_bits) - 1, 23 - fraction_bits
    return _from_generation(
        89,
        f'u16 y; asm("cvt.rn.satfinite.{type}x2.f32 %0, %1, %1;" : "=h"(y) : "f"(x)); return y;',
        f"""const f32 size = fminf(fabsf(x), {largest}f);
    const u32 bits = __float_as_uint(size * 0x1p{bias - 127}f);
    const u32 normal = (bits + {(1 << dropped - 1) - 1:#x} + (bits >> {dropped} & 1)) >> {dropped};
    const u32 subnormal = __float2int_rn(size * 0x1p{bias - 1 + fraction_bits}f);
    return x != x ? 0x7f : (size < 0x1p{1 - bias}f ? subnormal : normal) | (__float_as_uint(x) >> 24 & 0x80);""",
    )


_WIDEN = 'f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"({0}));'

_BODIES = {
    (f16, f32): _WIDEN.format("x") + " return y;",
    (f32, f16): 'f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;',
    (bf16, f32): "return __uint_as_float(u32(x) << 16);",
    (f32, bf16): _from_generation(
        80,
        'bf16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;',
        "const u32 bits = __float_as_uint(x); return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;",
    ),
    (i8, f32): "return (signed char)x;",
    (f32, i8): 'i32 y; asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(y) : "f"(x)); return y;',
    # An e5m2 is the upper half of an f16. An e4m3 is one too, a bit lower and 256 times smaller.
    (e5m2, f32): _WIDEN.format("u16(x << 8)") + " return y;",
    (e4m3, f32): _WIDEN.format("u16((x & 0x80) << 8 | (x & 0x7f) << 7)")
    + "\n    return (x & 0x7f) == 0x7f ? __uint_as_float(0x7fffffff) : y * 256;",
    (f32, e4m3): _to_fp8(e4m3, 3, 448.0),
    (f32, e5m2): _to_fp8(e5m2, 2, 57344.0),
}


def conversion(source: Type, result: Type) -> Spelling:
    if (source, result) not in _BODIES:
        raise Unspellable(f"NVIDIA's chips cannot convert {source} to {result}")
    name = f"{source}_to_{result}"
    helper = f"__device__ __forceinline__ {result} {name}({source} x) {{\n    {_BODIES[source, result]}\n}}"
    return Spelling(f"{name}({{0}})", helper)
