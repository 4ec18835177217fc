"""What becomes of a problem's sums before they are stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.problem.activations import Activation
from tilewright.problem.tensor import Tensor


class NormGradient(NamedTuple):
    """The norm for whose backward pass the output is the gradient. The terms are (sets or 1, groups or channels)."""

    mean: Tensor
    rstd: Tensor
    weight: Tensor | None
    bias: Tensor | None
    derivative: Activation | None

    @property
    def terms(self) -> list[Tensor]:
        return [each for each in self if isinstance(each, Tensor)]


class EpilogueSpec(NamedTuple):
    """`activation(alpha * (sum + shift) + bias + beta * residual)`. With no field set, the sums are stored as they are.

    A tensor with no dimension stands for a number that is passed by value, and one with a single dimension has a value
    for each filter. The residual has the output's shape, and the terms are the activation's. There may be two further
    results: the activation's argument, and the stored outputs' `moments`, as (sets, filters, MOMENTS) with one set for
    each sample or one for all. A call passes the fields in this order.

    With a `norm`, the residual is that norm's input, and is not added. `moments` then start with its two backward sums.
    """

    bias: Tensor | None = None
    alpha: Tensor | None = None
    beta: Tensor | None = None
    residual: Tensor | None = None
    shift: Tensor | None = None
    term_0: Tensor | None = None
    term_1: Tensor | None = None
    term_2: Tensor | None = None
    preactivation: Tensor | None = None
    moments: Tensor | None = None
    activation: Activation | None = None
    norm: NormGradient | None = None

    @property
    def numbers(self) -> list[Tensor]:
        return [each for each in self if isinstance(each, Tensor) and not each.shape]

    @property
    def arrays(self) -> list[Tensor]:
        """Those that are read, but for a norm's."""
        return [each for each in self if isinstance(each, Tensor) and each.shape and each not in self.results]

    @property
    def results(self) -> list[Tensor]:
        return [each for each in (self.preactivation, self.moments) if each]

    @property
    def terms(self) -> list[Tensor]:
        return [each for each in (self.term_0, self.term_1, self.term_2) if each]

    @property
    def images(self) -> dict[str, Tensor]:
        """The tensors that have the output's shape, by their fields."""
        return {name: each for name in ("residual", "preactivation") if (each := getattr(self, name))}

    @property
    def sums_channels(self) -> bool:
        return self.activation is not None and self.activation.sums_channels

    @property
    def has_two_stages(self) -> bool:
        """Whether the activation must wait for its argument to be stored, or to be known for all the channels."""
        return self.preactivation is not None or self.sums_channels

    @property
    def filter_terms(self) -> list[Tensor]:
        """The arrays with a value for each filter, in the order in which they are applied."""
        return [each for each in reversed(self.arrays) if len(each.shape) == 1]

    def with_filter_terms(self, view: Callable[[Tensor], Tensor]) -> EpilogueSpec:
        viewed: dict[str, Any] = {each.name: view(each) for each in self.filter_terms}
        return self._replace(**viewed)

    def with_images(self, view: Callable[[Tensor], Tensor]) -> EpilogueSpec:
        viewed: dict[str, Any] = {name: view(each) for name, each in self.images.items()}
        return self._replace(**viewed) if viewed else self

    def tuning_key(self) -> dict[str, Any]:
        """What a stored winner depends on. Stored files are named by it, so a new entry is left out where unused."""
        # Every field is unpacked, so that a new one cannot be overlooked. No beta, shift or term changes the winner.
        bias, alpha, _beta, residual, _shift, _, _, _, preactivation, moments, activation, norm = self
        optional = {
            "residual": residual and [residual.dtype, residual.strides, residual.alignment_bytes, residual.batch],
            "alpha": alpha is not None,
            "preactivation": preactivation is not None,
            "moments": moments and moments.shape[0],
            "norm": norm and [name for name, *_ in (norm.derivative.steps if norm.derivative else [("plain",)])],
            "activation": activation and [name for name, *_ in activation.steps],
        }
        return {name: value for name, value in optional.items() if value} | {"bias": bias is not None}


NO_EPILOGUE = EpilogueSpec()
