"""Copies between the host and a device, and timing, that wait for none of the device's work."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, target: Tensor) -> None:
    """The driver takes its own copy of ordinary memory before this returns, so `values` may then change."""
    target.copy_(torch.from_numpy(values) if isinstance(values, np.ndarray) else values, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Start a copy into pinned memory, after the current stream's work. The result waits for it, and gives it."""
    if tensor.device.type != "cuda":
        return tensor.numpy
    host = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> np.ndarray:
        copied.synchronize()
        return host.numpy()

    return wait


class Stopwatch:
    """Times a GPU's work on the current stream, which the host's clock would confuse with the host's own."""

    def __init__(self, device: torch.device) -> None:
        self._marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        if self._marks:
            self._marks[0].record()

    def stop(self) -> None:
        if self._marks:
            self._marks[1].record()

    @property
    def seconds(self) -> float | None:
        """Once the work is done. None on a CPU."""
        return self._marks[0].elapsed_time(self._marks[1]) / 1e3 if self._marks else None
