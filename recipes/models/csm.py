"""CSM in transformers' layout: a Llama backbone that draws code 0, a Llama depth decoder for the others, and Mimi.

A row has a column for each codebook and then one for text, and uses either the text or the codes.
"""

from typing import Any

import msgspec
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Column, Decoder, Frames, Index, Plan, Prompt, Stop
from .. import frames, llama, predictor
from ..checkpoint import Checkpoint
from ..codecs.needs import Needs
from ..codecs.registry import add_codec
from ..draft import Draft
from ..layers import Positive, Size
from ..released import MIMI
from ..stacks import embedding, seen_width
from ..tokenizer_files import add_tokenizer, chat_template

FAMILY = "csm"
DEFAULTS: predictor.Defaults = {"temperature": 0.9, "top_k": 50, "top_p": 1.0, "max_frames": 1125, "max_text_tokens": 0}
_CODEC = "codec_model."
_EMBEDDINGS = "backbone_model.embed_tokens.embed_audio_tokens.weight"
_DEPTH_EMBEDDINGS = "depth_decoder.model.embed_tokens.weight"


class _Transformer(llama.Config, kw_only=True):
    model_type: Any = "llama"  # the checkpoint has a name of its own for each
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 500000.0


class _Config(_Transformer, kw_only=True):
    depth_decoder_config: _Transformer
    codec_config: dict[str, Any] = msgspec.field(default_factory=dict)
    num_codebooks: frames.Codebooks = 32
    text_vocab_size: Size = 128256
    codebook_eos_token_id: Index = 0
    tie_codebooks_embeddings: bool = True


class _Codec(msgspec.Struct):
    codebook_size: frames.Codes = 2048


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    config = msgspec.structs.replace(checkpoint.read_config(_Config), model_type="llama")
    depth = msgspec.structs.replace(config.depth_decoder_config, model_type="llama")
    mimi = checkpoint.part(_CODEC, {"model_type": "mimi", **config.codec_config})
    whole = not draft.options.only_frame
    count = config.num_codebooks
    width = config.hidden_size
    context = draft.options.context_within(config.max_position_embeddings)
    # The vocabulary has a few ids beyond the codec's codes. They could not be decoded, so they are never drawn.
    codes = min(config.vocab_size, mimi.read_config(_Codec).codebook_size)
    if count < 2 or depth.vocab_size != config.vocab_size or config.codebook_eos_token_id >= codes:
        raise checkpoint.unsupported("both transformers must have one vocab_size, and the end must be a code")

    def tables(name: str) -> list[Tensor]:
        joined = checkpoint.take(name, count * config.vocab_size, width)
        return [table[:codes] for table in joined.chunk(count)]

    if config.tie_codebooks_embeddings:
        checkpoint.tie(_EMBEDDINGS, _DEPTH_EMBEDDINGS)
    audio = tables(_EMBEDDINGS)
    fed_back = (
        audio
        if config.tie_codebooks_embeddings and checkpoint.is_copy(_DEPTH_EMBEDDINGS)
        else tables(_DEPTH_EMBEDDINGS)
    )
    prompt = None
    if whole:
        prompt = _prompt(checkpoint, draft, config)
        text = checkpoint.take("embed_text_tokens.weight", config.text_vocab_size, width)
        columns = [frames.with_zeros(table, len(table) + 1) for table in (*audio, text)]
        embed, _ = embedding(draft, "embed", columns, draft.dtype)
        del text, columns
        frames.add_backbone(draft, embed, llama.stack(checkpoint, draft, "backbone_model", "backbone", config, context))

    later = checkpoint.take("depth_decoder.codebooks_head.weight", count - 1, depth.hidden_size, config.vocab_size)
    heads = [checkpoint.take("lm_head.weight", config.vocab_size, width), *later.transpose(1, 2)]
    local = llama.stack(checkpoint, draft, "depth_decoder.model", "local", depth, count + 1)
    projection = {
        "down": checkpoint.take("depth_decoder.model.inputs_embeds_projector.weight", depth.hidden_size, width)
    }
    codebooks = zip((head[:codes] for head in heads), fed_back, strict=True)
    channels = predictor.add_channels(draft, local, width, projection, codebooks, codes)

    carries = checkpoint.source is None or any(name.startswith(_CODEC) for name in checkpoint.untaken())
    codec = add_codec(checkpoint, draft, mimi if carries else MIMI, Needs(count, codes))
    frames.finish(checkpoint, draft, r"codec_model\..*")

    no_text = config.text_vocab_size
    row = (*(Column("drawn", k) for k in range(count)), Column("constant", no_text))
    stop = Stop(config.codebook_eos_token_id, channels=count - 1)  # transformers does not look at the last
    decoder = Decoder(
        context=context,
        columns=(*[codes + 1] * count, no_text + 1),
        channels=channels,
        seen_width=seen_width(codes),
        width=width,
        frames=Frames(no_text, codes, codes, False, decides=False, stop=stop, row=row, predictor=True),
        suppress_stop=checkpoint.source is None,
        backbone=whole,
        speakers=("0", "1"),
    )
    defaults = predictor.sampling_defaults(checkpoint, DEFAULTS, "depth_decoder_", "depth_decoder_do_sample")
    return draft.plan(FAMILY, decoder, prompt, defaults, codec)


def _prompt(checkpoint: Checkpoint, draft: Draft, config: _Config) -> Prompt:
    tokenizer = add_tokenizer(checkpoint, draft, "tokenizers")
    _, special = chat_template(checkpoint)
    marks = {name: special.get(name, "") for name in ("bos_token", "eos_token")}
    if checkpoint.source is not None and not all(marks.values()):
        raise Error(f"tokenizer_config.json in {checkpoint.name} must name a bos_token and an eos_token. Add them.")
    return Prompt(FAMILY, *tokenizer, special_tokens=marks, cloning="turns")
