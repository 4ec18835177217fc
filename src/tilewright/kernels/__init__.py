"""The kernels, with a folder for each family. A kernel's file has its name, and lists the configs that it can run.

`norms` has one plan for each problem, and so no algorithm to choose.
"""

from tilewright.kernels import direct, portable, sm90, wgrad
from tilewright.kernels.core.algorithm import Algorithm

# Where the cost model ties, the earlier wins.
FAMILIES = portable, sm90, direct, wgrad
ALGORITHMS: dict[str, Algorithm] = {each.name: each for family in FAMILIES for each in family.ALGORITHMS}

__all__ = ["ALGORITHMS", "Algorithm"]
