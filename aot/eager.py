"""A plan run by its programs' plain PyTorch definitions: the reference, and the benchmark's baseline."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..artifacts.manifest import Pins, Plan
from ..kernels.ops import DEFINITIONS, Ops
from ..recipes.families import Prepared
from ..recipes.programs import function
from ..runtime.execution.executor import Executor, Runner
from ..runtime.execution.variants import Variants


def eager_executor(
    plan: Plan,
    device: torch.device,
    weight: Callable[[str], Tensor],
    ops: Ops = DEFINITIONS,
    variants: Variants | None = None,
) -> Executor:
    def runner(name: str, batch: int, pins: Pins) -> Runner:
        return function(plan.programs[name].pinned(pins), ops)

    return Executor(plan, device, weight, runner, variants or Variants([2]), compiled=False)


def eager_model(prepared: Prepared, device: torch.device) -> Executor:
    """Each weight moves to the device as it is bound, and leaves `prepared`."""
    return eager_executor(prepared.plan, device, lambda name: prepared.weights.pop(name).to(device))
