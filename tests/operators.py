"""An operator from outside PyTorch, for graphs that the backend rewrites."""

import torch


@torch.library.custom_op("tests::in_memory_order", mutates_args=(), tags=(torch.Tag.needs_fixed_stride_order,))
def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Reads a dense tensor's memory from start to end, as a CUDA extension would."""
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape).clone()


in_memory_order.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
in_memory_order.register_autograd(
    lambda context, gradient: in_memory_order((gradient * context.saved_tensors[0].sign()).contiguous()),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
