"""Transformer layers read from their released layouts into the one packed layout that `programs.Block` takes."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .checkpoint import Checkpoint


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


def _linear(checkpoint: Checkpoint, name: str, parts: Mapping[str, int], columns: int, bias: bool) -> dict[str, Tensor]:
    """Stack the linear layers `parts` (prefix: rows) into one."""
    packed = {name: torch.cat([checkpoint.take(f"{part}.weight", rows, columns) for part, rows in parts.items()])}
    if bias:
        packed[f"{name}_bias"] = torch.cat([checkpoint.take(f"{part}.bias", rows) for part, rows in parts.items()])
    return packed


def gpt2_layer(checkpoint: Checkpoint, prefix: str, shape: Shape) -> dict[str, Tensor]:
    """MOSS's GPT-2-style layer. Despite the names, its matrices are [out, in]."""
    width, inner = shape.width, shape.inner
    qkv = _linear(checkpoint, "qkv", {f"{prefix}.attn.c_attn": 3 * width}, width, bias=True)
    return (
        layer_norm(checkpoint, f"{prefix}.ln_1", width, "norm1")
        | {name: pairs_to_halves(tensor, shape.heads) for name, tensor in qkv.items()}
        | _linear(checkpoint, "out", {f"{prefix}.attn.c_proj": width}, width, bias=True)
        | layer_norm(checkpoint, f"{prefix}.ln_2", width, "norm2")
        | _linear(checkpoint, "up", {f"{prefix}.mlp.fc_in": inner}, width, bias=True)
        | _linear(checkpoint, "down", {f"{prefix}.mlp.fc_out": width}, inner, bias=True)
    )


def llama_layer(
    checkpoint: Checkpoint, prefix: str, shape: Shape, *, qk_norm: bool, attention_bias: bool, mlp_bias: bool
) -> dict[str, Tensor]:
    """Llama's layer; with `qk_norm`, Qwen3's."""
    width, inner, size = shape.width, shape.inner, shape.head_size
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
    heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
    qkv = {f"{attention}.{part}_proj": count * size for part, count in heads.items()}
    head_norms = ("q_norm", "k_norm") if qk_norm else ()
    return (
        {"norm1": checkpoint.take(f"{prefix}.input_layernorm.weight", width)}
        | _linear(checkpoint, "qkv", qkv, width, attention_bias)
        | {name: checkpoint.take(f"{attention}.{name}.weight", size) for name in head_norms}
        | _linear(checkpoint, "out", {f"{attention}.o_proj": width}, shape.heads * size, attention_bias)
        | {"norm2": checkpoint.take(f"{prefix}.post_attention_layernorm.weight", width)}
        | _linear(checkpoint, "up", {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, width, mlp_bias)
        | _linear(checkpoint, "down", {f"{mlp}.down_proj": width}, inner, mlp_bias)
    )
