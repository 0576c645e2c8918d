"""IEEE float32 while any model runs, whatever the host application has set.

torch's precision flags belong to the process, and not to a thread. So the first model to need a flag changes it, and
the last one to leave puts the application's value back.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch


class _Backend(Protocol):
    fp32_precision: str


class _Flag:
    def __init__(self, library: object, operation: str) -> None:
        self._backend: _Backend = getattr(library, operation)
        self._lock = threading.RLock()
        self._holders: set[object] = set()
        self._replaced: str | None = None

    @contextmanager
    def ieee(self) -> Iterator[None]:
        holder = object()
        try:
            with self._lock:
                self._holders.add(holder)
                found = self._backend.fp32_precision
                if found not in ("none", "ieee"):
                    self._replaced = found
                    self._backend.fp32_precision = "ieee"
            yield
        finally:
            with self._lock:
                self._holders.discard(holder)
                if self._replaced is not None and not self._holders:
                    self._backend.fp32_precision = self._replaced
                    self._replaced = None


_MATMUL = {"cuda": _Flag(torch.backends.cuda, "matmul"), "cpu": _Flag(torch.backends.mkldnn, "matmul")}
_CONV = {"cuda": _Flag(torch.backends.cudnn, "conv"), "cpu": _Flag(torch.backends.mkldnn, "conv")}


def exact_products(device: torch.device) -> AbstractContextManager[None]:
    return _MATMUL["cuda" if device.type == "cuda" else "cpu"].ieee()


def exact_convolutions(device: torch.device) -> AbstractContextManager[None]:
    """cuDNN's float32 is TF32 unless it is told otherwise."""
    return _CONV["cuda" if device.type == "cuda" else "cpu"].ieee()
