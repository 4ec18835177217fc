"""Launches for a weight that never changes. A plan's copy of the filters is made once, and is then kept."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tilewright.kernels.passes.repack import PACKED
from tilewright.lang import Launch
from tilewright.ops.execute.kernel_call import AnyPlan, Launcher, launcher_for
from tilewright.planning.preferences import Preferences
from tilewright.problem import AnyProblem, as_gemm
from tilewright.runtime.arrays import ArrayKind
from tilewright.runtime.engines import Engine, Start
from tilewright.runtime.prebuilt import binary_of


def _operands(launch: Launch) -> set[str]:
    return {each.operand for each in launch.arguments if hasattr(each, "operand")}


class HeldFilters(Launcher):
    """`copies` belongs to one weight. Plans for its other input sizes find theirs there, if they pack it alike."""

    def __init__(
        self,
        copies: dict[Any, Any],
        problem: AnyProblem,
        kind: ArrayKind,
        device: Any,
        engine: Engine,
        prefs: Preferences,
    ) -> None:
        super().__init__(kind, device, engine)
        self._copies, self._weight = copies, as_gemm(problem).weight.name
        self._usual = launcher_for(problem, kind, device, engine, prefs)

    def needed_plans(self) -> Sequence[AnyPlan]:
        return self._usual.needed_plans()

    def _copy(self, plan: AnyPlan, packing: Launch, operands: Sequence[int], stream: int) -> Any:
        weight, address = next(
            each for each in zip(plan.arrays[0], operands, strict=False) if each[0].name == self._weight
        )
        key = binary_of(packing.kernel, self.engine.chip.target), packing.arguments, address
        if key not in self._copies:
            scratch = next(each for each in plan.workspace if each.name == PACKED)
            copy = self._kind.allocator(scratch, self._device)()
            self.engine.starter([packing], [weight], [scratch])([address, self._kind.address(copy)], stream)
            # A later call may be on another stream.
            self._kind.wait_for(copy)
            self._copies.setdefault(key, copy)
        return self._copies[key]

    def _settle(self, inputs: Sequence[int], stream: int) -> Start:
        # A graph that is being captured would make the copy only when it is replayed.
        if self._usual.will_tune or self.is_captured:
            return lambda operands, _: self._usual.compute(operands)
        (plan,) = self.needed_plans()
        packings = [each for each in plan.launches if _operands(each) == {self._weight, PACKED}]
        if len(packings) != 1:
            self._start = self._starter(plan)
            return self._start
        held, address = self._kind.address(self._copy(plan, packings[0], inputs, stream)), self._kind.address
        start = self.engine.starter([each for each in plan.launches if each is not packings[0]], *plan.arrays)
        allocators = [self._kind.allocator(each, self._device) for each in plan.workspace if each.name != PACKED]
        place = [each.name for each in plan.workspace].index(PACKED)

        def start_with_copy(addresses: Sequence[int], stream: int) -> None:
            workspace = [*map(operator.call, allocators)]
            start([*addresses, *map(address, workspace[:place]), held, *map(address, workspace[place:])], stream)

        self._start = start_with_copy
        return self._start
