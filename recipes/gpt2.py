"""MOSS's GPT-2-style transformer: LayerNorm, biases everywhere, and RoPE on adjacent pairs."""

from typing import Literal

import msgspec
from torch import Tensor

from .checkpoint import Checkpoint
from .draft import Draft
from .layers import Depth, Positive, Shape, Size, check_heads, layer_norm, linear, pairs_to_halves, rope_frequencies
from .stacks import Stack


class Config(msgspec.Struct, kw_only=True):
    n_embd: Size
    n_head: Size
    position_embedding_type: Literal["rope"]
    n_layer: Depth = 1
    n_inner: Size | None = None
    activation_function: Literal["gelu_new", "gelu", "silu"] = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    rope_base: Positive = 10000.0
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False


def stack(
    checkpoint: Checkpoint, draft: Draft, prefix: str, scope: str, config: Config, depth: int, capacity: int
) -> Stack:
    if not config.scale_attn_weights or config.scale_attn_by_inverse_layer_idx:
        raise checkpoint.unsupported("attention must be scaled by the head size alone")
    shape = Shape(
        width=config.n_embd,
        inner=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=check_heads(checkpoint, config.n_embd, config.n_head),
        activation=config.activation_function.replace("gelu_new", "gelu_tanh"),
        eps=config.layer_norm_epsilon,
    )
    norm = layer_norm(checkpoint, f"{prefix}.ln_f", shape.width)
    layers = (_layer(checkpoint, f"{prefix}.h.{index}", shape) for index in range(depth))
    return Stack(draft, scope, shape, layers, norm, rope_frequencies(config.rope_base, shape.head_size), capacity)


def _layer(checkpoint: Checkpoint, prefix: str, shape: Shape) -> dict[str, Tensor]:
    """Despite the names, the matrices are [out, in]."""
    width = shape.width
    inner = shape.inner
    qkv = linear(checkpoint, "qkv", {f"{prefix}.attn.c_attn": 3 * width}, width, bias=True)
    return (
        layer_norm(checkpoint, f"{prefix}.ln_1", width, "norm1")
        | {name: pairs_to_halves(tensor, shape.heads) for name, tensor in qkv.items()}
        | linear(checkpoint, "out", {f"{prefix}.attn.c_proj": width}, width, bias=True)
        | layer_norm(checkpoint, f"{prefix}.ln_2", width, "norm2")
        | linear(checkpoint, "up", {f"{prefix}.mlp.fc_in": inner}, width, bias=True)
        | linear(checkpoint, "down", {f"{prefix}.mlp.fc_out": width}, inner, bias=True)
    )
