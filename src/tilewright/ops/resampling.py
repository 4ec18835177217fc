"""A layer whose input is first upsampled or unshuffled, as another layer on the input as it is.

The array's own library rearranges the weight, so autograd and tracers follow that by themselves.
"""

from __future__ import annotations

from typing import Any

from tilewright.ops.describe import OPERATIONS, checks, images, window
from tilewright.ops.op_call import OpCall
from tilewright.ops.operation import OpKind
from tilewright.ops.request import Request
from tilewright.problem import Ints
from tilewright.runtime import dlpack
from tilewright.runtime.arrays import ArrayKind


def _summed_taps(kind: ArrayKind, weight: Any, factors: Ints, groups: int) -> Any:
    """A transposed layer's weight, with adjacent channels. The taps that see copies of one input are added in fp32."""
    # The reshapes give the weight's gradient the layout that PyTorch would.
    library, weight = kind.library, weight.reshape(-1).reshape(weight.shape)
    summed = library.flip(library.moveaxis(kind.converted(weight, "float32"), 1, -1), tuple(range(1, weight.ndim - 1)))
    for axis, factor in enumerate(factors, 1):
        zero = library.zeros_like(summed[(slice(None),) * axis + (slice(1),)])
        shifted = [[*[zero] * lead, summed, *[zero] * (factor - 1 - lead)] for lead in range(factor)]
        first, *others = (library.concatenate(each, axis) for each in shifted)
        summed = sum(others, first)
    filters, *taps, channels = summed.shape
    by_group = library.moveaxis(summed.reshape(groups, filters // groups, *taps, channels), 0, -2)
    rows = by_group.reshape(-1).reshape(filters // groups, *taps, groups * channels)
    return library.moveaxis(kind.converted(rows, checks.dtype_name(weight.dtype)), -1, 0)


def _checked(name: str, request: Request, ones: tuple[str, ...]) -> tuple[OpCall, list[Any], Any, ArrayKind]:
    """The options that are among the `ones` must be 1."""
    op_call, (input, weight, *others), out = OpCall.of(request)
    weight = weight.full_tensor() if hasattr(weight, "device_mesh") else weight
    options, rank, (weight, kind) = op_call.options, op_call.operation.rank, dlpack.with_kind("weight", weight)
    if options["padding_mode"] != "zeros" or options["in_layout"]:
        raise ValueError(f"{name} takes only zeros as padding, and no in_layout")
    for option in ones:
        if max(window.integers(option, options[option], rank, least=1)) > 1:
            raise ValueError(f"{name} needs a {option} of 1, not {options[option]!r}")
    images.check_dimensions(rank, "input", tuple(dlpack.with_kind("input", input)[0].shape))
    images.check_weight(rank, tuple(weight.shape), checks.integer("groups", options["groups"], least=1))
    return op_call, [input, weight, *others], out, kind


def upsampled(request: Request, given: Any) -> Request:
    """Nearest upsampling and a layer, as one transposed layer. The weight goes along for sums that are not finite."""
    op_call, (input, weight, *others), out, kind = _checked("upsample", request, ("stride", "dilation"))
    options, rank = op_call.options, op_call.operation.rank
    checks.dtype("a weight with upsample", checks.dtype_name(weight.dtype), checks.FLOATS)
    has_prologue = options["in_activation"] or any(name.startswith("in_") for name in op_call.further)
    if has_prologue or options["statistics"] or options["shuffle"] != 1:
        raise ValueError("upsample takes no prologue, statistics or shuffle")
    factors, taps = window.integers("upsample", given, rank, least=1), tuple(weight.shape[2:])
    shape = *input.shape[:-rank], *(size * factor for size, factor in zip(input.shape[-rank:], factors, strict=True))
    pads = window.resolve(shape, tuple(weight.shape), 1, options["padding"], 1, "zeros")[1]
    cropped = tuple((count - 1 - before, count - 1 - after) for count, (before, after) in zip(taps, pads, strict=True))
    if min(map(min, cropped)) < 0:
        raise ValueError(f"upsample needs padding that is narrower than the filter's {taps}, not {pads}")
    further = {**op_call.further, "unsummed": weight}
    transposed = op_call._replace(operation=OPERATIONS[OpKind.TRANSPOSED.named(rank)], further=further)
    summed = _summed_taps(kind, weight, factors, options["groups"])
    return transposed.with_options(stride=factors, padding=cropped, output_padding=0).request(
        [input, summed, *others], out
    )


def unshuffled(request: Request, given: Any) -> Request:
    """`pixel_unshuffle` and a layer, as one layer with a wider filter and stride."""
    op_call, (input, weight, *others), out, kind = _checked("unshuffle", request, ("dilation",))
    options, factor = op_call.options, checks.integer("unshuffle", given, least=1)
    if op_call.operation.rank != 2:
        raise ValueError("unshuffle needs a convolution in two dimensions")
    (*outer, height, width), (filters, channels, rows, columns) = input.shape, weight.shape
    if height % factor or width % factor or channels % factor**2:
        shapes = f"input of shape {tuple(input.shape)} and weight of shape {tuple(weight.shape)}"
        raise ValueError(f"unshuffle={factor} must divide the image's sides, and its square the channels, of {shapes}")
    shape = *outer, height // factor, width // factor
    strides, pads, *_ = window.resolve(shape, tuple(weight.shape), options["stride"], options["padding"], 1, "zeros")
    squares = weight.reshape(filters, channels // factor**2, factor, factor, rows, columns)
    wide = kind.library.moveaxis(squares, (2, 3), (3, 5)).reshape(*squares.shape[:2], rows * factor, columns * factor)
    sliding = {
        "stride": tuple(each * factor for each in strides),
        "padding": tuple((before * factor, after * factor) for before, after in pads),
    }
    return op_call.with_options(**sliding).request([input, wide, *others], out)
