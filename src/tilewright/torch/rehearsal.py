"""Runs a function for what it calls, and then puts back what it changed: modules' weights, buffers and attributes,
gradients, optimizers' state, its own arguments and PyTorch's random state."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values: Iterable[Any]) -> dict[int, Any]:
    """By identity. A distributed tensor's is that of its own shard."""
    tensors = (getattr(value, "_local_tensor", value) for value in values if isinstance(value, torch.Tensor))
    plain = (each for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (each.untyped_storage() for each in plain if each.layout == torch.strided and not each.is_meta)
    return {storage._cdata: storage for storage in storages}


class _CopyOnWrite(TorchDispatchMode):
    """Weights are large and seldom written, so each is copied only before the first write to it."""

    supports_higher_order_operators = True

    def __init__(self, watched: Iterable[Any]) -> None:
        super().__init__()
        self._watched = _storages(watched)
        self._copies: list[tuple[Any, Any]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def keep(self, values: Iterable[Any]) -> None:
        for key in _storages(values):
            if (storage := self._watched.pop(key, None)) is not None:
                self._copies.append((storage, storage.clone()))

    def restore(self) -> None:
        for storage, copy in self._copies:
            # Sharded training frees and refills some storages by itself.
            if storage.nbytes() == copy.nbytes():
                storage.copy_(copy)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        for index, formal in enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ()):
            if formal.is_write:
                self.keep(tree_leaves(arguments[index] if index < len(arguments) else keywords.get(formal.name)))
        return operator(*arguments, **keywords)


def _alive(*classes: type) -> list[list[Any]]:
    """A function may reach a model through anything, so every one in the process is looked at."""
    found = [each for each in gc.get_objects() if issubclass(type(each), classes)]
    return [[each for each in found if isinstance(each, wanted)] for wanted in classes]


def _refill(entries: dict[Any, Any], old: dict[Any, Any]) -> None:
    """Without emptying it, since another thread may be reading it."""
    for key in entries.keys() - old.keys():
        del entries[key]
    entries.update(old)


@contextmanager
def rehearsal(arguments: Any) -> Iterator[None]:
    given, (modules, optimizers) = tree_leaves(arguments), _alive(torch.nn.Module, torch.optim.Optimizer)
    # A module may keep a buffer's size, or a result, in a plain attribute.
    attributes = [vars(module) for module in modules]
    buffers = [each.get("_buffers", {}) for each in attributes]
    buffer_values = [value for each in buffers for value in each.values()]
    states = [table for each in optimizers for table in (each.state, *each.state.values(), *each.param_groups)]
    weights = [value for each in attributes for value in each.get("_parameters", {}).values()]
    tensors = [each for each in tree_leaves([given, weights, buffer_values, states]) if isinstance(each, torch.Tensor)]
    gradients = [(each, each.grad) for each in tensors if each.is_leaf and each.requires_grad]

    writes = _CopyOnWrite([*tensors, *(gradient for _, gradient in gradients)])
    # Neither batch norm nor compiled code announces its writes.
    writes.keep(buffer_values)
    with ExitStack() as undo:
        undo.callback(writes.restore)
        # A scripted module's tables are no dicts, and cannot change.
        for table in (each for each in (*attributes, *buffers, *states) if isinstance(each, dict)):
            undo.callback(_refill, table, dict(table))
        for tensor, gradient in gradients:
            undo.callback(setattr, tensor, "grad", gradient)
        for generator in (each for each in given if isinstance(each, torch.Generator)):
            undo.callback(generator.set_state, generator.get_state())
        undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        # This keeps a backward pass on our own thread, whose calls are the ones that are listed.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        with writes:
            yield
