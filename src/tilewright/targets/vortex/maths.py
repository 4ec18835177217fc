"""The functions that the chip has no instruction for, by series and with no branch. They are good to about 1e-6."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce


def _series(variable: str, coefficients: Iterable[float]) -> str:
    """The lowest power comes first."""
    return reduce(
        lambda inner, each: f"{each} + {variable} * ({inner})", [f"{each:.9e}f" for each in coefficients][::-1]
    )


_EXP2 = _series("rest", (math.log(2) ** power / math.factorial(power) for power in range(7)))
_LOG2 = _series("square", (2 / math.log(2) / power for power in range(1, 11, 2)))
_SINE = _series("square", ((-1) ** (power // 2) / math.factorial(power) for power in range(1, 13, 2)))

FUNCTIONS = f"""INLINE f32 vx_rint(f32 x) {{
    const f32 size = __builtin_fabsf(x);
    return __builtin_copysignf(vx_select(vx_less(size, 0x1p23f), size + 0x1p23f - 0x1p23f, size), x);
}}
INLINE f32 vx_floor(f32 x) {{ return vx_rint(x) - f32(vx_less(x, vx_rint(x))); }}
INLINE f32 vx_exp2(f32 x) {{
    const f32 held = vx_maximum(vx_minimum(x, 128.0f), -127.0f), whole = vx_rint(held), rest = held - whole;
    return ({_EXP2}) * bits(f32, (i32(whole) + 127) << 23);
}}
INLINE f32 vx_log2(f32 x) {{
    const i32 exponent = (bits(i32, x) - bits(i32, {math.sqrt(0.5)}f)) >> 23;
    const f32 rest = bits(f32, bits(i32, x) - (exponent << 23));
    const f32 ratio = (rest - 1) / (rest + 1), square = ratio * ratio;
    const f32 ordinary = f32(exponent) + ratio * ({_LOG2});
    const f32 extreme = vx_select(vx_less(__builtin_fabsf(x), 0x1p-126f), -__builtin_inff(), __builtin_sqrtf(x));
    return vx_select(vx_at_most(0x1p-126f, x) & vx_less(x, __builtin_inff()), ordinary, extreme);
}}
INLINE f32 vx_sine(f32 x, f32 lead) {{
    const f32 whole = vx_rint(x * {1 / math.pi}f + lead), turns = whole - lead;
    const f32 rest = __builtin_fmaf(turns, 0x1.777a5cp-24f, __builtin_fmaf(turns, -0x1.921fb6p1f, x));
    const f32 square = rest * rest;
    return bits(f32, bits(u32, rest * ({_SINE})) ^ u32(i32(whole)) << 31);
}}
INLINE f32 vx_sin(f32 x) {{ return vx_sine(x, 0); }}
INLINE f32 vx_cos(f32 x) {{ return vx_sine(x, 0.5f); }}"""
