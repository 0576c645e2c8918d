"""Reading layers into the one packed layout that `programs.Block` takes: what all released layouts share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from .checkpoint import Checkpoint

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e12)]
Size = Annotated[int, msgspec.Meta(ge=1, le=2**22)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=1024)]


@dataclass(frozen=True)
class Shape:
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    activation: str
    eps: float


def rope_frequencies(base: float, head_size: int) -> Tensor:
    """Always float32: in half precision the angles are wrong within a few hundred positions."""
    return 1.0 / base ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)


def check_heads(checkpoint: Checkpoint, width: int, heads: int) -> int:
    """Return the head size of a model whose heads share out its width."""
    if width % (2 * heads):
        raise checkpoint.unsupported(f"a width of {width} does not divide into {heads} heads of an even size")
    return width // heads


def pairs_to_halves(qkv: Tensor, heads: int) -> Tensor:
    """Reorder the q and k rows of each head, so that RoPE on halves equals RoPE on adjacent pairs.

    Scores do not depend on the order of a head's elements as long as q and k agree, so the kernels need one layout.
    """
    q, k, v = qkv.chunk(3)
    q, k = (part.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2) for part in (q, k))
    return torch.cat((q, k, v))


def layer_norm(checkpoint: Checkpoint, prefix: str, width: int, name: str = "norm") -> dict[str, Tensor]:
    return {name: checkpoint.take(f"{prefix}.weight", width), f"{name}_bias": checkpoint.take(f"{prefix}.bias", width)}


def linear(checkpoint: Checkpoint, name: str, parts: Mapping[str, int], columns: int, bias: bool) -> dict[str, Tensor]:
    """Stack the linear layers `parts` (prefix: rows) into one."""
    packed = {name: torch.cat([checkpoint.take(f"{part}.weight", rows, columns) for part, rows in parts.items()])}
    if bias:
        packed[f"{name}_bias"] = torch.cat([checkpoint.take(f"{part}.bias", rows) for part, rows in parts.items()])
    return packed


def swiglu(
    checkpoint: Checkpoint, prefix: str, width: int, inner: int, out: int, bias: bool = False
) -> dict[str, Tensor]:
    gated = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
    return linear(checkpoint, "up", gated, width, bias) | linear(
        checkpoint, "down", {f"{prefix}.down_proj": out}, inner, bias
    )
