"""What the kernels that change a sequence's state in place share."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def seat(slots_ptr: tl.tensor, positions_ptr: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's slot and position, and whether it is live.

    A batch's spare rows repeat the slot before them. They would race with its row, so they touch no state, and their
    results mean nothing.
    """
    slot = tl.load(slots_ptr + row, cache_modifier=".cg")
    before = tl.load(slots_ptr + tl.maximum(row - 1, 0), cache_modifier=".cg")
    position = tl.load(positions_ptr + row, cache_modifier=".cg").to(tl.int32)
    return slot, position, (row == 0) | (slot != before)


def product_input(like: Tensor, width: int, model_dtype: torch.dtype) -> Tensor:
    """Room for a result that only a product reads. For more than two rows that would round it, so it is stored so."""
    return like.new_empty((like.shape[0], width), dtype=model_dtype if like.shape[0] > 2 else torch.float32)
