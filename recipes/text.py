"""Plain decoder text models: the `llama` and `qwen3` model types, and what all text models share."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec
import torch

from ..artifacts.controls import SETTINGS, check_setting
from ..artifacts.errors import Error
from ..artifacts.manifest import Call, Channel, Decoder, Index, Plan, Prompt, Rows
from . import llama
from .checkpoint import Checkpoint
from .draft import Draft
from .layers import Shape
from .stacks import embedding, head, seen_width
from .tokenizer_files import add_tokenizer, chat_template, end_ids

_HEAD = "lm_head.weight"


class Vocabulary(Protocol):
    """What every text model's config says of its tokens."""

    vocab_size: int
    tie_word_embeddings: bool
    eos_token_id: int | list[int] | None


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    config = checkpoint.read_config(llama.Config)
    return text_model(checkpoint, draft, config.model_type, config)


def text_model(
    checkpoint: Checkpoint, draft: Draft, family: str, config: llama.Config, read_layer: llama.ReadLayer | None = None
) -> Plan:
    """A text model whose tensors are named as Llama's, or whose layers `read_layer` reads."""
    refuse_speech_options(checkpoint, draft)
    context = draft.options.context_within(config.max_position_embeddings)
    width = config.hidden_size
    tokenizer, file = add_tokenizer(checkpoint, draft, "tokenizers")
    prompt = Prompt("chat", tokenizer, file, {}, *chat_template(checkpoint))
    defaults = generation_defaults(checkpoint, config)

    embed, table = token_embedding(checkpoint, draft, config, "model.embed_tokens.weight", width)
    backbone = llama.stack(checkpoint, draft, "model", "backbone", config, context, read_layer=read_layer)
    draft.routines["prefill"] = [embed, *backbone.prefill()]
    draft.routines["backbone"] = [embed, *backbone.step()]
    decoder = token_decoder(checkpoint, draft, config, backbone.shape, context, {"head": table, **backbone.norm})
    checkpoint.finish(r".*\.rotary_emb\.inv_freq")
    return draft.plan(family, decoder, prompt, defaults)


def refuse_speech_options(checkpoint: Checkpoint, draft: Draft) -> None:
    options = draft.options
    for option, given in (
        ("--codec", options.codec not in (None, "none")),
        ("--only frame", options.only_frame),
    ):
        if given:
            raise Error(f"{checkpoint.name} is a text model and has no use for {option}. Leave it out.")


def token_embedding(
    checkpoint: Checkpoint, draft: Draft, config: Vocabulary, name: str, width: int
) -> tuple[Call, Rows]:
    """Add the table `name`. One that is tied may be stored under the head's name alone."""
    if config.tie_word_embeddings:
        checkpoint.tie(name, _HEAD)
    embed, (table,) = embedding(draft, "embed", [checkpoint.take(name, config.vocab_size, width)], draft.dtype)
    return embed, table


def token_decoder(
    checkpoint: Checkpoint,
    draft: Draft,
    config: Vocabulary,
    shape: Shape,
    context: int,
    weights: dict[str, str | Rows],
    *,
    limit: int | None = None,
    ranks: bool = False,
) -> Decoder:
    """Add the head. `weights` has the final norm, and as `head` the embedding, unless the checkpoint has another."""
    size = config.vocab_size
    if not config.tie_word_embeddings or not checkpoint.is_copy(_HEAD):
        stored = checkpoint.take(_HEAD, size, shape.width).to(draft.dtype)
        if stored.is_meta or not torch.equal(stored, draft.weight(weights["head"])):
            weights = weights | draft.add_weights("token", {"head": stored})
    draft.routines["channel.0"] = [head(draft, "token.head", shape, weights, size, ranks=ranks)]
    channels = (Channel("channel.0", size, limit or size),)
    return Decoder(context, (size,), channels, seen_width(size), shape.width, penalise_prompt=True, ranks=ranks)


def generation_defaults(
    checkpoint: Checkpoint, config: Vocabulary, usual: Mapping[str, float] | None = None, stops: Sequence[int] = ()
) -> dict[str, int | float | list[int]]:
    """The publisher's generation settings, completed as transformers completes them. Random weights never stop.

    `usual` is the family's sampling where the publisher gives none, and `stops` are its stop ids beside theirs.
    The tokenizer's end tokens stop too, since a fine-tune often keeps its base's configs.
    """
    defaults: dict[str, int | float | list[int]] = {"temperature": 0.0, "max_tokens": 256, "stop_ids": []}
    if checkpoint.source is None:
        return {**defaults, **(usual or {})}
    given: dict[str, Any] = checkpoint.source.json("generation_config.json", optional=True)
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("do_sample"):
        given = {"temperature": 1.0, "top_k": 50} | given
    elif usual and "do_sample" not in given:
        given = {**usual, **given}
    else:
        given["temperature"] = 0.0
    try:
        defaults |= {name: check_setting(name, given[name]) for name in SETTINGS if name in given}
        stop = msgspec.convert(given.get("eos_token_id", config.eos_token_id), Index | list[Index] | None)
    except (Error, msgspec.ValidationError) as error:
        raise Error(f"generation_config.json in {checkpoint.name} needs correcting: {error}") from error
    stop_ids = [stop] if isinstance(stop, int) else stop or []
    stop_ids = list(dict.fromkeys((*stops, *stop_ids, *end_ids(checkpoint))))
    return defaults | {"stop_ids": [token for token in stop_ids if token < config.vocab_size]}
