"""Qwen3.5's text model: gated delta-net layers, with gated attention in every fourth."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import torch
from msgspec import structs
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Count, Index, Plan, Prompt, Rows, TensorSpec
from .. import text
from ..checkpoint import Checkpoint
from ..draft import Draft
from ..layers import Depth, Positive, Shape, Size, linear, rope_frequencies, swiglu
from ..programs import DeltaBlock, GatedBlock
from ..stacks import Layer, Stack
from ..tokenizer_files import add_tokenizer, chat_template, token_ids

TURNS = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + CONTENT + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n<think>\n' }}"
)
_TEMPLATE = (
    TURNS.replace("CONTENT", "message.content.strip()")
    + "{% if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}"
)
_STOPS = ("<|im_end|>", "<|endoftext|>")  # the config names only the second, and a turn ends with the first
_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_SKIPPED = ("model.visual.", "mtp.")
_MOST_ROWS = 1024  # of a chunk of prefill, whose work and memory grow with its square

_SHARED = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_theta": 1e7},
    "tie_word_embeddings": True,
    "linear_num_key_heads": 16,
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
RELEASED: dict[str, dict[str, Any]] = {
    f"Qwen/Qwen3.5-{name}": _SHARED | dict(zip((*_SIZES, "linear_num_value_heads"), sizes, strict=True))
    for name, sizes in (("0.8B", (1024, 3584, 24, 8, 2, 16)), ("4B", (2560, 9216, 32, 16, 4, 32)))
}

_StateSize = Annotated[int, msgspec.Meta(ge=1, le=256)]


class _Rope(msgspec.Struct):
    rope_type: Literal["default"] = "default"
    type: Literal["default"] = "default"  # the older spelling
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None


class Config(msgspec.Struct, kw_only=True):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    num_key_value_heads: Size
    vocab_size: Size
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: _StateSize = 128
    linear_value_head_dim: _StateSize = 128
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2, le=16)] = 4
    head_dim: Annotated[int, msgspec.Meta(ge=2, le=512, multiple_of=2)] = 256
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Depth = 4
    max_position_embeddings: Count = 32768
    rms_norm_eps: Positive = 1e-6
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Positive = 0.25
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    attn_output_gate: bool = True
    tie_word_embeddings: bool = False
    eos_token_id: Index | list[Index] | None = None

    @property
    def shape(self) -> Shape:
        heads = (self.num_attention_heads, self.num_key_value_heads, self.head_dim)
        return Shape(self.hidden_size, self.intermediate_size, *heads, "swiglu", self.rms_norm_eps)

    @property
    def attending(self) -> list[int]:
        """The layers that have attention."""
        if self.layer_types is None:
            return list(range(self.full_attention_interval - 1, self.num_hidden_layers, self.full_attention_interval))
        return [index for index, kind in enumerate(self.layer_types) if kind == "full_attention"]

    @property
    def rope(self) -> _Rope:
        """As in transformers, `rope_scaling` replaces `rope_parameters`, and the flat fields fill what is left out."""
        return self.rope_scaling or self.rope_parameters or _Rope()

    @property
    def rotated(self) -> int:
        """How many of a head's first elements RoPE turns."""
        return int(self.head_dim * (self.rope.partial_rotary_factor or self.partial_rotary_factor))


class _Multimodal(msgspec.Struct):
    text_config: Config
    tie_word_embeddings: bool | None = None


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    if "text_config" in checkpoint.config:
        whole = checkpoint.read_config(_Multimodal)
        tied = whole.text_config.tie_word_embeddings if whole.tie_word_embeddings is None else whole.tie_word_embeddings
        config = structs.replace(whole.text_config, tie_word_embeddings=tied)
    else:
        config = checkpoint.read_config(Config)
    context = draft.options.context_within(config.max_position_embeddings, 4096)

    def attention(prefix: str) -> Layer:
        return attention_layer(checkpoint, prefix, config)

    return hybrid_model(checkpoint, draft, "qwen3_5", config, context, attention)


def hybrid_model(
    checkpoint: Checkpoint,
    draft: Draft,
    family: str,
    config: Config,
    context: int,
    attention: Callable[[str], Layer],
    *,
    template: str | None = None,
    window: int = 0,
) -> Plan:
    """A model of delta-net layers, and of others that `attention` reads. A `template` overrides the checkpoint's."""
    text.refuse_speech_options(checkpoint, draft)
    _check(checkpoint, config)
    size = config.vocab_size
    width = config.hidden_size
    tokenizer, file = add_tokenizer(checkpoint, draft, "tokenizers")
    given, special = chat_template(checkpoint)
    prompt = Prompt("chat", tokenizer, file, {}, file and (template or given or _TEMPLATE), special)
    limit, stops = _vocabulary(checkpoint, size)
    defaults = text.generation_defaults(checkpoint, config, _SAMPLING, stops)
    if stops:
        defaults["max_tokens"] = context  # thinking takes thousands

    prefix = checkpoint.first_of("model.language_model.norm.weight", "model.norm.weight").removesuffix(".norm.weight")
    embed, table = text.token_embedding(checkpoint, draft, config, f"{prefix}.embed_tokens.weight", width)
    layers = (
        attention(f"{prefix}.layers.{index}")
        if index in config.attending
        else _delta_layer(checkpoint, draft, f"{prefix}.layers.{index}", config)
        for index in range(config.num_hidden_layers)
    )
    norm = {"norm": checkpoint.take_gain(f"{prefix}.norm.weight", width)}
    rope = _frequencies(config)
    stack = Stack(
        draft, "backbone", config.shape, layers, norm, rope, context, most_rows=_MOST_ROWS, norm_dtype=torch.float32
    )
    draft.routines["prefill"] = [embed, *stack.prefill()]
    draft.routines["backbone"] = [embed, *stack.step()]
    weights: dict[str, str | Rows] = {"head": table, **stack.norm}
    decoder = text.token_decoder(checkpoint, draft, config, config.shape, context, weights, limit=limit, ranks=True)
    checkpoint.finish(*(f"{start}.*" for start in _SKIPPED))
    decoder = structs.replace(decoder, recurrent=draft.options.state_dtype or "float32", window=window)
    return draft.plan(family, decoder, prompt, defaults)


def _check(checkpoint: Checkpoint, config: Config) -> None:
    for holds, rule in (
        (
            config.num_attention_heads % config.num_key_value_heads == 0,
            "num_attention_heads must be a multiple of num_key_value_heads",
        ),
        (
            config.linear_num_value_heads % config.linear_num_key_heads == 0,
            "linear_num_value_heads must be a multiple of linear_num_key_heads",
        ),
        (
            config.layer_types is None or len(config.layer_types) == config.num_hidden_layers,
            "layer_types must have num_hidden_layers entries",
        ),
        (
            config.rotated in range(2, config.head_dim + 1, 2),
            "partial_rotary_factor must cover an even number of a head's elements",
        ),
        (config.attn_output_gate and not config.attention_bias, "attention must have an output gate and no bias"),
    ):
        if not holds:
            raise checkpoint.unsupported(rule)


def _vocabulary(checkpoint: Checkpoint, size: int) -> tuple[int, list[int]]:
    """How many of the head's rows belong to a token, and the stop ids."""
    source = checkpoint.source
    if source is None:
        return size, []
    try:
        listed = source.json("tokenizer_config.json", optional=True).get("added_tokens_decoder", {})
        more = msgspec.convert(listed, dict[Index, object], str_keys=True)
    except msgspec.ValidationError as error:
        raise Error(f"The tokenizer of {checkpoint.name} is not Qwen3.5's ({error}). Fetch the model's own.") from error
    known = token_ids(checkpoint)
    missing = [name for name in _STOPS if name not in known]
    if missing:
        raise Error(f"The tokenizer of {checkpoint.name} lacks {missing[0]}. Fetch the model's own.")
    return min(size, 1 + max(*known.values(), *more)), [known[name] for name in _STOPS]


def _frequencies(config: Config) -> Tensor:
    """RoPE's frequencies, with zeros for the part of a head that it does not turn."""
    frequencies = torch.zeros(config.head_dim // 2)
    frequencies[: config.rotated // 2] = rope_frequencies(config.rope.rope_theta or config.rope_theta, config.rotated)
    return frequencies


def _shared_parts(checkpoint: Checkpoint, prefix: str, config: Config) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The MLP, and the norms before it and before the mixer. Those stay float32, or 1 + w would lose most of w."""
    width = config.hidden_size
    norms = {"norm1": "input_layernorm", "norm2": "post_attention_layernorm"}
    gains = {name: checkpoint.take_gain(f"{prefix}.{stored}.weight", width) for name, stored in norms.items()}
    return swiglu(checkpoint, f"{prefix}.mlp", width, config.intermediate_size, width), gains


def _delta_layer(checkpoint: Checkpoint, draft: Draft, prefix: str, config: Config) -> Layer:
    heads = config.linear_num_value_heads
    key_size = config.linear_key_head_dim
    value_size = config.linear_value_head_dim
    width = config.hidden_size
    taps = config.linear_conv_kernel_dim
    mixer = f"{prefix}.linear_attn"
    channels = 2 * config.linear_num_key_heads * key_size + heads * value_size
    parts = {"qkv": channels, "z": heads * value_size, "a": heads, "b": heads}
    matrices, exact = _shared_parts(checkpoint, prefix, config)
    matrices |= linear(
        checkpoint, "qkv", {f"{mixer}.in_proj_{part}": rows for part, rows in parts.items()}, width, False
    )
    matrices |= linear(checkpoint, "out", {f"{mixer}.out_proj": width}, heads * value_size, False)
    exact |= {
        "taps": checkpoint.take(f"{mixer}.conv1d.weight", channels, 1, taps)[:, 0].T,
        "rate": checkpoint.take(f"{mixer}.A_log", heads).float().exp(),
        "rate_bias": checkpoint.take(f"{mixer}.dt_bias", heads),
        "out_norm": checkpoint.take(f"{mixer}.norm.weight", value_size),  # the one gain that is stored as it is used
    }
    state = {
        "recent": TensorSpec(draft.options.dtype, ("slots", 1, taps, channels)),
        "state": TensorSpec(draft.options.state_dtype or "float32", ("slots", heads, key_size, value_size)),
    }
    return Layer(matrices, DeltaBlock, exact, state, kv_cache=False, rotary=False, name="delta")


def rope_order(tensor: Tensor, config: Config) -> Tensor:
    """Reorder each head's rows so that RoPE on halves turns just the rotated ones, given zero frequencies elsewhere."""
    half = config.rotated // 2
    rest = (config.head_dim - config.rotated) // 2
    first, second, before, after = tensor.unflatten(0, (-1, config.head_dim)).split((half, half, rest, rest), dim=1)
    return torch.cat((first, before, second, after), dim=1).flatten(0, 1)


def head_norms(checkpoint: Checkpoint, prefix: str, config: Config) -> dict[str, Tensor]:
    return {
        name: rope_order(checkpoint.take_gain(f"{prefix}.{name}.weight", config.head_dim), config)
        for name in ("q_norm", "k_norm")
    }


def attention_layer(checkpoint: Checkpoint, prefix: str, config: Config) -> Layer:
    heads = config.num_attention_heads
    groups = config.num_key_value_heads
    size = config.head_dim
    width = config.hidden_size
    mixer = f"{prefix}.self_attn"
    q, gate = checkpoint.take(f"{mixer}.q_proj.weight", 2 * heads * size, width).view(heads, 2, size, width).unbind(1)
    k, v = (checkpoint.take(f"{mixer}.{part}_proj.weight", groups * size, width) for part in "kv")
    matrices, exact = _shared_parts(checkpoint, prefix, config)
    matrices["qkv"] = torch.cat((rope_order(q.flatten(0, 1), config), rope_order(k, config), v, gate.flatten(0, 1)))
    matrices |= linear(checkpoint, "out", {f"{mixer}.o_proj": width}, heads * size, False)
    return Layer(matrices, GatedBlock, exact | head_norms(checkpoint, mixer, config), name="attention")
