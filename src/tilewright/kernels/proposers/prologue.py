"""The first step of a plan with a prologue: a pass that leaves the input as the convolution is to see it."""

from __future__ import annotations

from tilewright.kernels.core.plan import Pass
from tilewright.kernels.norms.layout import layout_for
from tilewright.kernels.norms.plan import by_element, walking
from tilewright.kernels.norms.prologue import prologue
from tilewright.kernels.passes.cost import pass_cost
from tilewright.lang import Launch
from tilewright.problem import Problem
from tilewright.problem.rewrites import after_prologue
from tilewright.targets import Chip


def step(problem: Problem, chip: Chip) -> Pass:
    assert problem.prologue
    (*_, activation), terms = problem.prologue, problem.prologue.terms
    images = {"input": problem.input, "output": after_prologue(problem).input}

    def launch(_: int) -> Launch:
        layout = layout_for([*images.values()], all(each.shape[0] == 1 for each in terms.values()), chip)
        arrays = {name: by_element(each) for name, each in terms.items()}
        return walking(prologue, layout, layout.streaming, images, chip, activation=activation, **arrays)

    return Pass(pass_cost("prologue", 2 * problem.input.bytes, chip), launch, images["output"])
