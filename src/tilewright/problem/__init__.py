"""What a call asks for, as plain records that every package may import, and the pure rewrites of those."""

from tilewright.problem.convolution import Fallback, Interleaving, Problem, Unsummed
from tilewright.problem.epilogue import NO_EPILOGUE, EpilogueSpec
from tilewright.problem.tensor import (
    FNUZ_DTYPES,
    FP8_DTYPES,
    VECTOR_BYTES,
    Axis,
    Ints,
    Tensor,
    ceil_div,
    channels_last,
    collapsed,
    hashed_once,
    itemsize,
    merged,
    round_up,
    row_major,
    sum_dtype,
)
from tilewright.problem.wgrad import AnyProblem, WeightGradient, WgradGemm, as_gemm, layer_of

__all__ = [
    "FNUZ_DTYPES",
    "FP8_DTYPES",
    "NO_EPILOGUE",
    "VECTOR_BYTES",
    "AnyProblem",
    "Axis",
    "EpilogueSpec",
    "Fallback",
    "Interleaving",
    "Ints",
    "Problem",
    "Tensor",
    "Unsummed",
    "WeightGradient",
    "WgradGemm",
    "as_gemm",
    "ceil_div",
    "channels_last",
    "collapsed",
    "hashed_once",
    "itemsize",
    "layer_of",
    "merged",
    "round_up",
    "row_major",
    "sum_dtype",
]
