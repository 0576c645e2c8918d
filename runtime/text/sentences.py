"""Where sentences, list items, paragraphs and headings end, in a text that may still be arriving.

sentencex says whether a mark ends a sentence. It is asked about one mark at a time, with a word on either side, so the
answer is the same however the text is divided, and comes as soon as the next word begins.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Self, overload

import regex

from .chunks import Boundary
from .cuts import CLOSERS, OVERRUN, best_cut
from .scripts import LINE_BREAKS, UNSPACED, is_speakable, language_by_script, worth_saying

_LONGEST = 2000  # characters of a sentence
_LONGEST_STREAMED = 200  # since nothing of it is heard until it ends
_LOOK_BACK = 48
_SHORTEST_THAI = 30  # a space ends a Thai sentence, but also sets off names and numbers

_STOPS = r"\p{Sentence_Terminal}…།។"
_SIGN = regex.compile(rf"[{_STOPS}{LINE_BREAKS}]|(?<=\p{{Greek}})[;\u037e]|(?<=[\p{{Thai}}\p{{Lao}}])(?<![ๆฯ]) ")
_STOP = regex.compile(rf"[{_STOPS};\u037e]++[{regex.escape(CLOSERS)}]*+")
_LETTER = regex.compile(r"[\p{L}\p{N}]")
_WORD = regex.compile(r"[\p{L}\p{N}]++[.)]?")
_LAST_WORD = regex.compile(r"(?r)[\p{L}\p{N}\p{M}.]*")
_BREAK = regex.compile(rf"\r\n|[{LINE_BREAKS}]")
_SPACE = regex.compile(r"(?<![\s«‹¿¡\p{Ps}\p{Pd}])\s++")  # not one after what opens the next sentence
_UNSPACED = regex.compile(f"[{UNSPACED}]")
_THAI = regex.compile(r" ++[\p{Thai}\p{Lao}](?<!ๆ)")
_HEADING = regex.compile(r"\s*+#{1,6}[ \t]")
_BULLET = regex.compile(r"\s*+(?:[-*+–][ \t]|[•◦‣▪●○■·|])")
_NUMBERED = regex.compile(r"\s*+(\d{1,3})(?:[.)]\s|、)")
_ENUMERATOR = regex.compile(r"(?:\A[^\p{L}\p{N}]*+|:\s++)(?:\d{1,3}(?:\.\d{1,3})*+|[IVX]{1,5})\Z")
_TITLE = regex.compile(r"\W*+(?:(?:[\p{Lu}\p{N}]\S*+|\p{Ll}{1,4}\b)[ \t]*+){1,10}")
_GOES_ON = regex.compile(
    r"(?:[,;\p{Pd}，、]|\b(?:an?|the|of|to|in|on|at|by|for|from|with|and|or|but|that|as|is|was|are|were))\W*\Z"
)

# What sentencex's English leaves out: abbreviations that never end a sentence, and those that may.
_LEADING = regex.compile(r"M[rsx]|Mrs|Dr|Prof|Sra|Srta|Dra|Sig|Ft|[Ee]\.g|[Ii]\.e|vs|cf|viz|bzw|डॉ|श्री|प्रो|د|أ")
_ABBREVIATION = regex.compile(
    r"\p{Lu}|(?:\p{L}{1,2}\.)+\p{L}|(?i:approx|vols?|ch|eq|est|incl|misc|tel|apt|usw|lbs?|oz|ft)|Mon|Tues?|Wed|Thur?s?|Fri"
)
_PLAIN_WORDS = ("no", "me", "art", "may", "miss", "ill")  # which it takes for abbreviations


class Passage(str):
    """A part of a text, and what ends it."""

    boundary: Boundary
    last: bool  # whether the text ends with it

    def __new__(cls, text: str, boundary: Boundary = Boundary.SENTENCE, *, last: bool = False) -> Self:
        passage = super().__new__(cls, text)
        passage.boundary = boundary
        passage.last = last
        return passage


class _UndecidedError(Exception):
    """The answer depends on text that has not come yet."""


class Scanner:
    """Cuts a text into slices that join to it exactly. One of more than about `longest` characters is forced apart.

    `language` is an ISO 639 code. Without one, it goes by the script, and takes Latin for English.
    """

    def __init__(self, language: str | None = None, longest: int = _LONGEST) -> None:
        self._language = language
        self._longest = longest
        self._rest = ""
        self._passed = 0  # characters of it in which no sentence ends
        self._at_line_start = True
        self._block = Boundary.PARAGRAPH  # the kind of line that the last slice was on

    def feed(self, text: str, *, last: bool = False) -> Iterator[Passage]:
        """The slices that are now known to have ended. With `last`, all that are left."""
        text = self._rest + text
        start = 0
        reach = self._longest + OVERRUN
        while True:
            window = text[start : start + reach]  # all that a cut may depend on
            full = len(window) == reach
            block = _kind_of_line(window) if self._at_line_start else self._block
            cut = self._natural_end(window, block, final=full or last, full=full)
            if cut is None and not full:
                break
            length, boundary = cut or (best_cut(window, self._longest), Boundary.FORCED)
            yield Passage(window[:length], boundary)
            start += length
            self._passed = 0
            self._block = block
            self._at_line_start = boundary != Boundary.FORCED and window[length - 1] in LINE_BREAKS
        self._rest = text[start:]
        if last:
            yield Passage(self._rest, last=True)

    def _natural_end(self, text: str, block: Boundary, *, final: bool, full: bool) -> tuple[int, Boundary] | None:
        """The length of the first sentence and what ends it. Unless `final`, more of this text may come."""
        first = _LETTER.search(text)
        if first is None:
            return None
        while sign := _SIGN.search(text, max(first.end(), self._passed), self._longest):
            following = _LETTER.search(text, sign.end())
            if following is None:  # a run of marks that fills the window ends the sentence by itself
                blank_line = len(_BREAK.findall(text, sign.start())) > 1
                return (len(text), Boundary.PARAGRAPH if blank_line else Boundary.SENTENCE) if full else None
            try:
                cut = self._cut_in_gap(text, sign.start(), following.start(), block, final=final)
            except _UndecidedError:
                return None
            if cut is not None:
                return cut
            self._passed = following.start()
        return None

    def _cut_in_gap(
        self, text: str, start: int, end: int, block: Boundary, *, final: bool
    ) -> tuple[int, Boundary] | None:
        """`start` is a mark or a line break, and `end` the next letter or digit."""
        breaks = list(_BREAK.finditer(text, start, end))
        if breaks:
            line = breaks[-1].end()
            if text[end].isdigit():
                _next_word(text, end, final=final)
            boundary = self._block_end(text[: breaks[0].start()], text[line:], len(breaks), block)
            if boundary is not None:
                return line, boundary
        stop = _STOP.search(text, start, end)
        if stop is None:
            ends = start >= _SHORTEST_THAI and _THAI.fullmatch(text, start, end + 1)
            return (end, Boundary.SENTENCE) if ends else None
        spaces = [space.end() for space in _SPACE.finditer(text, stop.end(), end)]
        before = text[max(0, stop.start() - _LOOK_BACK) : stop.start()]
        if stop[0][0] in ".!?…;．":
            close_set = stop[0][0] != "." and _UNSPACED.match(text, end)
            if not (spaces or close_set) or not self._ends_sentence(before, stop[0], text, end, final=final):
                return None
        if breaks and breaks[-1].end() >= stop.end():
            return breaks[-1].end(), Boundary.SENTENCE
        return spaces[-1] if spaces else stop.end(), Boundary.SENTENCE

    def _block_end(self, line: str, after: str, breaks: int, block: Boundary) -> Boundary | None:
        """What line breaks between `line` and `after` stand for, unless they only wrap prose."""
        if block == Boundary.HEADING or _HEADING.match(after):
            return Boundary.HEADING
        first = _LETTER.search(after)[0]
        if self._at_line_start and block == Boundary.PARAGRAPH and not first.islower() and _is_title(line):
            return Boundary.HEADING if _kind_of_line(after) == Boundary.PARAGRAPH else Boundary.PARAGRAPH
        if breaks > 1 or (after[0] in "\t\u3000" and block != Boundary.ITEM):
            return Boundary.PARAGRAPH
        number = _NUMBERED.match(after)
        # Wrapped prose can have a number and a full stop at the start of a line too.
        listed = number and (block == Boundary.ITEM or number[1] == "1" or not line.rstrip()[-1].isalnum())
        if listed or _BULLET.match(after) or (block == Boundary.ITEM and after[0].isupper()):
            return Boundary.ITEM
        return None

    def _ends_sentence(self, before: str, stop: str, text: str, end: int, *, final: bool) -> bool:
        """Whether a mark between `before` and the word at `end` of the text ends a sentence."""
        word = _LAST_WORD.match(before)[0].lstrip(".")
        first = text[end]
        if first.islower() and stop != "." and len(stop) + (stop == "…") > 1:  # "Why?" she asked; well... no
            return False
        mark = stop[0] if stop[0] != "…" and not stop.startswith("..") else "!"
        if mark == ".":
            if _LEADING.fullmatch(word) or _ENUMERATOR.search(before):
                return False
            if first.isupper() and word in _PLAIN_WORDS:
                return True
            if _ABBREVIATION.fullmatch(word):
                word = "etc" if word.isascii() else "A"
        language = self._language or (None if word.isascii() else language_by_script(before)) or "en"
        ordinal = word.isdigit() and language != "en"  # perhaps, as in "am 3. Mai"
        if not ordinal and _parts(language, word + mark, f"{first}qq"):
            return True
        if not first.isupper():
            return False
        following = _next_word(text, end, final=final)  # after an abbreviation, a word like "The" starts a sentence
        return not following.endswith(".") and _parts(language, word + mark, following)


def _parts(language: str, word: str, following: str) -> bool:
    """Whether a sentence ends between two words."""
    import sentencex

    return len(sentencex.segment(language, f"so {word} {following} so")) > 1


def _next_word(text: str, start: int, *, final: bool) -> str:
    word = _WORD.match(text, start)
    if word.end() == len(text) and not final:
        raise _UndecidedError
    return word[0]


def _kind_of_line(line: str) -> Boundary:
    if _HEADING.match(line):
        return Boundary.HEADING
    return Boundary.ITEM if _BULLET.match(line) or _NUMBERED.match(line) else Boundary.PARAGRAPH


def _is_title(line: str) -> bool:
    """A few words on a line of their own, which do not read as the start of a wrapped sentence."""
    line = line.strip()
    if len(line) > 60 or not line[-1].isalnum() or _BREAK.search(line) or _GOES_ON.search(line):
        return False
    words = line.split()
    if len(words) <= 3 and len(line.encode(errors="replace")) <= 30:
        return not line[0].islower()
    return bool(_TITLE.fullmatch(line)) and 2 * sum(not word[0].islower() for word in words) > len(words) + 1


def sentences_of(text: str, language: str | None = None) -> list[Passage]:
    """The slices of a whole text."""
    return [passage for passage in Scanner(language).feed(text, last=True) if passage]


Enough = Callable[[str], bool]


@overload
def whole_sentences(pieces: Iterable[str], enough: Enough = ..., language: str | None = ...) -> Iterator[Passage]: ...
@overload
def whole_sentences(
    pieces: Iterable[str | None], enough: Enough = ..., language: str | None = ...
) -> Iterator[Passage | None]: ...
def whole_sentences(
    pieces: Iterable[str | None], enough: Enough = worth_saying, language: str | None = None
) -> Iterator[Passage | None]:
    """Text that arrives piece by piece, in stripped passages that a stream may speak. Short sentences go together.

    A piece of None means that nothing more has come yet, and is passed on. The last passage is whatever is left.
    """
    scanner = Scanner(language, _LONGEST_STREAMED)
    held = ""
    for piece in pieces:
        if piece is None:
            yield None
            continue
        for passage in scanner.feed(piece):
            held += passage
            ready = passage.boundary != Boundary.SENTENCE or len(held) > _LONGEST_STREAMED or enough(held)
            if ready or not is_speakable(held):
                yield Passage(held.strip(), passage.boundary)
                held = ""
    yield Passage((held + "".join(scanner.feed("", last=True))).strip(), last=True)
