"""Freestanding C++ for a stock clang, which knows nothing of lanes.

A warp has one program counter, and a branch follows its highest lane. So every `if` is wrapped in split and join, and
nothing else may branch on a lane's own values. clang makes branches of selects, and finds selects in any arithmetic on
a comparison. Comparisons are therefore asm, whose results it cannot see into.
"""

from __future__ import annotations

from tilewright.lang import Kernel, Type, boolean, f32, i64, u64
from tilewright.lang.printer import Dialect, Unspellable, print_kernel
from tilewright.lang.tree import Operation, Spelling
from tilewright.lang.types import WORDS
from tilewright.targets.chip import named_chip
from tilewright.targets.vortex.maths import FUNCTIONS
from tilewright.targets.vortex.start import BAR, JOIN, SPLIT, simt, start_up


def _comparison(name: str, type: str, mnemonic: str) -> str:
    kind = "f" if type == "f32" else "r"
    asm = f'asm("{mnemonic} %0, %1, %2" : "=r"(y) : "{kind}"(a), "{kind}"(b));'
    return f"INLINE bool vx_{name}({type} a, {type} b) {{ bool y; {asm} return y; }}"


_PRELUDE = f"""#define INLINE static inline __attribute__((always_inline))
#define bool u32
#define bits(type, value) __builtin_bit_cast(type, value)

struct Place {{ i32 thread, warp, block, blocks, shared, barrier, warps; }};

INLINE void vx_sync_block(const Place& vx) {{
    asm volatile("fence\\n{simt(BAR, "x0", "%0", "%1")}" : : "r"(vx.barrier), "r"(vx.warps) : "memory");
}}

struct Split {{
    bool taken;
    u32 token;
    __attribute__((always_inline)) Split(bool condition) : taken(condition) {{
        asm volatile("{simt(SPLIT, "%0", "%1")}" : "=&r"(token), "+r"(taken) : : "memory");
    }}
    __attribute__((always_inline)) ~Split() {{ asm volatile("{simt(JOIN, "x0", "%0")}" : : "r"(token) : "memory"); }}
}};

{_comparison("less", "i32", "slt")}
{_comparison("less", "u32", "sltu")}
{_comparison("less", "f32", "flt.s")}
{_comparison("at_most", "f32", "fle.s")}
{_comparison("equal", "f32", "feq.s")}
INLINE bool vx_equal(u32 a, u32 b) {{ return vx_less(a ^ b, 1u); }}
INLINE bool vx_equal(i32 a, i32 b) {{ return vx_equal(u32(a), u32(b)); }}
INLINE bool vx_equal(u64 a, u64 b) {{ return vx_equal(u32(a ^ b) | u32((a ^ b) >> 32), 0u); }}
INLINE bool vx_equal(i64 a, i64 b) {{ return vx_equal(u64(a), u64(b)); }}
INLINE bool vx_less(u64 a, u64 b) {{
    return vx_less(u32(a >> 32), u32(b >> 32)) | (vx_equal(u32(a >> 32), u32(b >> 32)) & vx_less(u32(a), u32(b)));
}}
INLINE bool vx_less(i64 a, i64 b) {{ return vx_less(u64(a) ^ 1ull << 63, u64(b) ^ 1ull << 63); }}
template <typename T> INLINE bool vx_at_most(T a, T b) {{ return vx_less(b, a) ^ 1; }}

template <typename T> INLINE T vx_select(bool condition, T a, T b) {{ return b ^ ((a ^ b) & T(i32(-condition))); }}
INLINE f32 vx_select(bool condition, f32 a, f32 b) {{
    return bits(f32, vx_select(condition, bits(u32, a), bits(u32, b)));
}}
template <typename T> INLINE T vx_minimum(T a, T b) {{ return vx_select(vx_less(a, b) | (vx_equal(a, a) ^ 1), a, b); }}
template <typename T> INLINE T vx_maximum(T a, T b) {{ return vx_select(vx_less(b, a) | (vx_equal(a, a) ^ 1), a, b); }}
"""

# A lane whose mask is false reads zeros, and writes to where nothing is kept.
_ACCESSES = """alignas(16) static const char vx_zeros[16] = {};
alignas(16) char vx_bin[16] = {1};
template <typename T> struct Words { u32 word[sizeof(T) / 4]; };
template <typename T> INLINE T vx_load(u32 address, bool mask) {
    Words<T> value;
    const u32* source = (u32*)vx_select(mask, address, u32(vx_zeros));
    _Pragma("unroll") for (int i = 0; i < sizeof(T) / 4; i++) value.word[i] = source[i];
    return bits(T, value);
}
template <typename T> INLINE void vx_store(u32 address, T value, bool mask) {
    u32* target = (u32*)vx_select(mask, address, u32(vx_bin));
    const Words<T> words = bits(Words<T>, value);
    _Pragma("unroll") for (int i = 0; i < sizeof(T) / 4; i++) target[i] = words.word[i];
}"""

# clang's own 64-bit shifts branch on the count. These take it one bit at a time.
_SHIFT = """template <typename T> INLINE T vx_shift_{name}(T value, u32 count) {{
    _Pragma("unroll") for (int bit = 0; bit < 6; bit++) {{
        const bool wanted = __builtin_constant_p(count) ? count >> bit & 1 : vx_less(0u, count >> bit & 1);
        value = vx_select(wanted, T(value {sign} (1 << bit)), value);
    }}
    return value;
}}"""

_MULTIPLY_HIGH = """INLINE u32 vx_multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
INLINE u64 vx_multiply_high(u64 a, u64 b) {
    const u64 inner = (a >> 32) * u32(b) + vx_multiply_high(u32(a), u32(b)), outer = (b >> 32) * u32(a) + u32(inner);
    return (a >> 32) * (b >> 32) + (inner >> 32) + (outer >> 32);
}"""

# The chip divides 32 bits, which is enough for any index. Lanes with larger operands go on to long division.
_DIVIDE = """struct Division { u64 quotient, remainder; };
INLINE Division vx_divide(u64 a, u64 b) {
    // Never 0, though b's low word may be.
    const u32 divisor = u32(b) | u32(b >> 32);
    Division result{u32(a) / divisor, u32(a) % divisor};
    if (const Split split{vx_less(0u, u32((a | b) >> 32))}; split.taken) {
        result = {a, 0};
        _Pragma("nounroll") for (int bit = 0; bit < 64; bit++) {
            const u64 rest = result.remainder << 1 | result.quotient >> 63;
            const bool fits = vx_at_most(b, rest);
            result = {result.quotient << 1 | fits, vx_select(fits, rest - b, rest)};
        }
    }
    return result;
}"""

# Both operands of these are cast to their type, which picks the overload.
_BINARY = {
    "<": "vx_less({a}, {b})",
    ">": "vx_less({b}, {a})",
    "<=": "vx_at_most({a}, {b})",
    ">=": "vx_at_most({b}, {a})",
    "==": "vx_equal({a}, {b})",
    "!=": "(vx_equal({a}, {b}) ^ 1)",
    "minimum": "vx_minimum({a}, {b})",
    "maximum": "vx_maximum({a}, {b})",
}

_SPELLINGS = {
    "thread_index": Spelling("vx.thread"),
    "warp_index": Spelling("vx.warp"),
    "block_index": Spelling("vx.block"),
    "block_count": Spelling("vx.blocks"),
    "shared_base": Spelling("vx.shared"),
    "!": Spelling("{0} ^ 1", infix=True),
    "multiply_high": Spelling("vx_multiply_high({0}, {1})", _MULTIPLY_HIGH),
    "fma": Spelling("__builtin_fmaf({0}, {1}, {2})"),
    "fabs": Spelling("__builtin_fabsf({0})"),
    "sqrt": Spelling("__builtin_sqrtf({0})"),
    "reciprocal": Spelling("1 / {0}", infix=True),
    **{name: Spelling(f"vx_{name}({{0}})", FUNCTIONS) for name in ("rint", "floor", "exp2", "log2", "sin", "cos")},
    "sync_warp": Spelling('asm volatile("fence" : : : "memory")'),
    "sync_block": Spelling("vx_sync_block(vx)"),
}

_WIDE = {
    "<<": Spelling("vx_shift_left({0}, {1})", _SHIFT.format(name="left", sign="<<")),
    ">>": Spelling("vx_shift_right({0}, {1})", _SHIFT.format(name="right", sign=">>")),
    "/": Spelling("i64(vx_divide({0}, {1}).quotient)", _DIVIDE),
    "%": Spelling("i64(vx_divide({0}, {1}).remainder)", _DIVIDE),
}


class Vortex(Dialect):
    loops_diverge = False

    def prelude(self, kernel: Kernel) -> str:
        return _PRELUDE

    def signature(self, kernel: Kernel, names: list[str]) -> str:
        """An argument is read where it is used, so that no warp loads those of another's branch."""
        named = zip(kernel.parameters, names, strict=True)
        references = "".join(f",\n        const {each.symbol.type}& {name}" for each, name in named)
        return f"INLINE void {kernel.name}(const Place& vx{references})"

    def condition(self, text: str) -> str:
        return f"const Split split{{{text}}}; split.taken"

    def spell(self, operation: Operation, operands: tuple[Type, ...]) -> Spelling:
        name, type = operation.name, operands[-1] if operands else boolean
        types = {*operands, operation.result}
        is_narrow = any(each and each != boolean and each.bytes < 4 for each in types)
        if (
            is_narrow
            or (name == "convert" and f32 in types and types & {i64, u64})
            or (name == "select" and type in WORDS)
        ):
            named = " and ".join(sorted(map(str, types - {None, boolean})))
            raise Unspellable(f"Vortex has only fp32 and integers, and no {name} for {named}")
        if name in _BINARY:
            return Spelling(_BINARY[name].format(a=f"{type}({{0}})", b=f"{type}({{1}})"))
        if name == "select":
            return Spelling(f"vx_select({{0}}, {type}({{1}}), {type}({{2}}))")
        if name.partition("_")[2] in ("global", "shared"):
            if operation.result:
                return Spelling(f"vx_load<{operation.result}>({{0}}, {{1}})", _ACCESSES)
            return Spelling(f"vx_store<{operands[1]}>({{0}}, {{1}}, {{2}})", _ACCESSES)
        if name in _WIDE and type in (i64, u64):
            return _WIDE[name]
        if spelling := _SPELLINGS.get(name, operation.spelling):
            return spelling
        raise Unspellable(f"Vortex has no {name}")


def vortex_source(kernel: Kernel, target: str) -> str:
    return print_kernel(kernel, Vortex()) + "\n" + start_up(kernel, named_chip(target))
