"""Qwen3-TTS at 12 Hz: a Qwen3 talker that takes text beside its frames and draws code 0, and a Qwen3 predictor.

A row has a column for each codebook and then one for text. The first takes the talker's control ids too.
"""

from typing import Any, Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.manifest import Column, Decoder, Frames, Index, Plan, Prompt, Stop
from .. import frames, llama, predictor
from ..checkpoint import Checkpoint
from ..codecs import qwen3_tts as codec_recipe
from ..codecs.needs import Needs
from ..codecs.registry import add_codec
from ..codecs.speaker import add_speaker_encoder
from ..conditioning import with_conditioning
from ..draft import Draft, floats
from ..layers import Size, linear
from ..programs.conditioning import VectorRow
from ..reading.qwen_tokenizer import add_qwen_tokenizer
from ..stacks import embedding, seen_width

FAMILY = "qwen3-tts"
DEFAULTS: predictor.Defaults = {
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.05,
    "min_frames": 2,
    "max_frames": 8191,
    "max_text_tokens": 0,
}
_CONTROL_IDS = 1024  # the last of the talker's code table, which it never draws but for the stop
_MARKERS = ("pad", "bos", "think", "nothink", "think_bos", "think_eos")
_ROWS_AT_ONCE = 4096


class _Transformer(llama.Config, kw_only=True):
    model_type: Any = "qwen3"  # the checkpoint has a name of its own for each


class _Talker(_Transformer, kw_only=True):
    code_predictor_config: _Transformer
    num_code_groups: frames.Codebooks
    text_vocab_size: Size
    text_hidden_size: Size
    codec_eos_token_id: Index
    codec_pad_id: Index
    codec_bos_id: Index
    codec_think_id: Index
    codec_nothink_id: Index
    codec_think_bos_id: Index
    codec_think_eos_id: Index
    codec_language_id: dict[str, Index] | None = None
    spk_id: dict[str, Index] | None = None
    spk_is_dialect: dict[str, str | bool] | None = None


class _Config(msgspec.Struct):
    talker_config: _Talker
    tts_model_type: Literal["base", "custom_voice", "voice_design"]
    tts_model_size: str = ""
    tokenizer_type: Literal["qwen3_tts_tokenizer_12hz"] = "qwen3_tts_tokenizer_12hz"
    tts_pad_token_id: Index = 151671
    tts_bos_token_id: Index = 151672
    tts_eos_token_id: Index = 151673


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    config = checkpoint.read_config(_Config)
    talker = msgspec.structs.replace(config.talker_config, model_type="qwen3")
    blocks = msgspec.structs.replace(talker.code_predictor_config, model_type="qwen3")
    whole = not draft.options.only_frame
    clones = config.tts_model_type == "base"
    count = talker.num_code_groups
    codes = blocks.vocab_size
    width = talker.hidden_size
    context = draft.options.context_within(talker.max_position_embeddings)
    if count < 2 or talker.vocab_size != codes + _CONTROL_IDS:
        raise checkpoint.unsupported(f"the talker's vocab_size must be the predictor's and {_CONTROL_IDS} more")
    ids = _prompt_ids(checkpoint, config, codes)

    # In each code column the id `codes` embeds to nothing. In the first it is the stop too, and the control ids follow.
    first = checkpoint.take("talker.model.codec_embedding.weight", talker.vocab_size, width)
    rest = "talker.code_predictor.model.codec_embedding.{}.weight"
    tables = [first[:codes], *(checkpoint.take(rest.format(k), codes, width) for k in range(count - 1))]
    prompt = None
    if whole:
        prompt = Prompt(FAMILY, *add_qwen_tokenizer(checkpoint, draft), ids, cloning="turns" if clones else "none")
        columns = [frames.with_zeros(table, codes + 1) for table in tables]
        columns[0] = torch.cat((columns[0], first[codes:]))
        embed, parts = embedding(draft, "embed", [*columns, _text_table(checkpoint, draft, talker)], draft.dtype)
        frames.add_backbone(draft, embed, llama.stack(checkpoint, draft, "talker.model", "backbone", talker, context))

    head = checkpoint.take("talker.codec_head.weight", talker.vocab_size, width)
    heads = [head[[*range(codes), talker.codec_eos_token_id]]]
    name = "talker.code_predictor.lm_head.{}.weight"
    heads += [checkpoint.take(name.format(k), codes, blocks.hidden_size) for k in range(count - 1)]
    tables[0] = frames.with_zeros(tables[0], codes + 1)
    local = llama.stack(checkpoint, draft, "talker.code_predictor.model", "local", blocks, count + 1)
    projected = {"talker.code_predictor.small_to_mtp_projection": blocks.hidden_size}
    projection = {} if blocks.hidden_size == width else linear(checkpoint, "down", projected, width, True)
    channels = predictor.add_channels(draft, local, width, projection, zip(heads, tables, strict=True), codes)

    codec = add_codec(
        checkpoint, draft, codec_recipe.NAME, Needs(count, codes, folder=codec_recipe.FOLDER, encodes=clones)
    )
    if clones:
        codec = add_speaker_encoder(checkpoint, draft, codec, width)
    frames.finish(checkpoint, draft)

    row = (*(Column("drawn", k) for k in range(count)), Column("tape", config.tts_pad_token_id))
    decoder = Decoder(
        context=context,
        columns=(talker.vocab_size + 1, *[codes + 1] * (count - 1), talker.text_vocab_size),
        channels=channels,
        seen_width=seen_width(codes),
        width=width,
        frames=Frames(
            config.tts_pad_token_id, codes, codes, False, decides=False, stop=Stop(codes), row=row, predictor=True
        ),
        suppress_stop=checkpoint.source is None,
        backbone=whole,
        speakers=tuple(talker.spk_id or ()) if config.tts_model_type == "custom_voice" else (),
    )
    defaults = predictor.sampling_defaults(checkpoint, DEFAULTS, "subtalker_", "subtalker_dosample")
    plan = draft.plan(FAMILY, decoder, prompt, defaults, codec)
    if not (whole and clones):
        return plan
    pad = draft.add_weights("voice", {"row": draft.weight(parts[-1])[config.tts_pad_token_id]}, torch.float32)
    call = draft.call("voice", VectorRow(), {"conditioning": floats(1, width)}, pad)
    return with_conditioning(draft, plan, call, size=width, of_voice=True)


def _text_table(checkpoint: Checkpoint, draft: Draft, talker: _Talker) -> Tensor:
    """[text ids, width]: every text embedding through the projection, which then never has to run."""
    inner = talker.text_hidden_size
    embeddings = checkpoint.take("talker.model.text_embedding.weight", talker.text_vocab_size, inner)
    layers = linear(checkpoint, "up", {"talker.text_projection.linear_fc1": inner}, inner, True)
    layers |= linear(checkpoint, "down", {"talker.text_projection.linear_fc2": talker.hidden_size}, inner, True)
    exact = {name: tensor.float() for name, tensor in layers.items()}
    table = torch.empty((len(embeddings), talker.hidden_size), dtype=draft.dtype)
    for rows, projected in zip(embeddings.split(_ROWS_AT_ONCE), table.split(_ROWS_AT_ONCE), strict=True):
        hidden = F.silu(F.linear(rows.float(), exact["up"], exact["up_bias"]))
        projected.copy_(F.linear(hidden, exact["down"], exact["down_bias"]))
    return table


def _prompt_ids(checkpoint: Checkpoint, config: _Config, codes: int) -> dict[str, int]:
    """What `Qwen3TtsPrompts` needs. All but the `text_` ids are of the first column."""
    talker = config.talker_config
    languages = {name.lower(): token for name, token in (talker.codec_language_id or {}).items()}
    control = {name: getattr(talker, f"codec_{name}_id") for name in _MARKERS}
    control |= {f"language.{name}": token for name, token in languages.items() if "dialect" not in name}
    control |= {f"speaker.{name}": token for name, token in (talker.spk_id or {}).items()}
    for speaker, dialect in (talker.spk_is_dialect or {}).items():
        if dialect and str(dialect).lower() not in languages:
            raise checkpoint.unsupported(f"codec_language_id lacks {dialect}, the dialect of {speaker}")
        if dialect:
            control[f"dialect.{speaker}"] = languages[str(dialect).lower()]
    text = {f"text_{name}": getattr(config, f"tts_{name}_token_id") for name in ("pad", "bos", "eos")}
    if max(*control.values(), talker.codec_eos_token_id) >= talker.vocab_size or talker.codec_eos_token_id < codes:
        raise checkpoint.unsupported("a speaker's, a language's or a marker's id lies outside the talker's table")
    if max(text.values()) >= talker.text_vocab_size:
        raise checkpoint.unsupported("a tts token id lies beyond text_vocab_size")
    follows = config.tts_model_type != "base" and config.tts_model_size != "0b6"
    moved = {name: token + (token >= codes) for name, token in control.items()}
    return moved | text | {"follows_instructions": int(follows)}
