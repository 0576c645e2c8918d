"""Text to ids and back, by whichever library the bundle's tokenizer file needs."""

import zlib
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import msgspec

from ...artifacts.errors import Error
from ...artifacts.manifest import Prompt


class Tokenizer(Protocol):
    def encode(self, text: str, *, mark: bool = False) -> list[int]:
        """With `mark`, add the tokens that the tokenizer puts around a whole text, such as BOS."""

    def decode(self, ids: list[int]) -> str: ...

    def knows(self, character: str) -> bool:
        """Whether it has tokens for a character. One that works on bytes has them for any."""
        return True


class _SentencePiece(Tokenizer):
    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(content)
        self.size = self._processor.GetPieceSize()

    def encode(self, text: str, *, mark: bool = False) -> list[int]:
        return self._processor.EncodeAsIds(text)

    def decode(self, ids: list[int]) -> str:
        return self._processor.DecodeIds(ids)

    def knows(self, character: str) -> bool:
        return self._processor.unk_id() not in self.encode(character)


class _Tokenizers(Tokenizer):
    """A tokenizer.json, without the truncation and padding that it may have been saved with."""

    def __init__(self, content: bytes) -> None:
        import tokenizers

        try:
            parts = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
            plain = msgspec.json.encode(parts | {"truncation": None, "padding": None})
            loaded = tokenizers.Tokenizer.from_str(plain.decode())
        except Exception as error:  # before 1.0 the library raises nothing more specific
            raise ValueError(error) from error
        # From 1.0 a Tokenizer only holds the settings, and its compiled form does the work.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        self.size = self._tokenizer.get_vocab_size()

    def encode(self, text: str, *, mark: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=mark).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)


class _StandIn(Tokenizer):
    """For random weights: an arbitrary id for every three bytes, which makes prompts of a realistic length."""

    def __init__(self, size: int) -> None:
        self._size = size

    def encode(self, text: str, *, mark: bool = False) -> list[int]:
        data = text.encode()
        return [zlib.crc32(data[start : start + 3]) % self._size for start in range(0, len(data), 3)]

    def decode(self, ids: list[int]) -> str:
        return " ".join(f"<{token}>" for token in ids)


class _Checked:
    """The libraries fail obscurely on half a surrogate pair, and compiled code aborts on an id beyond its table."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._knows = lru_cache(4096)(tokenizer.knows)

    def encode(self, text: str, *, mark: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = text[max(0, error.start - 20) : error.end]
            raise Error(f"A part of the prompt is not valid Unicode, at {near!r}. Pass it as UTF-8.") from error
        ids = self._tokenizer.encode(text, mark=mark)
        largest = max(ids, default=0)
        if largest >= self._size:
            raise Error(
                f"The tokenizer gave the id {largest}, and the model has {self._size}. "
                "Rebuild the bundle with the model's own tokenizer."
            )
        return ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def knows(self, character: str) -> bool:
        return self._knows(character)


def open_tokenizer(prompt: Prompt, path: Path | None, size: int) -> Tokenizer:
    """`size` is the number of ids that the model has."""
    if path is None:
        return _Checked(_StandIn(size), size)
    kind = _SentencePiece if prompt.tokenizer == "sentencepiece" else _Tokenizers
    try:
        tokenizer = kind(path.read_bytes())
    except (OSError, RuntimeError, ValueError) as error:
        raise Error(f"{path.name} is not a readable tokenizer ({error}). Fetch the model's own again.") from error
    if not 0 < tokenizer.size <= size:
        raise Error(f"{path.name} has {tokenizer.size} ids and the model has {size}. Use the model's own tokenizer.")
    return _Checked(tokenizer, size)
