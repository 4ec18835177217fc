"""The language that kernels are written in: typed values, control flow, tracing and printing."""

from tilewright.lang.control import loop, otherwise, when
from tilewright.lang.memory import load, store
from tilewright.lang.primitives import (
    block_count,
    block_index,
    maximum,
    minimum,
    multiply_add,
    multiply_high,
    select,
    sync_block,
    sync_warp,
    thread_index,
    warp_index,
)
from tilewright.lang.resources import grid, parameter, pointer, shared
from tilewright.lang.tracer import TraceError, trace
from tilewright.lang.tree import Kernel, Launch
from tilewright.lang.types import Type, bf16, boolean, element_type, f16, f32, i32, i64, u16, u32, u32x4, u64
from tilewright.lang.values import Int, Number, Registers, Value, Variable, constant
from tilewright.lang.vectors import pack, unpack

__all__ = [
    "Int",
    "Kernel",
    "Launch",
    "Number",
    "Registers",
    "TraceError",
    "Type",
    "Value",
    "Variable",
    "bf16",
    "block_count",
    "block_index",
    "boolean",
    "constant",
    "element_type",
    "f16",
    "f32",
    "grid",
    "i32",
    "i64",
    "load",
    "loop",
    "maximum",
    "minimum",
    "multiply_add",
    "multiply_high",
    "otherwise",
    "pack",
    "parameter",
    "pointer",
    "select",
    "shared",
    "store",
    "sync_block",
    "sync_warp",
    "thread_index",
    "trace",
    "u16",
    "u32",
    "u32x4",
    "u64",
    "unpack",
    "warp_index",
    "when",
]
