"""The texts to speak: the built-in set, a file with one on each line, or a list."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ...artifacts.errors import Error
from ...artifacts.paths import user_path

Texts = str | os.PathLike[str] | Iterable[str] | None

MOST_TEXTS = 1000
MOST_CHARACTERS = 1000  # of one text: about a minute of speech
MOST_BYTES = 2**20
_BUILT_IN = Path(__file__).with_name("english.txt")


def read_texts(source: Texts = None) -> list[str]:
    """The texts of a file, of a list, or by default the built-in ones. Blank lines are passed over."""
    if source is None:
        source = _BUILT_IN
    if isinstance(source, str | os.PathLike):
        return _checked(_read_lines(source), "line", os.fspath(source))
    if not isinstance(source, Iterable):
        raise Error(f"texts must be a file's path or a list of strings, not {type(source).__name__}.")
    return _checked(source, "item", "The list of texts")


def _read_lines(path: str | os.PathLike[str]) -> list[str]:
    try:
        with user_path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Give a file with one text on each line.") from error
    if len(content) > MOST_BYTES:
        raise Error(f"{path} is larger than the limit of 1 MiB. Evaluate a sample of it.")
    try:
        return content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def _checked(lines: Iterable[object], unit: str, name: str) -> list[str]:
    texts = []
    for number, line in enumerate(lines, start=1):
        place = f"{name}, {unit} {number},"
        if not isinstance(line, str):
            raise Error(f"{place} is {type(line).__name__}. Give strings.")
        text = unicodedata.normalize("NFC", " ".join(line.split()))
        if not text:
            continue
        if len(text) > MOST_CHARACTERS:
            raise Error(f"{place} has {len(text)} characters, and the limit is {MOST_CHARACTERS}. Divide it.")
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
            raise Error(f"{place} holds control characters. Save it as plain UTF-8 text.")
        if not any(character.isalnum() for character in text):
            raise Error(f"{place} has nothing to say: {text[:40]!r}. Remove it.")
        texts.append(text)
        if len(texts) > MOST_TEXTS:
            raise Error(f"{name} has more than the limit of {MOST_TEXTS} texts. Evaluate a sample of it.")
    if not texts:
        raise Error(f"{name} is empty. Give one text on each line, or leave it out to use the built-in texts.")
    return texts
