"""A module's parameters and buffers taken from a checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...artifacts.errors import Error
from ..checkpoint import Checkpoint

Module = TypeVar("Module", bound=nn.Module)
_NAMES = WeakIdKeyDictionary()  # in the checkpoint, of each tensor that was loaded
_UNPLACED: ContextVar[set[str]] = ContextVar("_UNPLACED")


@contextmanager
def noting_unplaced() -> Iterator[set[str]]:
    """The names of the tensors that are loaded meanwhile, and that are then part of no module which is built."""
    token = _UNPLACED.set(set())
    try:
        yield _UNPLACED.get()
    finally:
        _UNPLACED.reset(token)


def note_used(tensors: Iterable[Tensor]) -> None:
    _UNPLACED.get(set()).difference_update(name for tensor in tensors for name in _NAMES.get(tensor, ()))


def load(module: Module, checkpoint: Checkpoint, prefix: str = "") -> Module:
    """Fill in the module's state dict from the tensors under `prefix`, each at the module's shape, and return it.

    A tensor that the module has under several names may be stored under any of them. Its buffers of integers, which
    are counters and masks, stay as the module made them unless they are stored.
    """
    prefix = f"{prefix.removesuffix('.')}." if prefix else ""
    tensors = module.state_dict(prefix=prefix, keep_vars=True)
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        aliases[id(tensor)].append(name)
    for names in aliases.values():
        own = tensors[names[0]]
        stored = [name for name in names if checkpoint.has(name)]
        if not stored and not own.is_floating_point():
            continue
        take = checkpoint.take if own.is_floating_point() else checkpoint.take_integers
        first, *copies = (take(name, *own.shape) for name in stored or names[:1])
        if not all(first.is_meta or torch.equal(first, copy) for copy in copies):
            raise Error(
                f"{type(module).__name__} ties {' to '.join(stored)}, and they differ in {checkpoint.name}. Untie them."
            )
        taken = first.to(torch.float32 if own.is_floating_point() else own.dtype, copy=True)
        tensors |= dict.fromkeys(
            names, nn.Parameter(taken, own.requires_grad) if isinstance(own, nn.Parameter) else taken
        )
        if stored and own.is_floating_point():
            _NAMES[tensors[names[0]]] = stored
            _UNPLACED.get(set()).update(stored)
    module.load_state_dict({name.removeprefix(prefix): tensor for name, tensor in tensors.items()}, assign=True)
    return module
