"""A norm's launches, and the one piece of scratch that they share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilewright.kernels.core.signature import launch_of
from tilewright.kernels.norms import backward, forward
from tilewright.kernels.norms.layout import Grid, Layout, layout_for
from tilewright.lang import Launch
from tilewright.problem import VECTOR_BYTES, Tensor, round_up, row_major
from tilewright.problem.norm import IMAGES, MOMENTS, RUNNING, SUMS, Norm
from tilewright.targets import Chip

SCRATCH = "norm_scratch"

# More parts than this are merged by a whole block.
MOST_WARP_PARTS = 256


def _dense(tensor: Tensor, *shape: int, offset: int = 0) -> Tensor:
    """Part of a dense tensor, in another shape."""
    return replace(Tensor.dense(tensor.name, tensor.dtype, shape, row_major(len(shape))), offset=tensor.offset + offset)


def by_element(terms: Tensor) -> Tensor:
    """Terms are read one at a time, so their alignment need not be compiled in."""
    return replace(terms, alignment_bytes=terms.itemsize)


def _as_row(vector: Tensor) -> Tensor:
    return by_element(vector.with_axes((1, 0), *vector.axes))


def walking(kernel: Any, layout: Layout, grid: Grid, images: dict[str, Tensor], chip: Chip, **others: Any) -> Launch:
    views = {name: layout.view(each) for name, each in images.items()}
    return launch_of(kernel, chip, kind=layout.kind, **grid._asdict(), **views, **others)


def by_group(parts: Tensor, groups: int) -> Tensor:
    """Dense parts, in which each group's lie together, as (groups, parts, fields)."""
    fields = parts.shape[-1]
    return _dense(parts, groups, parts.size // (groups * fields), fields)


def merging(kernel: Any, parts: Tensor, chip: Chip, **others: Tensor) -> Launch:
    return launch_of(kernel, chip, is_long=parts.shape[1] > MOST_WARP_PARTS, parts=parts, **others)


@dataclass(frozen=True)
class NormPlan:
    """The scratch has the parts, and then a pair of fp32 values for each group of each set."""

    problem: Norm
    chip: Chip

    kernel = "norm"

    def _named(self, *names: str) -> dict[str, Tensor]:
        return {name: tensor for name in names if (tensor := self.problem.tensors.get(name))}

    @cached_property
    def _layout(self) -> Layout:
        return layout_for([*self._named(*IMAGES).values()], self.problem.across_samples, self.chip)

    @cached_property
    def _parts(self) -> Tensor:
        fields = SUMS if self.problem.is_backward else MOMENTS
        parts = self._layout.parts(SCRATCH, self.problem.input, self.problem.across_samples, fields)
        return _dense(parts, 0) if self._named("moments") else parts

    @property
    def _groups(self) -> int:
        """Of all the sets."""
        return self.problem.sets * self.problem.groups

    @property
    def _pair(self) -> list[Tensor]:
        offsets = self._parts.size, self._parts.size + self._groups
        return [by_element(_dense(self._parts, self._groups, offset=each)) for each in offsets]

    @property
    def _saves_rounded(self) -> bool:
        """Whether the statistics that it returns are not in fp32, which it needs itself."""
        return "mean" not in self.problem.tensors or self.problem.tensors["mean"].dtype != "float32"

    @property
    def _needs_scratch(self) -> bool:
        if self.problem.is_frozen:
            return bool(self._named("weight_gradient", "bias_gradient"))
        return self._parts.size > 0 or self._saves_rounded or self.problem.is_backward

    @cached_property
    def workspace(self) -> list[Tensor]:
        size_bytes = round_up(self._parts.bytes + sum(each.bytes for each in self._pair), VECTOR_BYTES)
        return [Tensor(SCRATCH, "uint8", (size_bytes,), (1,))] if self._needs_scratch else []

    @property
    def arrays(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return self.problem.inputs, [*self.problem.results, *self.workspace]

    def _by_set(self, values: Tensor) -> Tensor:
        return by_element(_dense(values, self.problem.sets, self.problem.groups))

    def _terms(self, statistics: dict[str, Tensor]) -> dict[str, Tensor]:
        """The `Operands` of terms.py, with this mean and rstd unless the norm is frozen."""
        terms = {name: _as_row(each) for name, each in self._named("weight", "bias").items()}
        if not self.problem.is_frozen:
            return terms | {name: self._by_set(statistics[name]) for name in ("mean", "rstd")}
        mean, variance = map(_as_row, self._named(*RUNNING).values())
        return terms | self._named("eps") | {"mean": mean, "variance": variance}

    def _summing(self) -> Launch:
        kernel: Any = forward.norm_moments
        images, others = self._named("input"), {}
        if self.problem.is_backward:
            kernel, images = backward.norm_sums, self._named("input", "gradient", "residual", "residual_gradient")
            others = self._terms(self.problem.tensors) | {"derivative": self.problem.activation}
        return walking(kernel, self._layout, self._layout.summing, images, self.chip, parts=self._parts, **others)

    def _terms_to_fill(self) -> dict[str, Tensor]:
        if not (terms := self.problem.tensors.get("terms")):
            return {}
        *first, channels = terms.shape
        groups = self.problem.groups
        return self._named("weight", "bias") | {"terms": _dense(terms, *first, groups, channels // groups)}

    def _forward(self) -> Iterator[Launch]:
        problem, layout, chip = self.problem, self._layout, self.chip
        results = {name: by_element(_dense(each, self._groups)) for name, each in self._named("mean", "rstd").items()}
        saved = {f"saved_{name}": each for name, each in results.items()}
        if not problem.is_frozen:
            if self._saves_rounded:
                results = dict(zip(("mean", "rstd"), self._pair, strict=True)) | saved
            if not (parts := problem.tensors.get("moments")):
                parts = self._parts
                yield self._summing()
            running = self._named("eps", "momentum", *RUNNING, *(f"new_{name}" for name in RUNNING))
            others = {name: by_element(each) for name, each in (running | self._terms_to_fill()).items()} | results
            yield merging(forward.norm_statistics, by_group(parts, self._groups), chip, **others)
        if "output" not in problem.tensors:
            return
        others = self._terms(results) | (saved if problem.is_frozen else {})
        images = self._named("input", "output", "residual")
        yield walking(
            forward.normalise, layout, layout.streaming, images, chip, activation=problem.activation, **others
        )

    def _merging_sums(self) -> Launch:
        sets, groups, channels = self.problem.sets, self.problem.groups, self.problem.input.shape[1]
        if moments := self.problem.tensors.get("moments"):
            parts = _dense(moments, sets, channels, 1, MOMENTS)
        else:
            parts = _dense(self._parts, sets, channels, self._parts.size // (sets * channels * SUMS), SUMS)
        return launch_of(
            backward.merge_sums,
            self.chip,
            is_long=parts.shape[2] * max(sets, channels // groups) > MOST_WARP_PARTS,
            parts=parts,
            group_sums=by_element(_dense(self._pair[0], SUMS, sets, groups)),
            **{name: _as_row(each) for name, each in self._named("weight").items()},
            **{name: by_element(each) for name, each in self._named("weight_gradient", "bias_gradient").items()},
        )

    def _backward(self) -> Iterator[Launch]:
        problem, layout, chip = self.problem, self._layout, self.chip
        others = self._terms(problem.tensors) | {"derivative": problem.activation}
        if self._needs_scratch:
            if not self._named("moments"):
                yield self._summing()
            yield self._merging_sums()
        images = self._named("input", "gradient", "input_gradient")
        if stored := problem.tensors.get("residual_gradient"):
            images["gradient"], others["derivative"] = stored, None
        if not problem.is_frozen:
            others |= zip(("plain_sums", "weighted_sums"), map(self._by_set, self._pair), strict=True)
        if "input_gradient" in images:
            yield walking(backward.norm_input_gradient, layout, layout.streaming, images, chip, **others)

    def _own_moments(self, moments: Tensor) -> list[Launch]:
        parts = by_group(self._parts, channels := moments.size // MOMENTS)
        merge = backward.merge_channel_sums if self.problem.is_backward else forward.merge_moments
        return [self._summing(), merging(merge, parts, self.chip, moments=_dense(moments, channels, MOMENTS))]

    @cached_property
    def launches(self) -> list[Launch]:
        if moments := self.problem.tensors.get("own_moments"):
            return self._own_moments(moments)
        return [*self._backward()] if self.problem.is_backward else [*self._forward()]
