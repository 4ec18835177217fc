"""The operations that a call can ask for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from tilewright.planning.candidates import runs_whole
from tilewright.planning.preferences import Forced
from tilewright.problem import AnyProblem, Problem, Tensor
from tilewright.problem.phases import upsampled
from tilewright.targets import Chip

# A call's problem, and the array that it returns: the same memory as the problem's output, perhaps in another shape.
Described = tuple[Problem, Tensor]

RANKS = 1, 2, 3


class OpKind(Enum):
    """What an operation computes. Each value gives the name for a count of spatial dimensions."""

    FPROP = "conv{}d"
    TRANSPOSED = "conv_transpose{}d"
    DGRAD = "conv{}d_input"
    WGRAD = "conv{}d_weight"
    # Not public. Its flat result has the weight's gradient, in the order that `out_layout` names, and then the bias's.
    WGRAD_AND_BIAS = "conv{}d_weight_and_bias"
    MATMUL = "matmul"

    def named(self, rank: int) -> str:
        return self.value.format(rank)

    @property
    def is_transposed(self) -> bool:
        """Whether each input is multiplied by every weight. In the other kinds each output is."""
        return self in (OpKind.TRANSPOSED, OpKind.DGRAD)

    @property
    def is_gradient(self) -> bool:
        return self is OpKind.DGRAD or self.is_wgrad

    @property
    def is_wgrad(self) -> bool:
        return self in (OpKind.WGRAD, OpKind.WGRAD_AND_BIAS)


@dataclass(eq=False)
class Operation:
    """One kind of operation in `rank` spatial dimensions. Its two operands have these `names`.

    `describe(tensors, activation, *options, precision)` checks a call and gives its problem, and `pieces` cuts that
    into the problems that kernels take.
    """

    kind: OpKind
    rank: int
    names: tuple[str, str]
    options: tuple[str, ...]
    describe: Callable[..., Described]
    pieces: Callable[[Problem], Sequence[AnyProblem]] = lambda problem: [problem]
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = self.kind.named(self.rank)

    @property
    def precision_flag(self) -> str:
        """Which of an array library's flags says whether TF32 is allowed."""
        return "conv" if self.rank else "matmul"

    def pieces_on(self, problem: Problem, chip: Chip, forced: Forced | None = None) -> Sequence[AnyProblem]:
        """The pieces, or the problem whole where it would be cut into phases that one of a chip's kernels can join."""
        pieces = self.pieces(problem)
        whole = upsampled(problem) if self.kind.is_transposed and len(pieces) > 1 else None
        return [whole] if whole and runs_whole(whole, pieces, chip, forced) else pieces

    def flops(self, problem: Problem) -> int:
        """Two for each product, as PyTorch counts them. The sizes may be symbols."""
        size = problem.input_size if self.kind.is_transposed else problem.output_size
        batch = (size for size, _ in problem.output.batch)
        return 2 * math.prod([*batch, problem.samples, *size, *problem.weight.shape])
