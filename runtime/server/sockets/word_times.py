"""When each word is said, as far as the times of sentences tell."""

import re
from collections.abc import Iterable
from itertools import accumulate

from ...segments import Segment

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[{_IDEOGRAPHS}][^\w\s]*|[^\s{_IDEOGRAPHS}]+")  # Chinese and Japanese go by the character
_LETTERS_A_DIGIT = 4
_LETTERS_A_PAUSE = 3


def word_times(segments: Iterable[Segment]) -> list[Segment]:
    """The words as they were written. Each gets a share of its sentence's time by its length."""
    timed: list[Segment] = []
    for segment in segments:
        words = _WORD.findall(segment.text)
        letters = [0, *accumulate(map(_letters, words))]
        times = [segment.start + (segment.end - segment.start) * count / max(1, letters[-1]) for count in letters]
        timed += map(Segment, words, times, times[1:])
    return timed


def _letters(word: str) -> int:
    """How long a word takes to say, in letters."""
    spoken = sum(_LETTERS_A_DIGIT if character.isdigit() else character.isalnum() for character in word)
    return 1 + spoken + (0 if word[-1].isalnum() else _LETTERS_A_PAUSE)
