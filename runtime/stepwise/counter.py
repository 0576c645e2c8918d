"""EdgeRock's generator, `counter_cdf_v2`, for repeating its published runs.

Its four inputs are folded linearly into 32 bits before they are mixed. So all requests and seeds read one cycle of
2**32 numbers at different offsets, and two that meet go on together. The default generator has no such structure.
"""

import numpy as np
import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Plan
from ..settings.kinds import COUNTER_RNG, TokenValues

_ATTEMPT = 747796405
_STEP = 289133645
_SEED = 277803737
_STREAM = 144269504
_MIX = 277803737


def attempt_of(plan: Plan, values: TokenValues) -> int | None:
    """The request's id in this generator, or None if its settings do not ask for the generator."""
    if values.rng != COUNTER_RNG:
        if values.attempt_id is not None:
            raise Error(f"attempt_id goes with rng={COUNTER_RNG!r}. Add that, or tell requests apart by their seeds.")
        return None
    if not plan.decoder.ranks:
        raise Error(f"The sampler of {plan.family} cannot draw as {COUNTER_RNG} does. Leave out rng.")
    return values.attempt_id or 0


def uniforms(attempt_id: int, seed: int, steps: range, stream: int = 0) -> Tensor:
    """float32 [steps] in (0, 1)."""
    start = attempt_id * _ATTEMPT + steps.start * _STEP + seed * _SEED + stream * _STREAM
    state = np.arange(len(steps), dtype=np.uint32) * np.uint32(_STEP) + np.uint32(start % 2**32)
    word = ((state >> ((state >> 28) + 4)) ^ state) * np.uint32(_MIX)
    word ^= word >> 22
    return torch.from_numpy(((word + 0.5) / 2**32).astype(np.float32)).clamp(max=1 - 2**-24)
