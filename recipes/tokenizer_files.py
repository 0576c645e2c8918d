"""A checkpoint's tokenizer and chat template, copied into the bundle."""

from typing import Any, Literal

import msgspec

from ..artifacts.errors import Error
from ..artifacts.manifest import Index
from .checkpoint import Checkpoint
from .draft import Draft

Kind = Literal["sentencepiece", "tokenizers", "stand-in"]
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>")  # of ChatML, Llama 3, Phi and Gemma


class _Token(msgspec.Struct):
    id: Index
    content: str


class _Vocabulary(msgspec.Struct):
    vocab: dict[str, Index] | list[tuple[str, float]] = {}  # a unigram model lists its pieces, with their scores


class _TokenizerFile(msgspec.Struct):
    model: _Vocabulary
    added_tokens: list[_Token] = []


def add_tokenizer(checkpoint: Checkpoint, draft: Draft, kind: Kind) -> tuple[Kind, str | None]:
    """Returns the tokenizer's kind and file. Random weights come with no files, and get a stand-in."""
    source = checkpoint.source
    if source is None:
        return "stand-in", None
    file = "tokenizer.model" if kind == "sentencepiece" else "tokenizer.json"
    draft.files[file] = source.read(file) if kind == "sentencepiece" else source.text(file).encode()
    return kind, file


def chat_template(checkpoint: Checkpoint) -> tuple[str | None, dict[str, str]]:
    """The chat template, if there is one, and the special tokens that it may name."""
    source = checkpoint.source
    if source is None:
        return None, {}
    config = source.json("tokenizer_config.json", optional=True)
    template = source.text("chat_template.jinja") if source.find("chat_template.jinja") else config.get("chat_template")
    if isinstance(template, list):
        named = {item.get("name"): item.get("template") for item in template if isinstance(item, dict)}
        template = named.get("default", template)
    if not isinstance(template, str | None):
        raise Error(f"tokenizer_config.json in {checkpoint.name} has no default chat_template. Add or remove one.")
    return template, _special_tokens(config)


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    tokens = {name: value for name, value in config.items() if name.endswith("_token")}
    spelt = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
    return {name: value for name, value in spelt.items() if isinstance(value, str)}


def end_ids(checkpoint: Checkpoint) -> list[int]:
    """The ids of the tokenizer's end token, and of the token with which its chat template ends a turn."""
    source = checkpoint.source
    if source is None or not source.has("tokenizer.json"):
        return []
    template, special = chat_template(checkpoint)
    special = _special_tokens(source.json("special_tokens_map.json", optional=True)) | special
    ends = [special.get("eos_token"), *(token for token in _TURN_ENDS if token in (template or ""))]
    ids = token_ids(checkpoint)
    return [ids[token] for token in ends if token in ids]


def token_ids(checkpoint: Checkpoint) -> dict[str, int]:
    """Every token of tokenizer.json, by its spelling."""
    assert checkpoint.source is not None
    try:
        file = msgspec.convert(checkpoint.source.json("tokenizer.json"), _TokenizerFile)
    except msgspec.ValidationError as error:
        raise Error(f"tokenizer.json in {checkpoint.name} is damaged ({error}). Fetch the model's own.") from error
    vocabulary = file.model.vocab
    if isinstance(vocabulary, list):
        vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
    return vocabulary | {token.content: token.id for token in file.added_tokens}
