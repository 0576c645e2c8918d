"""OmniVoice's rules for tidying and cutting a text. A number is never cut, nor punctuation left alone."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

from ...text.cuts import cut_to_fit, inside_numbers
from ...text.scripts import is_speakable
from ...text.sentences import Passage, sentences_of, whole_sentences
from .duration import NATURAL, paced

HAN = re.compile("[\u4e00-\u9fff]")
_BESIDE_HAN = re.compile(rf"(?<={HAN.pattern})\s+|(?<!\s)\s+(?={HAN.pattern})")
_TAG = re.compile(
    r"(\[(?:laughter|sigh|confirmation-en|dissatisfaction-hnn|question-(?:ah|ei|en|oh|yi)|surprise-(?:ah|oh|wa|yo))\])"
)
_MARKS = ".,;:!?。，；：！？"
_QUOTES = "\"'‘’“”"
_CUT = re.compile(f"[{_MARKS}]")
_AFTER_CUT = re.compile(rf"[{_MARKS}{_QUOTES}>\]》」】）]*")
_AFTER_OTHER_MARK = re.compile("(?<=[।॥۔؟։።။、،])")  # upstream cuts at none of these
_ENDINGS = tuple(f"{_MARKS}{_QUOTES})]}}…、】）")
_ABBREVIATION = re.compile(
    r"(?<!\S)(?:"
    r"Mrs?|Ms|Dr|Prof|Rev|Fr|Hon|Jr|Sr|Pres|Gov|Sen|Rep|Gen|Col|Maj|Capt|Cmdr|Lt|Sgt|Cpl|"
    r"Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec|St|Rd|Ave|Blvd|Mt|Ft|Co|Corp|Inc|Ltd|Dept|Est|"
    r"No|Etc|[Vv]s|approx|def|fig|e\.g|i\.e"
    r")\.\Z"
)
_LONGEST_ABBREVIATION = 7
_SHORTEST_CHUNK = 3
_WITHIN_A_WORD = re.compile(r"[.,;:!?][/?=&#%-]{0,3}\w", re.ASCII)


def combine(text: str, transcript: str | None = None) -> str:
    """The text of a prompt, after the transcript of its reference."""
    text = f"{transcript.strip()} {text.strip()}" if transcript else text.strip()
    text = text.translate({ord("\r"): None, ord("\n"): None, ord("（"): "(", ord("）"): ")"})
    return _BESIDE_HAN.sub("", re.sub("[ \t]+", " ", text))


def around_tags(text: str) -> list[str]:
    """The parts to tokenise one by one, so that a tag such as [laughter] never merges with its neighbours."""
    return [part for part in _TAG.split(text) if part]


def with_end_mark(transcript: str) -> str:
    transcript = transcript.strip()
    return transcript if transcript.endswith(_ENDINGS) else transcript + ("。" if HAN.search(transcript) else ".")


def sentences(pieces: Iterable[str | None], language: str | None = None) -> Iterator[Passage | None]:
    return whole_sentences(pieces, _stands_alone, language)


def _stands_alone(sentences: str) -> bool:
    """Whether a stream may stop here. Later sentences can take their pace from these, so they must not be stretched."""
    return paced(sentences) >= NATURAL and not _abbreviated(sentences.rstrip())


def split(text: str, length: int, *, force: bool = False, true_ends: bool = False) -> list[str]:
    """Chunks of at most `length` characters, cut after punctuation. A longer piece stays whole, unless `force`.

    Upstream cuts at a dot within an address or after most abbreviations. `true_ends` has the sentences of any script.
    """
    packed = [""]
    for piece in _true_pieces(text) if true_ends else _pieces(text):
        for part in _forced(piece, length) if force and len(piece) > length else [piece]:
            if len(packed[-1]) + len(part) > length:
                packed.append("")
            packed[-1] += part
    chunks: list[str] = []
    for chunk in packed:
        if chunks and not (_enough(chunks[-1]) and _enough(chunk)):
            chunks[-1] += chunk
        else:
            chunks.append(chunk)
    return [chunk.strip() for chunk in chunks]


def _enough(chunk: str) -> bool:
    return len(chunk) >= _SHORTEST_CHUNK and is_speakable(chunk)


def _abbreviated(piece: str) -> bool:
    return bool(_ABBREVIATION.search(piece, max(0, len(piece) - _LONGEST_ABBREVIATION)))


def _pieces(text: str) -> list[str]:
    barred = inside_numbers(text)
    cuts = [0]
    for mark in _CUT.finditer(text):
        if mark.start() >= cuts[-1] and mark.end() not in barred and not _abbreviated(text[cuts[-1] : mark.end()]):
            trail = _AFTER_CUT.match(text, mark.end())
            assert trail is not None
            cuts.append(trail.end() - (trail.end() in barred))
    return [text[start:stop] for start, stop in pairwise([*cuts, len(text)])]


def _true_pieces(text: str) -> Iterator[str]:
    """Each sentence's pieces, with those that a dot or a mark within a word has parted joined again."""
    for sentence in sentences_of(text):
        start = 0
        for end in accumulate(map(len, _pieces(sentence))):
            abbreviated = sentence.endswith((".", ".,"), 0, end) and not sentence.endswith("..", 0, end)
            if end > start and not (abbreviated or _WITHIN_A_WORD.match(sentence, end - 1)):
                yield sentence[start:end]
                start = end
        words = sentence.rstrip()
        yield from filter(None, (words[start:], sentence[max(start, len(words)) :]))


def _forced(piece: str, length: int) -> Iterator[str]:
    """Parts that join up to the piece again, white space included. No tag is divided."""
    tag_ends = {place: tag.end() for tag in _TAG.finditer(piece) for place in range(tag.start() + 1, tag.end())}
    cuts = [0]
    stop = 0
    for clause in _AFTER_OTHER_MARK.split(piece):
        for part in cut_to_fit(clause.strip(), len, length):
            stop = piece.index(part, stop) + len(part)
            cuts.append(tag_ends.get(stop, stop))
    return (piece[start:stop] for start, stop in pairwise([*cuts, len(piece)]))
