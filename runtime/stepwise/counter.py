"""EdgeRock's generator, `counter_cdf_v2`, for repeating its published runs.

Its four inputs are folded linearly into 32 bits before they are mixed. So all requests and seeds read one cycle of
2**32 numbers at different offsets, and two that meet go on together. The default generator has no such structure.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...artifacts.errors import Error, check_count, unknown
from ...artifacts.manifest import Plan

NAME = "counter_cdf_v2"
_GENERATORS = ("philox", NAME)
_ATTEMPT = 747796405
_STEP = 289133645
_SEED = 277803737
_STREAM = 144269504
_MIX = 277803737


def is_chosen(plan: Plan, given: Mapping[str, Any]) -> bool:
    """Whether a request's settings ask for this generator. Checks `rng` and `attempt_id`."""
    name = given.get("rng", _GENERATORS[0])
    if not isinstance(name, str) or name not in _GENERATORS:
        raise unknown("rng", name, _GENERATORS)
    if name != NAME:
        if "attempt_id" in given:
            raise Error(f"attempt_id goes with rng={NAME!r}. Add that, or tell requests apart by their seeds.")
        return False
    if not plan.decoder.ranks:
        raise Error(f"The sampler of {plan.family} cannot draw as {NAME} does. Leave out rng.")
    check_count("attempt_id", given.get("attempt_id", 0), -(2**63), 2**64 - 1)
    return True


def uniforms(attempt_id: int, seed: int, steps: range, stream: int = 0) -> Tensor:
    """float32 [steps] in (0, 1)."""
    start = attempt_id * _ATTEMPT + steps.start * _STEP + seed * _SEED + stream * _STREAM
    state = np.arange(len(steps), dtype=np.uint32) * np.uint32(_STEP) + np.uint32(start % 2**32)
    word = ((state >> ((state >> 28) + 4)) ^ state) * np.uint32(_MIX)
    word ^= word >> 22
    return torch.from_numpy(((word + 0.5) / 2**32).astype(np.float32)).clamp(max=1 - 2**-24)
