"""MOSS-TTS-Nano: a global transformer once a frame, then a local one for the stop decision and for each code."""

import msgspec

from ...artifacts.manifest import Count, Decoder, Frames, Index, Plan, Prompt
from .. import frames, gpt2
from ..checkpoint import Checkpoint
from ..draft import Draft
from ..layers import Depth, Size
from ..stacks import embedding, join_tables, seen_width
from ..tokenizer_files import add_tokenizer

FAMILY = "moss-tts-nano"
_TEXT_HEAD = "text_lm_head.weight"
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


class _Transformer(gpt2.Config, kw_only=True):
    vocab_size: Size
    n_positions: Count


class _Config(msgspec.Struct):
    gpt2_config: _Transformer
    n_vq: frames.Codebooks
    local_transformer_layers: Depth
    audio_pad_token_id: frames.Codes
    im_start_token_id: Index
    im_end_token_id: Index
    audio_start_token_id: Index
    audio_end_token_id: Index
    audio_user_slot_token_id: Index
    audio_assistant_slot_token_id: Index
    audio_vocab_size: frames.Codes = 1024
    audio_codebook_sizes: list[frames.Codes] | None = None
    audio_tokenizer_pretrained_name_or_path: str | None = None


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    config = checkpoint.read_config(_Config)
    whole = not draft.options.only_frame
    blocks = config.gpt2_config
    count = config.n_vq
    pad = config.audio_pad_token_id
    width = blocks.n_embd
    context = draft.options.context_within(blocks.n_positions)
    sizes = frames.codebook_sizes(
        checkpoint, config.audio_codebook_sizes or [config.audio_vocab_size] * count, count, pad
    )
    go = config.audio_assistant_slot_token_id
    stop = config.audio_end_token_id
    special = frames.special_ids(checkpoint, config, go, blocks.vocab_size)
    prompt = Prompt(FAMILY, *add_tokenizer(checkpoint, draft, "sentencepiece"), special) if whole else None

    checkpoint.tie("transformer.wte.weight", _TEXT_HEAD)
    for k in range(count):
        checkpoint.tie(f"audio_embeddings.{k}.weight", f"audio_lm_heads.{k}.weight")
    text = checkpoint.take("transformer.wte.weight", blocks.vocab_size, width)
    audio = [
        frames.with_zeros(checkpoint.take(f"audio_embeddings.{k}.weight", size, width), pad + 1)
        for k, size in enumerate(sizes)
    ]
    if whole:
        embed, (_, *tables) = embedding(draft, "embed", [text, *audio], draft.dtype)
        backbone = gpt2.stack(checkpoint, draft, "transformer", "backbone", blocks, blocks.n_layer, context)
        frames.add_backbone(draft, embed, backbone)
    else:
        tables = join_tables(draft, "local.embed", audio, draft.dtype)

    # The decision feeds the slot id on whatever it decided, since a stopped frame's codes are thrown away.
    local = gpt2.stack(
        checkpoint, draft, "local_transformer", "local", blocks, config.local_transformer_layers, count + 1
    )
    head = text if checkpoint.is_copy(_TEXT_HEAD) else checkpoint.take(_TEXT_HEAD, blocks.vocab_size, width)
    decision = draft.add_weights("decision", {"head": head[[go, stop]], "feedback": text[[go, go]]}, draft.dtype)
    draws = [frames.Draw({"head": decision["head"]}, 2, decision["feedback"])]
    for k, (table, size) in enumerate(zip(tables, sizes, strict=True)):
        code_head = frames.code_head(checkpoint, draft, k, f"audio_lm_heads.{k}.weight", table, size)
        draws.append(frames.Draw({"head": code_head}, size, table))
    channels = frames.add_channels(draft, local, [], draws, pad)
    frames.finish(checkpoint, draft, r"local_transformer\.wte\.weight")

    decoder = Decoder(
        context=context,
        columns=(blocks.vocab_size, *[pad + 1] * count),
        channels=channels,
        seen_width=seen_width(pad),
        width=width,
        frames=Frames(slot_id=go, pad_code=pad, unused_code=pad, truncates=True),
        suppress_stop=checkpoint.source is None,
        backbone=whole,
    )
    codec = frames.add_codec(
        checkpoint, draft, config.audio_tokenizer_pretrained_name_or_path, count, pad, levels_clips=False
    )
    return draft.plan(FAMILY, decoder, prompt, DEFAULTS, codec)
