"""How much of a GPU's memory a bundle will take, from its plan."""

import math
from collections.abc import Iterable

import torch

from ...artifacts.manifest import Plan, StateSpec


def describe_need(plan: Plan, weights: int, largest_batch: int) -> str:
    """For `weights` bytes of weights, and the slots that `load` takes by default."""
    slots = max(2, largest_batch)
    encoder = _slot_bytes(plan.state_of("codec.encode").values())  # it has one slot, however many the rest have
    each = _slot_bytes(plan.state.values()) - encoder
    total = weights + encoder + slots * each
    return (
        f"GPU memory: {_size(total)} with {slots} slots, as {_size(weights)} of weights and "
        f"{_size(each)} a slot at a context of {plan.decoder.context}. Activations, kept voices and CUDA add more"
    )


def _slot_bytes(specs: Iterable[StateSpec]) -> int:
    return sum(math.prod(map(int, spec.shape[1:])) * getattr(torch, spec.dtype).itemsize for spec in specs)


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
