"""MOSS-TTS-Local v1.5: a Qwen3 backbone once a frame, then one GPT-2-style layer whose first step also decides.

Where the two widths differ, as in LAION's "Small" model, a matrix bridges each direction.
"""

import re
from typing import Literal

import msgspec
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Decoder, Frames, Index, Plan, Prompt
from .. import frames, gpt2, llama
from ..checkpoint import Checkpoint
from ..draft import Draft
from ..layers import Depth
from ..released import CODEC_V2
from ..stacks import embedding, join_tables, seen_width
from ..tokenizer_files import add_tokenizer

FAMILY = "moss-tts-local-v1.5"
DEFAULTS: dict[str, int | float | list[int]] = {
    "temperature": 1.7,
    "top_k": 25,
    "top_p": 0.8,
    "stop_temperature": 1.0,
    "stop_top_k": 50,
    "stop_top_p": 1.0,
    "max_frames": 4096,
    "max_text_tokens": 0,
}
SMALL_DEFAULTS = DEFAULTS | {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 0.95,
    "guidance": 1.5,
    "mono": 1,
    "max_text_tokens": 120,  # LAION speaks at most that many words at a time
}
SMALL_PROMPTS = "humaneness-voice"
_TEXT_TABLE = "transformer.embed_tokens.weight"
_TEXT_HEAD = "text_lm_head.weight"
_KNOWN = re.compile(
    r"(transformer\.(embed_tokens|layers)|local_transformer\.h|audio_embeddings|audio_lm_heads|(local_)?text_lm_head)\..*"
)


class _Config(msgspec.Struct):
    gpt2_config: gpt2.Config
    qwen3_config: llama.Config | None = None
    language_config: llama.Config | None = None
    n_vq: frames.Codebooks = 12
    audio_vocab_size: frames.Codes = 1024
    audio_codebook_sizes: list[frames.Codes] | None = None
    audio_pad_code: frames.Codes | None = None
    audio_pad_token_id: frames.Codes = 1024
    local_text_head_mode: Literal["binary", "full_vocab"] = "binary"
    local_transformer_layers: Depth | None = None
    im_start_token_id: Index = 151644
    im_end_token_id: Index = 151645
    audio_start_token_id: Index = 151669
    audio_end_token_id: Index = 151670
    audio_user_slot_token_id: Index = 151654
    audio_assistant_gen_slot_token_id: Index | None = None
    audio_assistant_slot_token_id: Index = 151656
    audio_tokenizer_name_or_path: str | None = None


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    config = checkpoint.read_config(_Config)
    whole = not draft.options.only_frame
    language = config.qwen3_config or config.language_config
    blocks = config.gpt2_config
    if language is None:
        raise checkpoint.unsupported("it has neither qwen3_config nor language_config")
    width = language.hidden_size
    bridged = language.hidden_size != blocks.n_embd
    count = config.n_vq
    pad = config.audio_pad_code or config.audio_pad_token_id
    context = draft.options.context_within(language.max_position_embeddings, 4096)
    sizes = frames.codebook_sizes(
        checkpoint, config.audio_codebook_sizes or [config.audio_vocab_size] * count, count, pad
    )
    go = config.audio_assistant_gen_slot_token_id
    go = config.audio_assistant_slot_token_id if go is None else go
    special = frames.special_ids(checkpoint, config, go, language.vocab_size)
    builder = SMALL_PROMPTS if bridged else FAMILY
    prompt = Prompt(builder, *add_tokenizer(checkpoint, draft, "tokenizers"), special) if whole else None

    checkpoint.tie(_TEXT_TABLE, _TEXT_HEAD)
    for k in range(count):
        checkpoint.tie(f"audio_embeddings.{k}.weight", f"audio_lm_heads.{k}.weight")
    to_local, to_backbone = _bridges(checkpoint, width, blocks.n_embd) if bridged else ("", "")
    audio = [
        frames.with_zeros(checkpoint.take(f"audio_embeddings.{k}.weight", size, blocks.n_embd), pad + 1)
        for k, size in enumerate(sizes)
    ]
    tables = join_tables(draft, "local.embed", audio, draft.dtype) if bridged or not whole else []
    if whole:
        if bridged:  # linear, so it is applied to the tables once and for all
            down = checkpoint.take(to_backbone, width, blocks.n_embd).float()
            audio = [table.float() @ down.T for table in audio]
        text = checkpoint.take(_TEXT_TABLE, language.vocab_size, width)
        embed, (_, *shared) = embedding(draft, "embed", [text, *audio], draft.dtype)
        tables = tables or shared
        del text
        frames.add_backbone(draft, embed, llama.stack(checkpoint, draft, "transformer", "backbone", language, context))

    entry = []
    if bridged:
        up = checkpoint.take(to_local, blocks.n_embd, width)
        entry.append(frames.adapter(draft, "local.bridge", {"down": up}, width))
    layers = config.local_transformer_layers or blocks.n_layer
    local = gpt2.stack(checkpoint, draft, "local_transformer", "local", blocks, layers, count + 1)
    decision = _stop_head(checkpoint, config, language, [go, config.audio_end_token_id])
    draws = [frames.Draw(draft.add_weights("decision", {"head": decision}, draft.dtype), 2, None)]
    for k, (table, size) in enumerate(zip(tables, sizes, strict=True)):
        head = frames.code_head(checkpoint, draft, k, f"audio_lm_heads.{k}.weight", table, size)
        draws.append(frames.Draw({"head": head}, size, table))
    channels = frames.add_channels(draft, local, entry, draws, pad)
    skipped = [_TEXT_HEAD]
    if bridged:  # Small also holds a score conditioner, under names that are not published, which nothing calls
        left = checkpoint.untaken()
        skipped += [to_backbone, *set(left).difference(frames.within_taken_modules(checkpoint, left))]
    frames.finish(checkpoint, draft, *map(re.escape, skipped))

    decoder = Decoder(
        context=context,
        columns=(language.vocab_size, *[pad + 1] * count),
        channels=channels,
        seen_width=seen_width(pad),
        width=width,
        frames=Frames(slot_id=go, pad_code=pad, unused_code=pad, truncates=False),
        suppress_stop=checkpoint.source is None,
        backbone=whole,
    )
    draft.batches = (1, 2)  # this family is run with guidance, which takes two rows
    codec = frames.add_codec(checkpoint, draft, config.audio_tokenizer_name_or_path or CODEC_V2, count, pad)
    return draft.plan(FAMILY, decoder, prompt, _small_defaults(checkpoint) if bridged else DEFAULTS, codec)


def _stop_head(checkpoint: Checkpoint, config: _Config, language: llama.Config, ids: list[int]) -> Tensor:
    width = config.gpt2_config.n_embd
    if config.local_text_head_mode == "binary":
        return checkpoint.take("local_text_lm_head.weight", 2, width)
    name = _TEXT_TABLE if checkpoint.is_copy(_TEXT_HEAD) else _TEXT_HEAD
    return checkpoint.take(name, language.vocab_size, width)[ids]


def _bridges(checkpoint: Checkpoint, width: int, local_width: int) -> tuple[str, str]:
    """The names of the matrices to the local transformer and back. They are not published, so their shapes tell."""
    unknown = [name for name in checkpoint.untaken() if not _KNOWN.fullmatch(name)]
    if not checkpoint.untaken():  # no file gives any names
        return "bridge.to_local.weight", "bridge.to_backbone.weight"

    def find(*shape: int) -> str:
        found = [name for name in unknown if checkpoint.shape_of(name) == shape]
        if len(found) != 1:
            raise Error(
                f"The backbone and the local transformer of {checkpoint.name} differ in width, so it needs exactly one "
                f"bridge of shape {list(shape)}, and it has {', '.join(found) or 'none'}. "
                "Check its config, or name the bridges in a recipe of your own (--recipe)."
            )
        return found[0]

    return find(local_width, width), find(width, local_width)


def _small_defaults(checkpoint: Checkpoint) -> dict[str, int | float | list[int]]:
    tuned = any(adapter.is_laion and adapter.weight for adapter in checkpoint.adapters)
    return SMALL_DEFAULTS | {"temperature": 0.7, "guidance": 2.0} if tuned else SMALL_DEFAULTS
