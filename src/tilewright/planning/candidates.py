"""Lists the plans for a problem, best first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tilewright.kernels import ALGORITHMS, Algorithm
from tilewright.kernels.algorithm import Unsuitable
from tilewright.kernels.direct import DEPTHWISE_ALGORITHMS
from tilewright.kernels.passes.repack import MAX_GROWTH_BYTES, first_packing, packed
from tilewright.kernels.sm90.im2col import im2col
from tilewright.kernels.wgrad.patch import patch_gradient
from tilewright.planning import chunks, store
from tilewright.planning.indirect import BySample, Chunked
from tilewright.planning.plan import Plan
from tilewright.planning.preferences import Forced
from tilewright.problem import Problem, WeightGradient, ceil_div, rewrites
from tilewright.targets import Chip
from tilewright.targets.capabilities import array_types
from tilewright.tiles.core.spec import IEEE_PROMOTION_TERMS, PROMOTION_TERMS

SPLITS = (2, 4, 8, 16, 64)
MAX_PARTS_BYTES = 32 << 20

# Each part of a split sum must be worth a launch's fixed costs.
MIN_SPLIT_TERMS = 256

# Narrow groups are packed side by side, into block-diagonal ones of up to so many channels.
PACKED_WIDTHS = (16, 32, 64)


def _packed_group_counts(problem: Problem) -> list[int]:
    width = max(problem.channels, problem.group_filters, 1)
    fitting = (range(1, max(most // width, 1) + 1) for most in PACKED_WIDTHS)
    return sorted({1, *(max(count for count in counts if problem.groups % count == 0) for counts in fitting)})


def _in_any_way(ways: Sequence[Callable[[], Iterable[Plan]]]) -> list[Plan]:
    """If the kernel refuses every way, the first refusal stands."""
    plans: list[Plan] = []
    refusals = []
    for way in ways:
        try:
            plans.extend(way())
        except Unsuitable as refusal:
            # The exception itself would keep every caller's frame in a cycle.
            refusals.append(str(refusal))
    if len(refusals) == len(ways):
        raise Unsuitable(refusals[0])
    return plans


def _plans(algorithm: Algorithm, problem: Problem, chip: Chip) -> list[Plan]:
    """Raises Unsuitable if the kernel takes the problem in no form."""
    if isinstance(problem, WeightGradient):
        ways = _gradient_plans, _plans_by_sample, _chunked_plans
        return _in_any_way([partial(way, algorithm, problem, chip) for way in ways])
    counts, most_bytes = _packed_group_counts(problem), problem.weight.bytes + MAX_GROWTH_BYTES
    plans = _in_any_way([partial(_whole_and_split, algorithm, problem, count, chip) for count in counts])
    return [
        plan for plan in plans if plan.settings.cluster <= chip.sms and plan.main_problem.weight.bytes <= most_bytes
    ]


def _gradient_plans(
    algorithm: Algorithm, problem: Problem, chip: Chip, parts_bytes: int = chunks.WORKSPACE_BYTES
) -> list[Plan]:
    """A weight has few tiles and long sums, so each config gets the splits that just fill the chip so many times.

    A config that suits some count of parts suits any more. Parts that need no promotion leave room for more configs.
    Nothing is repacked, so unless the factors are copied, the parts may take the whole workspace.
    """
    most = min(parts_bytes // (4 * problem.output.size), problem.terms // MIN_SPLIT_TERMS)
    plans = dict.fromkeys((config, 1) for config in algorithm.configs(problem, chip))
    for least in sorted(
        {
            max(ceil_div(problem.terms, terms), 2)
            for terms in (problem.terms or 1, PROMOTION_TERMS, IEEE_PROMOTION_TERMS)
        }
    ):
        parts = rewrites.split_k(problem, least)
        for config in algorithm.configs(parts, chip) if least <= most else ():
            work = algorithm.work(parts, config, chip)
            tiles, slots = work.tiles // least, chip.sms * work.resident
            fewest = ceil_div(least * tiles, slots)
            plans |= dict.fromkeys((config, min(waves * slots // tiles, most)) for waves in (fewest, fewest + 1))
    return [Plan(algorithm, config, splits, problem, chip) for config, splits in plans if config.cluster <= chip.sms]


def _plans_by_sample(algorithm: Algorithm, problem: WeightGradient, chip: Chip) -> list[Plan]:
    if algorithm is not im2col or not rewrites.has_planes_to_multiply(problem.layer):
        raise Unsuitable("only TMA reads a 1x1 layer's planes as they lie")
    products = rewrites.product_for_each_sample(problem.layer)
    if products.output.bytes > chunks.WORKSPACE_BYTES:
        raise Unsuitable("a part for each sample would not fit the workspace")
    return [
        BySample(algorithm, each.settings, each.splits, problem, chip) for each in _plans(algorithm, products, chip)
    ]


def _chunked_plans(algorithm: Algorithm, problem: WeightGradient, chip: Chip) -> list[Plan]:
    if algorithm not in (im2col, patch_gradient):
        raise Unsuitable("it would gain too little from a channels-last copy")
    cut = chunks.Chunks.of(problem.layer)
    plans = _gradient_plans(algorithm, cut.problem, chip, chunks.PARTS_BYTES)
    return [Chunked(algorithm, each.settings, each.splits, problem, chip, chunks=cut) for each in plans]


def _whole_and_split(algorithm: Algorithm, problem: Problem, packed_groups: int, chip: Chip) -> Iterator[Plan]:
    wide = packed(problem, first_packing(problem, packed_groups))

    def plans(splits: int) -> Iterator[Plan]:
        for config in algorithm.configs(rewrites.split_k(wide, splits), chip):
            # The filters are repacked only once.
            if wide == problem or algorithm.packing(wide, config, chip) is None:
                yield Plan(algorithm, config, splits, problem, chip, packed_groups)

    yield from plans(1)
    for splits in SPLITS:
        parts = rewrites.split_k(wide, splits).output
        # With more outputs than this, the largest tiles would already fill the chip.
        crowded = parts.size > chip.sms * 128 * 256
        if crowded or parts.bytes > MAX_PARTS_BYTES or wide.terms < splits * MIN_SPLIT_TERMS:
            return
        with suppress(Unsuitable):
            yield from (plan for plan in plans(splits) if plan.work.tiles <= max(2 * chip.sms, splits))


def _plans_of(algorithms: Iterable[Algorithm], problem: Problem, chip: Chip) -> list[Plan]:
    plans: list[Plan] = []
    for algorithm in algorithms:
        with suppress(Unsuitable):
            plans.extend(_plans(algorithm, problem, chip))
    return plans


def _every_plan(problem: Problem, chip: Chip) -> list[Plan]:
    """A mainloop takes a depthwise layer only as a last resort: it would be multiplying little but zeros."""
    return _plans_of(DEPTHWISE_ALGORITHMS, problem, chip) or _plans_of(ALGORITHMS.values(), problem, chip)


def _forced_plans(forced: Forced, problem: Problem, chip: Chip) -> list[Plan]:
    cannot = f"the forced kernel {forced.algorithm.name!r} cannot run this problem"
    if not (plans := _plans_of([forced.algorithm], problem, chip)):
        raise ValueError(f"{cannot}: {why_unsuitable(forced.algorithm, problem, chip)}")
    for name, value in forced.config.items():
        if name not in plans[0].config:
            raise ValueError(f"{cannot} with {name}={value!r}: its settings are {', '.join(plans[0].config)}")
        offered = sorted({plan.config[name] for plan in plans})
        if value not in offered:
            raise ValueError(
                f"{cannot} with {name}={value!r}: given the settings before it, {name} is one of {offered}"
            )
        plans = [plan for plan in plans if plan.config[name] == value]
    return plans


def _for_chip(problem: Problem, chip: Chip) -> Problem:
    offered = array_types(chip)
    for tensor in problem.operands:
        if tensor.shape and tensor.dtype not in offered:
            raise TypeError(f"{tensor.name} is {tensor.dtype}, which {chip.target} lacks: use {', '.join(offered)}")
    if chip.vendor == "vortex" and problem.bytes >= 2**31:
        raise ValueError(f"the operands take {problem.bytes} bytes, but {chip.target} has room for less than 2^31")
    # Only NVIDIA's chips have use for these allowances.
    return problem if chip.vendor == "nvidia" else replace(problem, allows_tf32=False, allows_fp16_sums=False)


def candidates(problem: Problem, chip: Chip, forced: Forced | None = None, uses_store: bool = True) -> list[Plan]:
    """The stored winner, if there is one, and then the rest in the cost model's order."""
    problem = rewrites.simplified(_for_chip(problem, chip))
    plans = _forced_plans(forced, problem, chip) if forced else _every_plan(problem, chip)
    if uses_store and (winner := store.load(problem, chip)):
        for index, plan in enumerate(plans):
            if plan.algorithm is ALGORITHMS.get(winner.kernel) and plan.config == winner.config:
                plans[index] = replace(plan, measured_us=winner.measured_us)
    return sorted(plans, key=lambda plan: (plan.measured_us is None, plan.sort_key))


def why_unsuitable(algorithm: Algorithm, problem: Problem, chip: Chip) -> str | None:
    """`problem` is in the form that plans have it."""
    try:
        return None if _plans(algorithm, problem, chip) else "none of its configs fits the chip"
    except Unsuitable as refusal:
        return str(refusal)
