"""A checkpoint's tokenizer and chat template, copied into the bundle."""

from typing import Literal

from ..artifacts.errors import Error
from .checkpoint import Checkpoint
from .draft import Draft

Kind = Literal["sentencepiece", "tokenizers", "stand-in"]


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
    tokens = {name: value for name, value in config.items() if name.endswith("_token")}
    spelt = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
    return template, {name: value for name, value in spelt.items() if isinstance(value, str)}
