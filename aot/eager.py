"""A plan run by its programs' plain PyTorch definitions: the reference, and the benchmark's baseline."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..artifacts.manifest import Pins, Plan
from ..kernels.linear.matvec import linear, matvec
from ..kernels.ops import DEFINITIONS, Ops
from ..recipes.families import Prepared
from ..recipes.programs import function
from ..runtime.execution.executor import Executor, Runner
from ..runtime.execution.variants import Variants

_FEW_ROWS = 8  # for which converting a matrix costs more than it saves


def _cpu_linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`linear`, rounded alike but summed by float32's BLAS. Most processors have no half-precision matrix product."""
    if x.shape[0] <= _FEW_ROWS:
        return linear(x, weight, dtype)
    return linear(x.to(dtype), weight.to(dtype), torch.float32).to(dtype).float()


_cpu_matmul = partial(matvec, product=_cpu_linear)
_CPU_DEFINITIONS = DEFINITIONS._replace(
    matmul=_cpu_matmul, matmul_invariant=_cpu_matmul, matmul_rows=_cpu_matmul, matmul_packed=_cpu_matmul
)


def eager_executor(
    plan: Plan,
    device: torch.device,
    weight: Callable[[str], Tensor],
    ops: Ops | None = None,
    variants: Variants | None = None,
) -> Executor:
    chosen = ops or (_CPU_DEFINITIONS if device.type == "cpu" else DEFINITIONS)

    def runner(name: str, batch: int, pins: Pins) -> Runner:
        return function(plan.programs[name].pinned(pins), chosen)

    return Executor(plan, device, weight, runner, variants or Variants([2]), compiled=False)


def eager_model(prepared: Prepared, device: torch.device) -> Executor:
    """Each weight moves to the device as it is bound, and leaves `prepared`."""
    return eager_executor(prepared.plan, device, lambda name: prepared.weights.pop(name).to(device))
