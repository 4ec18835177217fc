"""A snapshot of PyTorch's state: every module, optimizer, scheduler and gradient scaler, and the random generators."""

from __future__ import annotations

import gc
import sys
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tilewright.runtime.arrays import PyTorch
from tilewright.snapshot import Snapshot

# An object of a class with either pair of methods has state that steps change. The second is a diffusion scheduler's.
_STATEFUL_METHODS = ("state_dict", "load_state_dict"), ("step", "set_timesteps")

_kind = PyTorch()


def _is_stateful(kind: type) -> bool:
    return any(all(any(name in vars(base) for base in kind.__mro__) for name in pair) for pair in _STATEFUL_METHODS)


def _live_objects() -> list[Any]:
    """The objects that the collector lists, and those hidden by `gc.freeze` that they or a global reach."""
    listed = gc.get_objects()
    # Any freeze takes in the table of modules, which is older than the program. `gc.get_freeze_count` cannot tell:
    # Python 3.12 counts its own immortal objects there.
    if any(each is sys.modules for each in listed):
        return listed
    # To thaw the heap and freeze it again would keep every newer cycle for ever.
    found: dict[int, Any] = {}
    reached = [sys.modules, *listed]
    while new := {id(each): each for each in filter(gc.is_tracked, reached) if id(each) not in found}:
        found |= new
        reached = gc.get_referents(*new.values())
    return list(found.values())


def _own_tensors(module: Any) -> list[Any]:
    tables = (vars(module).get(name, {}) for name in ("_parameters", "_buffers"))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _rebind(tensor: Any, old: Any) -> None:
    if _place(tensor) != _place(old):
        tensor.data = old


def _bytes(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _refill(storage: Any, span: slice, old: Any) -> None:
    # Sharded training frees some storages by itself, and memory that was never written may be read-only.
    if span.stop <= storage.nbytes() and not torch.equal((memory := _bytes(storage)[span]).cpu(), old):
        memory.copy_(old)


def _put_gradient(tensor: Any, gradient: Any, required: bool) -> None:
    if tensor.grad_fn is not None and not tensor._is_view():
        tensor.detach_()
    if tensor.is_leaf and tensor.requires_grad != required:
        tensor.requires_grad_(required)
    if tensor.is_leaf and tensor.grad is not gradient:
        tensor.grad = gradient


class TorchSnapshot(Snapshot):
    """A function may reach a model through anything, so this keeps every one in the process.

    Tensors are copied to the host at once: neither compiled code nor a kernel of the user's announces its writes.
    """

    def __init__(self) -> None:
        self._spans: set[tuple[int, int, int]] = set()
        self._stateful: set[type] = set()
        super().__init__()
        alive = _live_objects()
        self._stateful = set(filter(_is_stateful, set(map(type, alive))))
        stateful = [each for each in alive if type(each) in self._stateful]
        # Autocast keeps its copies of the weights for as long as its block is open.
        self.callback(torch.clear_autocast_cache)
        self.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        for module in (each for each in stateful if issubclass(type(each), torch.nn.Module)):
            self._set_apart(module)
        self.keep(stateful)

    def _set_apart(self, module: Any) -> None:
        """Settles what cannot be put back of a module."""
        tensors = _own_tensors(module)
        if any(map(is_lazy, tensors)):
            for each in (module, *tensors):
                self.leave(each)
        elif vars(module).get("_is_fsdp_managed_module"):
            # FSDP swaps and rebinds the weights, and keeps its own record of that. Only the values are the program's.
            self.leave(module)
            for tensor in tensors:
                self.leave(tensor)
                self.keep(self._keep_gradient(tensor))
                self._keep_values(getattr(tensor, "_local_tensor", tensor))

    def _is_object(self, value: Any) -> bool:
        is_kept_anyway = issubclass(type(value), torch.nn.Module | torch.optim.Optimizer | torch.Tensor)
        return not is_kept_anyway and (type(value) in self._stateful or super()._is_object(value))

    def _keep_one(self, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return [] if is_lazy(value) else self._keep_tensor(value)
        if issubclass(kind, torch.nn.Module):
            # A scripted module's tables are no dicts.
            return self._keep_attributes(value) + _own_tensors(value)
        if issubclass(kind, torch.optim.Optimizer):
            return self._keep_attributes(value)
        if issubclass(kind, torch.Generator):
            self.callback(value.set_state, value.get_state())
        return super()._keep_one(value)

    def _keep_tensor(self, tensor: Any) -> list[Any]:
        """A subclass that wraps other tensors, as a distributed one does, has those as attributes."""
        held = self._keep_gradient(tensor) + self._keep_attributes(tensor)
        if tensor.is_sparse or tensor.is_sparse_csr:
            self.callback(torch.no_grad()(tensor.copy_), tensor.detach().clone())
        elif self._keep_values(tensor):
            self.callback(_rebind, tensor, tensor.detach())
        return held

    def _keep_gradient(self, tensor: Any) -> list[Any]:
        if not tensor.is_leaf:
            return []
        self.callback(_put_gradient, tensor, tensor.grad, tensor.requires_grad)
        return [tensor.grad]

    def _keep_values(self, tensor: Any) -> bool:
        """Says whether the tensor is plain memory."""
        if torch._subclasses.fake_tensor.is_fake(tensor) or not _kind.is_plain(tensor):
            return False
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, storage = tensor.storage_offset() * tensor.itemsize, tensor.untyped_storage()
        span = slice(start, start + (reach + 1) * tensor.itemsize)
        if tensor.numel() and (key := (storage._cdata, span.start, span.stop)) not in self._spans:
            self._spans.add(key)
            self.callback(_refill, storage, span, _bytes(storage)[span].to("cpu", copy=True))
        return True
