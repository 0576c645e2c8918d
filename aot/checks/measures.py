"""How far apart two results are, and how far they may be."""

import math

import torch
from torch import Tensor

from ...artifacts.manifest import Check

Tensors = dict[str, Tensor]

# On |compiled - eager| / |eager|. In half precision the eager side rounds every product, and the compiled side fewer.
BOUNDS = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
_KEPT = 2048


def thinned(rows: Tensor) -> Tensor:
    """Every n-th column, for the smallest odd n that leaves at most 2048. Odd, so as to keep both stereo channels."""
    return rows[..., :: -(-rows.shape[-1] // _KEPT) | 1]


def alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both thinned, if one of them was."""
    return (first, second) if first.shape == second.shape else (thinned(first), thinned(second))


def relative(found: Tensor, wanted: Tensor) -> Tensor:
    """One error for each row."""
    found, wanted = (side.double().cpu() for side in alike(found, wanted))
    return (found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)


def worst(name: str, errors: list[Tensor], bound: float | None) -> Check:
    return finding(name, "relative error", torch.cat([error.flatten() for error in errors]).max().item(), bound)


def finding(name: str, measure: str, error: float, bound: float | None) -> Check:
    return Check(name, measure, error if math.isfinite(error) else None, bound)


def compare_codec(found: Tensors, wanted: Tensors, dtype: str) -> list[Check]:
    """Of the parts that both have. The quantiser and a speaker encoder are float32 whatever the `dtype`."""
    both = found.keys() & wanted.keys()

    def error(name: str) -> Tensor:
        return relative(found[f"codec.{name}"], wanted[f"codec.{name}"])

    checks = [worst("codec audio", [error("audio")], BOUNDS[dtype])]
    if "codec.latents" in both:
        agreed = (found["codec.chosen"] == wanted["codec.chosen"]) & (error("residuals") <= BOUNDS["float32"])
        checks.append(worst("codec latents", [error("latents")], BOUNDS[dtype]))
        checks.append(Check("codec codes", "share that differ", 1 - agreed.double().mean().item(), 0.02))
    if "codec.embedding" in both and found["codec.embedding"].shape == wanted["codec.embedding"].shape:
        checks.append(worst("speaker embedding", [error("embedding")], BOUNDS["float32"]))
    return checks
