"""Where to cut a sentence that is too long."""

import re
from collections.abc import Callable, Iterator

import regex

from .scripts import UNSPACED, is_speakable, worth_saying
from .tags import TAG

Count = Callable[[str], int]

CLOSERS = "\"'”’»›)]}）】》〉」』"
_NUMBER = re.compile(r"(?:(?<![\w.])\.)?\d+(?:[.,:]\d+)*")
_CLOSED = f"[{regex.escape(CLOSERS)}]*+"
# The places to cut at, from the best. Within a sentence, a word that ends in a dot is an abbreviation.
_PLACES = [
    regex.compile(pattern)
    for pattern in (
        rf"(?:(?<!\w\.)[,;:!?…،؛፣၊]|\.\.\.|\.(?={_CLOSED}(?<!\.))){_CLOSED}\s++|[，、；：]{_CLOSED}\s*+|[—–]\s++|—(?=\w)",
        r"(?<![\s\p{Ps}«]|\w\.,?)(?<!\b\p{Lu}\w{1,12}(?=\s+\p{Lu}))\s++",  # not within a name
        r"(?<!\s|\w\.,?)\s++",
    )
]
_SPACE = regex.compile(r"(?<!\s|\w\.,?)\s++|\s*+\Z")
_UNSPACED = re.compile(f"[{UNSPACED}]")
# A cluster, with a Thai or Lao vowel that is written before it, and what is stacked under it.
_SYLLABLE = regex.compile(
    r"(?:\p{Logical_Order_Exception}*\X(?<=\p{InSC=Invisible_Stacker}|\p{InSC=Virama}))*"
    r"\p{Logical_Order_Exception}*\X[\u0e30\u0e32\u0eb0\u0eb2]?"
)
_MARKS_ALONE = regex.compile(r"[^\p{L}\p{N}\p{Ps}\p{Pi}\s]*+\s*+")
OVERRUN = 48  # characters that a part may have beyond its length, so that a word or an address stays whole


def inside_numbers(text: str) -> set[int]:
    """The places where a cut would divide a number such as 3.5, 1,000 or 12:30."""
    return _inside(_NUMBER, text)


def best_cut(text: str, most: int, *, whole_words: bool = True) -> int:
    """Where a part of `most` characters is best ended: at a clause, a word or a cluster.

    It looks no more than OVERRUN beyond, and divides no number or tag that ends within that. With `whole_words`, it
    goes that far to keep a single word whole.
    """
    text = text[: most + OVERRUN]
    barred = inside_numbers(text) | _inside(TAG, text)
    for pattern in _PLACES:
        places = [found.end() for found in pattern.finditer(text) if found.end() not in barred]
        places = [place for place in places if len(text[:place].rstrip()) <= most and place < len(text)]
        if places and worth_saying(text[: places[-1]]):
            return places[-1]
    in_a_word = not _UNSPACED.search(text, max(0, most - 1), most + 1)
    if places and is_speakable(text[: places[-1]]) and (in_a_word or 2 * places[-1] > most):
        return places[-1]
    for space in _SPACE.finditer(text, most) if in_a_word and whole_words else ():
        if (
            space.end() not in barred
            and space.start() < most + OVERRUN
            and not _UNSPACED.search(text, most, space.end())
        ):
            return space.end()
    ends = [found.end() for found in _SYLLABLE.finditer(text) if found.end() not in barred]
    cut = max((end for end in ends if end <= most), default=ends[0])
    return _MARKS_ALONE.match(text, cut).end()  # no part starts with a mark


def cuts_to_fit(text: str, count: Count, budget: int) -> Iterator[int]:
    """The end of each part of about `budget` at most. The work for a part depends on its own length alone."""
    start = 0
    guess = 4 * budget
    while start < len(text):
        guess = _longest_fit(text, start, count, budget, guess)
        if start + guess >= len(text):
            break
        window = text[start : start + guess + OVERRUN]
        cut = best_cut(window, guess)
        if cut > guess and count(window[:cut]) > budget + OVERRUN:  # its characters take many tokens each
            cut = best_cut(window, guess, whole_words=False)
        if len(text) - start - cut < OVERRUN and is_speakable(text[start + cut :]):
            cut = _without_orphan(text[start:], cut, count, budget)
        start += cut
        if start < len(text):
            yield start
    yield len(text)


def cut_to_fit(text: str, count: Count, budget: int) -> Iterator[str]:
    """The parts that `cuts_to_fit` gives, stripped."""
    start = 0
    for end in cuts_to_fit(text, count, budget):
        if text[start:end].strip():
            yield text[start:end].strip()
        start = end


def _without_orphan(text: str, cut: int, count: Count, budget: int) -> int:
    """An earlier cut, if this one leaves a last word or two alone."""
    if worth_saying(text[cut:]):
        return cut
    earlier = best_cut(text, max(1, cut * 2 // 3))
    whole_words = text[earlier - 1].isspace()
    return earlier if whole_words and worth_saying(text[:earlier]) and count(text[earlier:]) <= budget else cut


def _longest_fit(text: str, start: int, count: Count, budget: int, guess: int) -> int:
    """How many characters from `start` fit, and at least one. It doubles a guess, and then bisects."""
    left = len(text) - start
    fitting = 1
    beyond = min(guess + 1, left)
    while count(text[start : start + beyond].strip()) <= budget:
        if beyond == left:
            return left
        fitting = beyond
        beyond = min(2 * beyond, left)
    while beyond - fitting > 1:
        middle = (fitting + beyond) // 2
        if count(text[start : start + middle].strip()) <= budget:
            fitting = middle
        else:
            beyond = middle
    return fitting


def _inside(pattern: re.Pattern[str], text: str) -> set[int]:
    return {place for found in pattern.finditer(text) for place in range(found.start() + 1, found.end())}
