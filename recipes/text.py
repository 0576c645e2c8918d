"""Plain decoder text models: the `llama` and `qwen3` model types."""

import math
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor

from ..artifacts.controls import SETTINGS, STOP_SETTINGS, check_setting
from ..artifacts.errors import Error
from ..artifacts.manifest import Channel, Count, Decoder, Index, Plan, Prompt, Rows
from .checkpoint import Checkpoint
from .draft import Draft
from .layers import Shape, check_heads, llama_layer, rope_frequencies
from .stacks import Stack, embedding, head, seen_width
from .tokenizer_files import add_tokenizer, chat_template

Positive = Annotated[float, msgspec.Meta(gt=0)]


class _Rope(msgspec.Struct):
    rope_type: Literal["default", "linear", "llama3"] | None = None
    type: Literal["default", "linear", "llama3"] = "default"  # the older spelling
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192
    partial_rotary_factor: float = 1.0


class _Config(msgspec.Struct):
    model_type: str
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    vocab_size: Count
    max_position_embeddings: Count = 2048
    num_key_value_heads: Count | None = None
    head_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)] | None = None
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


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    config = checkpoint.read_config(_Config)
    if draft.options.codec not in (None, "none"):
        raise Error(f"{checkpoint.name} is a text model and has no use for a codec. Leave out --codec.")
    if stop_pins := set(draft.options.pinned) & set(STOP_SETTINGS):
        raise Error(f"{checkpoint.name} is a text model and has no {min(stop_pins)}. Leave out that --pin.")
    heads, qwen = config.num_attention_heads, config.model_type == "qwen3"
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
    context, size = draft.options.context_within(config.max_position_embeddings), config.vocab_size
    tokenizer, file = add_tokenizer(checkpoint, draft, "tokenizers")
    prompt = Prompt("chat", tokenizer, file, {}, *chat_template(checkpoint))
    defaults = _defaults(checkpoint, config)

    text = checkpoint.take("model.embed_tokens.weight", size, shape.width)
    embed, (table,) = embedding(draft, "embed", [text], draft.dtype)
    parts = {"qk_norm": qwen, "attention_bias": config.attention_bias, "mlp_bias": config.mlp_bias}
    layers = (llama_layer(checkpoint, f"model.layers.{i}", shape, **parts) for i in range(config.num_hidden_layers))
    backbone = Stack(draft, "backbone", shape, layers, _frequencies(checkpoint, config, shape.head_size), context)
    final = {"norm": checkpoint.take("model.norm.weight", shape.width)}
    if not config.tie_word_embeddings or checkpoint.has("lm_head.weight"):
        stored = checkpoint.take("lm_head.weight", size, shape.width)
        if not torch.equal(stored, text):
            final["head"] = stored
    checkpoint.finish(r".*\.rotary_emb\.inv_freq")

    weights: dict[str, str | Rows] = {"head": table, **draft.add_weights("token", final, draft.dtype)}
    draft.routines["prefill"] = [embed, *backbone.prefill()]
    draft.routines["backbone"] = [embed, *backbone.step()]
    draft.routines["channel.0"] = [head(draft, "token.head", shape, weights, size)]
    decoder = Decoder(context, (size,), (Channel("channel.0", size, size),), seen_width(size), penalise_prompt=True)
    return draft.plan(config.model_type, decoder, prompt, defaults)


def _frequencies(checkpoint: Checkpoint, config: _Config, head_size: int) -> Tensor:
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


def _defaults(checkpoint: Checkpoint, config: _Config) -> dict[str, int | float | list[int]]:
    """The publisher's generation settings, completed as transformers completes them. Random weights never stop."""
    defaults: dict[str, int | float | list[int]] = {"temperature": 0.0, "max_tokens": 256, "stop_ids": []}
    if checkpoint.source is None:
        return defaults
    given: dict[str, Any] = checkpoint.source.json("generation_config.json", optional=True)
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("do_sample"):
        given = {"temperature": 1.0, "top_k": 50} | given
    else:
        given["temperature"] = 0.0
    try:
        defaults |= {name: check_setting(name, given[name]) for name in SETTINGS if name in given}
        stop = msgspec.convert(given.get("eos_token_id", config.eos_token_id), Index | list[Index] | None)
    except (Error, msgspec.ValidationError) as error:
        raise Error(f"generation_config.json in {checkpoint.name} needs correcting: {error}") from error
    stop_ids = [stop] if isinstance(stop, int) else stop or []
    return defaults | {"stop_ids": [token for token in stop_ids if token < config.vocab_size]}
