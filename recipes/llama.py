"""Llama's transformer, and Qwen3's, which adds q/k norms. The larger MOSS models have the latter as their backbone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from ..artifacts.manifest import Count, Index
from .checkpoint import Checkpoint
from .draft import Draft
from .layers import Depth, Positive, Shape, Size, check_heads, linear, rope_frequencies, swiglu
from .stacks import Layer, Stack

ReadLayer = Callable[[Checkpoint, str, Shape], Layer | dict[str, Tensor]]  # reads the layer at a prefix


class _Rope(msgspec.Struct):
    rope_type: Literal["default", "linear", "llama3"] | None = None
    type: Literal["default", "linear", "llama3"] = "default"  # the older spelling
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192
    partial_rotary_factor: float = 1.0


class Config(msgspec.Struct):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    vocab_size: Size
    model_type: Literal["llama", "qwen3"] = "qwen3"
    max_position_embeddings: Count = 2048
    num_key_value_heads: Size | None = None
    head_dim: Annotated[int, msgspec.Meta(ge=2, le=512, multiple_of=2)] | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None
    partial_rotary_factor: float | None = None
    rope_interleaved: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    use_sliding_window: bool = False
    eos_token_id: Index | list[Index] | None = None


def stack(
    checkpoint: Checkpoint,
    draft: Draft,
    prefix: str,
    scope: str,
    config: Config,
    capacity: int,
    *,
    rope: bool = True,
    read_layer: ReadLayer | None = None,
) -> Stack:
    heads = config.num_attention_heads
    qwen = config.model_type == "qwen3"
    shape = Shape(
        width=config.hidden_size,
        inner=config.intermediate_size,
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_size=config.head_dim or (128 if qwen else check_heads(checkpoint, config.hidden_size, heads)),
        activation="swiglu",
        eps=config.rms_norm_eps,
    )
    if heads % shape.kv_heads:
        raise checkpoint.unsupported("num_attention_heads must be a multiple of num_key_value_heads")
    if config.use_sliding_window:
        raise checkpoint.unsupported("use_sliding_window must be false")
    if shape.head_size > 512:
        raise checkpoint.unsupported("head_dim must be at most 512")
    norm = {"norm": checkpoint.take(f"{prefix}.norm.weight", shape.width)}
    read = read_layer or partial(_layer, config=config)
    layers = (read(checkpoint, f"{prefix}.layers.{i}", shape) for i in range(config.num_hidden_layers))
    frequencies = _frequencies(checkpoint, config, shape.head_size) if rope else None
    return Stack(draft, scope, shape, layers, norm, frequencies, capacity)


def _layer(checkpoint: Checkpoint, prefix: str, shape: Shape, config: Config) -> dict[str, Tensor]:
    width = shape.width
    size = shape.head_size
    attention = f"{prefix}.self_attn"
    heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
    qkv = {f"{attention}.{part}_proj": count * size for part, count in heads.items()}
    head_norms = ("q_norm", "k_norm") if config.model_type == "qwen3" else ()
    return (
        {"norm1": checkpoint.take(f"{prefix}.input_layernorm.weight", width)}
        | linear(checkpoint, "qkv", qkv, width, config.attention_bias)
        | {name: checkpoint.take(f"{attention}.{name}.weight", size) for name in head_norms}
        | linear(checkpoint, "out", {f"{attention}.o_proj": width}, shape.heads * size, config.attention_bias)
        | {"norm2": checkpoint.take(f"{prefix}.post_attention_layernorm.weight", width)}
        | swiglu(checkpoint, f"{prefix}.mlp", width, shape.inner, width, config.mlp_bias)
    )


def _frequencies(checkpoint: Checkpoint, config: Config, head_size: int) -> Tensor:
    rope = config.rope_scaling or config.rope_parameters or _Rope()
    if config.rope_interleaved or rope.partial_rotary_factor != 1 or config.partial_rotary_factor not in (None, 1):
        raise checkpoint.unsupported("RoPE must pair the two halves of the whole head")
    plain = rope_frequencies(rope.rope_theta or config.rope_theta, head_size)
    match rope.rope_type or rope.type:
        case "linear":
            return plain / rope.factor
        case "llama3":  # slow waves are stretched, fast ones are kept, and those between are blended
            turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
            kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
            return torch.lerp(plain / rope.factor, plain, kept)
    return plain
