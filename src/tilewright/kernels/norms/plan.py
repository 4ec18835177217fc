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
from tilewright.problem import Ints, Tensor, round_up, row_major
from tilewright.problem.norm import Norm
from tilewright.targets import Chip

SCRATCH = "norm_scratch"

IMAGES = "input", "output", "residual", "gradient", "input_gradient", "residual_gradient"
_RUNNING = "momentum", "running_mean", "running_variance", "new_running_mean", "new_running_variance"

# More parts than this are merged by a whole block.
MOST_WARP_PARTS = 256


def _dense(tensor: Tensor, *shape: int, offset: int = 0) -> Tensor:
    """Part of a dense tensor, in another shape."""
    return replace(Tensor.dense(tensor.name, tensor.dtype, shape, row_major(len(shape))), offset=tensor.offset + offset)


def _by_element(terms: Tensor) -> Tensor:
    """Terms are read one at a time, so their alignment need not be compiled in."""
    return replace(terms, alignment_bytes=terms.itemsize)


def _as_row(vector: Tensor) -> Tensor:
    return _by_element(vector.with_axes((1, 0), *vector.axes))


@dataclass(frozen=True)
class NormPlan:
    """The scratch has the parts, and then two fp32 values for each group of each set."""

    problem: Norm
    chip: Chip

    kernel = "norm"

    def _named(self, *names: str) -> dict[str, Tensor]:
        return {name: tensor for name in names if (tensor := self.problem.tensors.get(name))}

    @cached_property
    def layout(self) -> Layout:
        return layout_for([*self._named(*IMAGES).values()], self.problem.across_samples, self.chip)

    @cached_property
    def _parts(self) -> Tensor:
        fields = backward.SUMS if self.problem.is_backward else forward.MOMENTS
        return self.layout.parts(SCRATCH, self.problem.input, self.problem.across_samples, fields)

    @property
    def _statistics_shape(self) -> Ints:
        return self.problem.sets, self.problem.groups

    def _scratch_pair(self) -> list[Tensor]:
        count = self.problem.sets * self.problem.groups
        return [_dense(self._parts, count, offset=self._parts.size + each * count) for each in range(2)]

    @property
    def _has_sums(self) -> bool:
        return not self.problem.is_frozen or bool(self._named("weight_gradient", "bias_gradient"))

    @cached_property
    def workspace(self) -> list[Tensor]:
        size_bytes = round_up(self._parts.bytes + sum(each.bytes for each in self._scratch_pair()), 16)
        return [Tensor(SCRATCH, "uint8", (size_bytes,), (1,))] if self._has_sums else []

    @property
    def arrays(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return self.problem.inputs, [*self.problem.results, *self.workspace]

    def _terms(self, statistics: Sequence[Tensor]) -> dict[str, Tensor]:
        """The `Operands` of `terms.py`, with this mean and rstd unless the norm is frozen."""
        terms = {name: _as_row(each) for name, each in self._named("weight", "bias").items()}
        if self.problem.is_frozen:
            mean, variance = map(_as_row, self._named("running_mean", "running_variance").values())
            return terms | self._named("eps") | {"mean": mean, "variance": variance}
        mean, rstd = (_by_element(_dense(each, *self._statistics_shape)) for each in statistics)
        return terms | {"mean": mean, "rstd": rstd}

    def _walk(self, kernel: Any, grid: Grid, images: dict[str, Tensor], **others: Any) -> Launch:
        views = {name: self.layout.view(each) for name, each in images.items()}
        return launch_of(kernel, self.chip, kind=self.layout.kind, **grid._asdict(), **views, **others)

    def _forward(self) -> Iterator[Launch]:
        problem, count = self.problem, self.problem.sets * self.problem.groups
        results = {name: _by_element(_dense(each, count)) for name, each in self._named("mean", "rstd").items()}
        saved = {f"saved_{name}": each for name, each in results.items()}
        if not problem.is_frozen:
            if not results or results["mean"].dtype != "float32":
                results = dict(zip(("mean", "rstd"), map(_by_element, self._scratch_pair()), strict=True)) | saved
            parts, saved = _dense(self._parts, count, self._parts.size // count // forward.MOMENTS, forward.MOMENTS), {}
            running = {name: _by_element(each) for name, each in self._named(*_RUNNING).items()}
            yield self._walk(forward.norm_moments, self.layout.summing, self._named("input"), parts=self._parts)
            merging = self._named("eps") | results | running
            yield launch_of(
                forward.merge_moments, self.chip, is_long=parts.shape[1] > MOST_WARP_PARTS, parts=parts, **merging
            )
        images, terms = self._named("input", "output", "residual"), self._terms([*results.values()][:2])
        yield self._walk(
            forward.normalise, self.layout.streaming, images, activation=problem.activation, **terms, **saved
        )

    def _merging_sums(self) -> Launch:
        (sets, groups), channels = self._statistics_shape, self.problem.input.shape[1]
        each_parts = self._parts.size // (sets * channels * backward.SUMS)
        results = self._named("weight_gradient", "bias_gradient")
        return launch_of(
            backward.merge_sums,
            self.chip,
            is_long=each_parts * max(sets, channels // groups) > MOST_WARP_PARTS,
            parts=_dense(self._parts, sets, channels, each_parts, backward.SUMS),
            group_sums=_by_element(_dense(self._scratch_pair()[0], backward.SUMS, sets, groups)),
            **{name: _as_row(each) for name, each in self._named("weight").items()},
            **{name: _by_element(each) for name, each in results.items()},
        )

    def _backward(self) -> Iterator[Launch]:
        derivative, terms = self.problem.activation, self._terms([*self._named("mean", "rstd").values()])
        if self._has_sums:
            images = self._named("input", "gradient", "residual", "residual_gradient")
            yield self._walk(
                backward.norm_sums, self.layout.summing, images, derivative=derivative, parts=self._parts, **terms
            )
            yield self._merging_sums()
        images = self._named("input", "gradient", "input_gradient")
        if stored := self.problem.tensors.get("residual_gradient"):
            images["gradient"], derivative = stored, None
        if not self.problem.is_frozen:
            sums = (_by_element(_dense(each, *self._statistics_shape)) for each in self._scratch_pair())
            terms |= zip(("plain_sums", "weighted_sums"), sums, strict=True)
        if "input_gradient" in images:
            yield self._walk(
                backward.norm_input_gradient, self.layout.streaming, images, derivative=derivative, **terms
            )

    @cached_property
    def launches(self) -> list[Launch]:
        return [*self._backward()] if self.problem.is_backward else [*self._forward()]
