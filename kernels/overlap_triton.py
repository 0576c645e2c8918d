"""Programmatic dependent launch: a kernel starts while the one before it ends, and fetches its weights meanwhile.

`runtime.execution.overlap` asks for this on the graph edges between kernels marked `overlapping`. Every program of
such a kernel must call `wait_for_previous`. Before the call it may not write at all, and may read only what the
previous kernel does not write, past the L1 cache unless it never changes. Launched in the ordinary way, the call
returns at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from .gpus import gpu_at

_REGISTERED: set[str] = set()


def overlapping(kernel: triton.JITFunction) -> triton.JITFunction:
    """Decorates a kernel that may start early. One that would not wait for its inputs is refused."""
    if not _waits(kernel):
        raise TypeError(f"{kernel.fn.__name__} cannot overlap: it never calls wait_for_previous")
    _REGISTERED.add(kernel.fn.__name__)
    return kernel


def _waits(kernel: triton.JITFunction) -> bool:
    """Whether it calls `wait_for_previous`, itself or through a helper that is defined before it."""
    names = kernel.fn.__code__.co_names
    helpers = (kernel.fn.__globals__.get(name) for name in names)
    return "wait_for_previous" in names or any(_waits(helper) for helper in helpers if hasattr(helper, "fn"))


def registered() -> tuple[str, ...]:
    """The names of the overlapping kernels that have been imported."""
    return tuple(sorted(_REGISTERED))


def overlaps(tensor: Tensor) -> bool:
    return tensor.is_cuda and gpu_at(tensor.device).overlaps


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        # Only now may the next kernel start. So when it does, every kernel before this one is complete.
        tl.extra.cuda.gdc_launch_dependents()
