"""Qwen2's tokenizer, for a checkpoint that has its vocabulary and merges and no tokenizer.json."""

import json

import msgspec

from ...artifacts.errors import Error
from ..checkpoint import Checkpoint
from ..draft import Draft
from ..tokenizer_files import Kind, add_tokenizer

_FILE = "tokenizer.json"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


class _Added(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


def add_qwen_tokenizer(checkpoint: Checkpoint, draft: Draft) -> tuple[Kind, str | None]:
    """Returns the tokenizer's kind and file, as `add_tokenizer` does."""
    source = checkpoint.source
    if source is None or (source.find("vocab.json") is None and source.find(_FILE)):
        return add_tokenizer(checkpoint, draft, "tokenizers")
    try:
        added = msgspec.convert(
            source.json("tokenizer_config.json").get("added_tokens_decoder"), dict[int, _Added], str_keys=True
        )
    except msgspec.ValidationError as error:
        raise Error(
            f"tokenizer_config.json in {checkpoint.name} has no sound added_tokens_decoder ({error}). "
            "Fetch the model's own."
        ) from error
    merges = [
        line for line in source.text("merges.txt").split("\n") if line.strip() and not line.startswith("#version")
    ]
    split = {"type": "Split", "pattern": {"Regex": _WORDS}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": token, **msgspec.structs.asdict(added[token])} for token in sorted(added)],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTES]},
        "post_processor": _BYTES,
        "decoder": _BYTES,
        "model": {"type": "BPE", "vocab": source.json("vocab.json"), "merges": [line.split() for line in merges]},
    }
    draft.files[_FILE] = json.dumps(tokenizer).encode()
    return "tokenizers", _FILE
