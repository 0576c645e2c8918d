"""How much of a GPU's memory a bundle will take, from its plan."""

import math

import torch

from ...artifacts.manifest import Plan


def slot_bytes(plan: Plan) -> int:
    """One slot's KV caches and other state, the codec's included."""
    specs = plan.state.values()
    return sum(math.prod(map(int, spec.shape[1:])) * getattr(torch, spec.dtype).itemsize for spec in specs)


def describe_need(plan: Plan, weights: int, largest_batch: int) -> str:
    """For `weights` bytes of weights, and the slots that `load` takes by default."""
    slots = max(2, largest_batch)
    each = slot_bytes(plan)
    return (
        f"GPU memory: {_size(weights + slots * each)} with {slots} slots, as {_size(weights)} of weights and "
        f"{_size(each)} a slot at a context of {plan.decoder.context}. Activations, kept voices and CUDA add more"
    )


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
