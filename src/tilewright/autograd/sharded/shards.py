"""How an image lies across a mesh, and this rank's part of each tensor that goes with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tilewright.problem import Tensor, ceil_div, channels_last, row_major


def chunks(size: int, ranks: int) -> list[range]:
    """Each rank's indices, as DTensor deals them out. The last may be short, or empty."""
    length = ceil_div(size, ranks)
    return [range(min(rank * length, size), min((rank + 1) * length, size)) for rank in range(ranks)]


def is_channels_last(image: Any) -> bool:
    return bool(image.stride(1) == 1 and image.shape[1] > 1)


def laid_out(image: Any, last: bool) -> Any:
    return image.movedim(1, -1).contiguous().movedim(-1, 1) if last else image.contiguous()


def waited(tensor: Any) -> Any:
    return tensor.wait() if isinstance(tensor, collectives.AsyncCollectiveTensor) else tensor


def refuse_idle_ranks(tensors: Sequence[Any]) -> None:
    """A compiler would drop such a rank's backward exchange, or run it early, and the others would wait for ever."""
    needs_gradient = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    if needs_gradient and is_fake(tensors[0].to_local()):
        raise NotImplementedError(
            f"compiled gradients need work for every rank, which an image of {tuple(tensors[0].shape)} lacks"
        )


class Shards:
    """The sharding of an image of (N, C, ...). Shards of its channels, or along a second spatial axis, are gathered.

    One dimension of the mesh, `across`, may split the spatial `axis`.
    """

    def __init__(self, image: Any) -> None:
        self.mesh = image.device_mesh
        self.axes: list[int | None] = []
        for each in image.placements:
            axis = each.dim % image.dim() if type(each) is Shard else None
            is_kept = axis == 0 or (axis is not None and axis > 1 and not any(self.axes))
            self.axes.append(axis if is_kept else None)
        self.axis: Any = next(filter(None, self.axes), None)
        self.across = self.axes.index(self.axis) if self.axis else None

    def local(self, tensor: Any, axes: Sequence[int] = ()) -> Any:
        """This rank's part of a tensor whose dimensions line up with these `axes` of the image.

        A plain tensor is taken to be the same on all ranks. Where ranks share values, their gradients are added up.
        """
        dims = {axis: dim for dim, axis in enumerate(axes)}
        if not isinstance(tensor, DTensor):
            if dims.keys().isdisjoint(self.axes) and not (tensor.requires_grad and torch.is_grad_enabled()):
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in self.axes]
        summed = [
            each if axis is None or axis in dims else Partial()
            for each, axis in zip(placements, self.axes, strict=True)
        ]
        tensor = tensor if torch.is_grad_enabled() else tensor.detach()
        return waited(tensor.redistribute(self.mesh, placements).to_local(grad_placements=summed))

    def local_image(self, image: Any) -> Any:
        return self.local(image, range(image.dim()))

    def whole(self, local: Any, shape: Sequence[int]) -> Any:
        """The image of this shape, of which that is this rank's part."""
        order = (channels_last if is_channels_last(local) else row_major)(len(shape))
        strides = Tensor.dense("image", "uint8", tuple(shape), order).strides
        placements = [Replicate() if axis is None else Shard(axis) for axis in self.axes]
        return DTensor.from_local(
            local, self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides
        )
