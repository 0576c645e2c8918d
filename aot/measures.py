"""How far apart two results are, and how far they may be."""

import math

import torch
from torch import Tensor

from ..artifacts.manifest import Check

# On |compiled - eager| / |eager|. In half precision the eager side rounds every product, and the compiled side fewer.
BOUNDS = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}


def relative(found: Tensor, wanted: Tensor) -> Tensor:
    """One error for each row."""
    found, wanted = found.double().cpu(), wanted.double().cpu()
    return (found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)


def worst(name: str, errors: list[Tensor], bound: float | None) -> Check:
    return finding(name, "relative error", torch.cat([error.flatten() for error in errors]).max().item(), bound)


def finding(name: str, measure: str, error: float, bound: float | None) -> Check:
    return Check(name, measure, error if math.isfinite(error) else None, bound)
