"""What differs from one writing system to another."""

import re
from collections.abc import Iterable
from typing import TypeVar

import regex

Slice = TypeVar("Slice", bound=str)

LINE_BREAKS = "\n\r\v\f\x85\u2028\u2029"
# Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese are written without spaces between words.
UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff"
_NO_SPACE_NEEDED = re.compile(rf"[\s{UNSPACED}]")
_IDEOGRAPHIC = re.compile(r"[\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]{2}")
_WIDE_MARKS = tuple("。，、；：！？")  # each has its own space
_WHITE_SPACE = re.compile(r"\s{2,}|[^\S ]")
_NOT_LETTERS = re.compile(r"[\W_]+")
_SCRIPTS = {
    "ja": r"[\p{Hiragana}\p{Katakana}]",
    "ko": r"\p{Hangul}",
    "zh": r"\p{Han}",
    "ru": r"\p{Cyrillic}{2}",
    "el": r"\p{Greek}{2}",
    "hi": r"\p{Devanagari}",
    "ar": r"\p{Arabic}",
    "hy": r"\p{Armenian}",
    "und": r"[^\P{L}\p{Latin}\p{Common}]{2}",
}
_SCRIPT_PATTERNS = {language: regex.compile(pattern) for language, pattern in _SCRIPTS.items()}
_SHORTEST = 12  # letters: about three words, or four Chinese characters


def is_speakable(text: str) -> bool:
    return any(character.isalnum() for character in text)


def speakable_groups(slices: Iterable[Slice]) -> list[list[Slice]]:
    """Marks with no word among them go with the slice before, or at the start with the one after."""
    groups: list[list[Slice]] = [[]]
    speaks = False
    for text in slices:
        if is_speakable(text):
            if speaks:
                groups.append([])
            speaks = True
        groups[-1].append(text)
    return groups


def letters(text: str) -> int:
    """The bytes of its letters and digits. In most scripts, about fourteen are said in a second."""
    return len(_NOT_LETTERS.sub("", text).encode(errors="replace"))


def worth_saying(text: str) -> bool:
    """Whether it is more than a fragment, of which a model may make noise."""
    return letters(text) >= _SHORTEST


def language_by_script(text: str) -> str | None:
    """The likeliest language of a text that has a script other than Latin, or `und` if that tells none."""
    if text.isascii():
        return None
    return next((language for language, pattern in _SCRIPT_PATTERNS.items() if pattern.search(text)), None)


def unwrapped(text: str) -> str:
    """With each line break as a space, or as nothing in Chinese and Japanese."""

    def joint(space: re.Match[str]) -> str:
        if not any(character in LINE_BREAKS for character in space[0]):
            return space[0]
        sides = text[space.start() - 1 : space.start()] + text[space.end() : space.end() + 1]
        return "" if _IDEOGRAPHIC.match(sides) or sides.startswith(_WIDE_MARKS) else " "

    return _WHITE_SPACE.sub(joint, text)


def after_transcript(transcript: str, text: str) -> str:
    """The words of a clip and the text that continues it, with one space between them in scripts that use spaces."""
    seam = transcript[-1:] + text[:1]
    if len(seam) < 2 or _NO_SPACE_NEEDED.search(seam):
        return transcript + text
    return f"{transcript} {text}"


def one_line(transcript: str) -> str:
    """A transcript without what a file adds to it: a byte-order mark, and line breaks."""
    return unwrapped(transcript.replace("\ufeff", "").strip(LINE_BREAKS))
