"""A plan run by its programs' plain PyTorch definitions: the reference, and the benchmark's baseline."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..artifacts.manifest import Plan
from ..kernels.ops import DEFINITIONS, Ops
from ..recipes.programs import function
from ..runtime.executor import Executor


def eager_executor(
    plan: Plan, device: torch.device, weight: Callable[[str], Tensor], ops: Ops = DEFINITIONS
) -> Executor:
    return Executor(plan, device, weight, lambda name, _: function(plan.programs[name], ops))
