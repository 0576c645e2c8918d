"""The text files that people give: books, lines, tables and transcripts."""

import os
from pathlib import Path
from typing import BinaryIO

from ...artifacts.errors import Error

MOST_BYTES = 256 * 2**20


def read_text_file(path: str | os.PathLike[str], most: int = MOST_BYTES) -> str:
    try:
        with Path(path).open("rb") as file:
            return read_stream(file, os.fspath(path), most)
    except (OSError, ValueError) as error:
        raise Error(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from error


def read_stream(file: BinaryIO, name: str, most: int = MOST_BYTES) -> str:
    """The text of a file or a pipe. One of more than `most` bytes is refused without being read to its end."""
    try:
        data = file.read(most + 1)
    except OSError as error:
        raise Error(f"{name} cannot be read: {error.strerror}. Give a text file.") from error
    if len(data) > most:
        raise Error(f"{name} is larger than the limit of {most / 2**20:g} MiB. Split it.")
    return decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Every line end becomes a line feed."""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except UnicodeDecodeError as error:
        raise Error(f"{name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise Error(f"{name} has NUL characters, as UTF-16 with no byte-order mark does. Save it as UTF-8 text.")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")  # joined files have a mark each
