"""Copies between the host and a device that wait for none of the device's work."""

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
