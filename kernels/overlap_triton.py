"""Programmatic dependent launch: a kernel starts while the one before it ends, and fetches its weights meanwhile.

`runtime.overlap` asks for this on the graph edges between the kernels named here. Every program of such a kernel must
call `wait_for_previous`. Before the call it may not write at all, and may read only what the previous kernel does not
write, past the L1 cache unless it never changes. Launched in the ordinary way, the call returns at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

KERNELS = (
    "_attend_kernel",
    "_bank_read_kernel",
    "_bank_write_kernel",
    "_delta_kernel",
    "_gated_kernel",
    "_matmul_kernel",
    "_matvec_kernel",
    "_merge_kernel",
    "_norm_kernel",
    "_sample_kernel",
    "_score_kernel",
    "_ring_attend_kernel",
    "_ring_write_kernel",
    "_segments_kernel",
    "_split_kernel",
    "_steady_kernel",
)


def supported(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def overlaps(tensor: Tensor) -> bool:
    return supported(tensor.device)


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        # Only now may the next kernel start. So when it does, every kernel before this one is complete.
        tl.extra.cuda.gdc_launch_dependents()
