"""GitHub's Markdown around text that users chose: names of folders, models and tensors, and messages that hold them.

Such text goes into code spans and blocks. A backslash would not do, since it stops no mention, link or emoji.
"""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from ...artifacts.atomic import new_file

# A word or a number that no renderer reads anything into.
_PLAIN = re.compile(r"\(?(?:[A-Za-z]+(?:[-'][a-z]+)*\d{0,2}|[+-]?\d{1,6}(?:\.\d+)?(?:e[+-]\d+)?%?)[),.:;]*", re.ASCII)
# So that a summary fits in a comment.
_MOST_LINES = 60
_LONGEST_LINE = 400


def code(value: str) -> str:
    shown = _printable(value)
    ticks = _ticks(shown, 1)
    padding = " " if shown != shown.strip("` ") or not shown else ""
    return f"{ticks}{padding}{shown}{padding}{ticks}"


def text(value: str) -> str:
    """Prose for the rest of a line that has begun. Whatever is more than plain words is set as code."""
    runs = groupby(value.split(), key=lambda word: bool(_PLAIN.fullmatch(word)))
    return " ".join(" ".join(words) if plain else code(" ".join(words)) for plain, words in runs)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = [[text(cell).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def folded(title: str, lines: Sequence[str]) -> str:
    """Lines under a title of ours that opens them."""
    shown = [_printable(line)[:_LONGEST_LINE] for line in lines[:_MOST_LINES]]
    if len(lines) > _MOST_LINES:
        shown.append(f"and {len(lines) - _MOST_LINES} more")
    body = "\n".join(shown)
    ticks = _ticks(body, 3)
    return f"<details><summary>{title}</summary>\n\n{ticks}text\n{body}\n{ticks}\n\n</details>"


def write(path: str | os.PathLike[str], document: str) -> None:
    with new_file(path) as draft:
        draft.write_text(document, encoding="utf-8")


def _printable(value: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in value)


def _ticks(content: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", content))])
