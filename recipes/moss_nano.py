"""MOSS-TTS-Nano: a global transformer once a frame, then a local one for the stop decision and for each code."""

from typing import Annotated, Literal

import msgspec
import torch.nn.functional as F

from ..artifacts.errors import Error
from ..artifacts.manifest import Call, Channel, Codec, Count, Decoder, Frames, Index, Plan, Prompt, Rows
from . import moss_codec
from .checkpoint import Checkpoint
from .draft import Draft, floats
from .layers import Shape, check_heads, gpt2_layer, layer_norm, rope_frequencies
from .programs import Norm
from .released import open_checkpoint
from .stacks import COUNT, Stack, embedding, head, seen_width
from .tokenizer_files import add_tokenizer

Positive = Annotated[float, msgspec.Meta(gt=0)]

# What upstream's command line applies. The sampling keys in config.json are library boilerplate, not the model's.
DEFAULTS: dict[str, int | float | list[int]] = {
    "temperature": 0.8,
    "top_k": 25,
    "top_p": 0.95,
    "repetition_penalty": 1.2,
    "stop_temperature": 1.0,
    "stop_top_k": 50,
    "stop_top_p": 1.0,
    "max_frames": 375,
    "max_text_tokens": 75,
}


class _Transformer(msgspec.Struct):
    n_embd: Count
    n_layer: Count
    n_head: Count
    vocab_size: Count
    n_positions: Count
    position_embedding_type: Literal["rope"]
    n_inner: Count | None = None
    activation_function: Literal["gelu_new", "gelu", "silu"] = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    rope_base: Positive = 10000.0
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False


class _Config(msgspec.Struct):
    gpt2_config: _Transformer
    n_vq: Annotated[int, msgspec.Meta(ge=1, le=256)]
    local_transformer_layers: Count
    audio_pad_token_id: Count
    im_start_token_id: Index
    im_end_token_id: Index
    audio_start_token_id: Index
    audio_end_token_id: Index
    audio_user_slot_token_id: Index
    audio_assistant_slot_token_id: Index
    audio_vocab_size: Count = 1024
    audio_codebook_sizes: list[Count] | None = None
    audio_tokenizer_pretrained_name_or_path: str | None = None


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    config = checkpoint.read_config(_Config)
    gpt2, pad = config.gpt2_config, config.audio_pad_token_id
    sizes = config.audio_codebook_sizes or [config.audio_vocab_size] * config.n_vq
    special = {
        name: getattr(config, f"{name}_token_id")
        for name in ("im_start", "im_end", "audio_start", "audio_end", "audio_user_slot", "audio_assistant_slot")
    }
    if len(sizes) != config.n_vq or max(sizes) != pad:
        raise checkpoint.unsupported("audio_codebook_sizes needs n_vq entries, the largest equal to audio_pad_token_id")
    if max(special.values()) >= gpt2.vocab_size:
        raise checkpoint.unsupported("a special token id lies beyond vocab_size")
    if not gpt2.scale_attn_weights or gpt2.scale_attn_by_inverse_layer_idx:
        raise checkpoint.unsupported("attention must be scaled by the head size alone")
    context = draft.options.context_within(gpt2.n_positions)
    shape = Shape(
        width=gpt2.n_embd,
        inner=gpt2.n_inner or 4 * gpt2.n_embd,
        heads=gpt2.n_head,
        kv_heads=gpt2.n_head,
        head_size=check_heads(checkpoint, gpt2.n_embd, gpt2.n_head),
        activation=gpt2.activation_function.replace("gelu_new", "gelu_tanh"),
        eps=gpt2.layer_norm_epsilon,
    )
    tokenizer, file = add_tokenizer(checkpoint, draft, "sentencepiece")

    # Each codebook's table ends in a row of zeros at the pad code, which therefore adds nothing.
    text = checkpoint.take("transformer.wte.weight", gpt2.vocab_size, shape.width)
    audio = [
        F.pad(checkpoint.take(f"audio_embeddings.{k}.weight", size, shape.width), (0, 0, 0, pad + 1 - size))
        for k, size in enumerate(sizes)
    ]
    embed, (_, *tables) = embedding(draft, "embed", [text, *audio], draft.dtype)

    backbone, backbone_norm = _stack(checkpoint, draft, "transformer", "backbone", shape, gpt2, gpt2.n_layer, context)
    norm = draft.call(
        "backbone.norm", Norm(shape.eps), {"x": floats("count", shape.width)}, backbone_norm, dimensions=COUNT
    )
    draft.routines["prefill"] = [embed, *backbone.prefill()]
    draft.routines["backbone"] = [embed, *backbone.step(), norm]

    # One frame: local position 0 decides, and feeds the slot id on whatever it decided, since a stopped frame's
    # codes are thrown away. Position k + 1 draws code k. The heads are the embedding tables.
    depth, layers = config.n_vq + 1, config.local_transformer_layers
    local, local_norm = _stack(checkpoint, draft, "local_transformer", "local", shape, gpt2, layers, depth)
    go, stop = special["audio_assistant_slot"], special["audio_end"]
    decision = draft.add_weights("decision", {"head": text[[go, stop]], "feedback": text[[go, go]]}, draft.dtype)
    heads: list[Call] = [head(draft, "decision.head", shape, local_norm | decision, max(pad, 2), prefix="stop_")]
    for table in tables:
        tied = {"head": Rows(table.name, table.start, table.stop - 1), "feedback": table}
        heads.append(head(draft, "code.head", shape, {**local_norm, **tied}, max(pad, 2)))
    draft.routines |= {f"channel.{index}": [*local.step(), call] for index, call in enumerate(heads)}
    checkpoint.finish(r"text_lm_head\.weight", r"audio_lm_heads\.\d+\.weight", r"local_transformer\.wte\.weight")

    decoder = Decoder(
        context=context,
        columns=(gpt2.vocab_size, *[pad + 1] * config.n_vq),
        channels=(Channel("channel.0", 2, 2), *(Channel(f"channel.{k}", pad, size) for k, size in enumerate(sizes, 1))),
        seen_width=seen_width(pad),
        frames=Frames(slot_id=go, pad_code=pad),
        suppress_stop=checkpoint.source is None,
    )
    prompt = Prompt("moss-tts-nano", tokenizer, file, special)
    return draft.plan("moss-tts-nano", decoder, prompt, DEFAULTS, _codec(checkpoint, draft, config))


def _stack(
    checkpoint: Checkpoint,
    draft: Draft,
    prefix: str,
    scope: str,
    shape: Shape,
    gpt2: _Transformer,
    depth: int,
    capacity: int,
) -> tuple[Stack, dict[str, str]]:
    """A transformer's layers, and the weights of its final norm."""
    layers = (gpt2_layer(checkpoint, f"{prefix}.h.{index}", shape) for index in range(depth))
    stack = Stack(draft, scope, shape, layers, rope_frequencies(gpt2.rope_base, shape.head_size), capacity)
    return stack, draft.add_weights(scope, layer_norm(checkpoint, f"{prefix}.ln_f", shape.width), draft.dtype)


def _codec(checkpoint: Checkpoint, draft: Draft, config: _Config) -> Codec | None:
    name = draft.options.codec or config.audio_tokenizer_pretrained_name_or_path
    if name is None:
        raise Error(f"{checkpoint.name} does not name its codec. Give --codec MODEL, or --codec none for codes only.")
    if name == "none":
        return None
    codec = open_checkpoint(name, random_weights=checkpoint.source is None)
    return moss_codec.add_codec(codec, draft, config.n_vq, config.audio_pad_token_id)
