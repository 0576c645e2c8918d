"""Long text cut into chunks that a speech model takes one at a time, by MOSS-TTS-Nano's rules.

Two things differ from upstream on purpose: a number is never cut, and punctuation never stands alone.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

_SENTENCE_MARKS = ".!?;。！？；"
_CLAUSE_MARKS = ",;:，、；："
OTHER_STOPS = "।॥۔؟։።။"  # end a sentence in Indic scripts, Arabic, Armenian, Ethiopic and Myanmar
_CLOSERS = "\"'”’)]}）】》」』"
_CJK = re.compile("[\u4e00-\u9fff\u3400-\u4dbf\u3040-\u30ff\uac00-\ud7af]")
# White space, and the scripts that are written without it: Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese.
_UNSPACED = re.compile(
    r"[\s\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]"
)
_NUMBER = re.compile(r"(?:(?<![\w.])\.)?\d+(?:[.,:]\d+)*")
_SENTENCE_END = re.compile(rf"[.!?{OTHER_STOPS}]+[{re.escape(_CLOSERS)}]*\s|[。！？]+[{re.escape(_CLOSERS)}]*")
_SHORTEST = 12  # bytes of letters and digits: about three words, or four Chinese characters
_LOOK_BACK = 24  # characters in which a forced cut looks for a better place

Count = Callable[[str], int]


def is_speakable(text: str) -> bool:
    return any(character.isalnum() for character in text)


def pause_after(chunk: str) -> float:
    """Seconds of silence between this chunk and the next."""
    return 0.40 if len(chunk.split()) <= 4 else 0.24


def split_text(text: str, count: Count, budget: int) -> list[str]:
    """Chunks of about `budget` tokens at most. A text that needs no cut, or a budget of 0, gives the text untouched."""
    if budget == 0:
        return [text]
    pieces: list[str] = []
    for sentence in _cut_at(_tidy(text), _SENTENCE_MARKS):
        for clause in _cut_at(sentence, _CLAUSE_MARKS) if count(sentence) > budget else [sentence]:
            pieces += cut_to_fit(clause, count, budget)
    chunks = pieces[:1]
    for piece in pieces[1:]:
        if is_speakable(chunks[-1]) and is_speakable(piece) and count(chunks[-1]) + count(piece) > budget:
            chunks.append(piece)
        else:
            chunks[-1] += ("" if _CJK.search(chunks[-1] + piece) else " ") + piece
    return chunks if len(chunks) > 1 else [text]


def _worth_saying(text: str) -> bool:
    return sum(len(character.encode(errors="replace")) for character in text if character.isalnum()) >= _SHORTEST


def whole_sentences(pieces: Iterable[str], enough: Callable[[str], bool] = _worth_saying) -> Iterator[str]:
    """Text that arrives piece by piece, as soon as a sentence of it is known to have ended. Short ones go together.

    The cuts depend on the text alone, and not on how it was divided.
    """
    text = ""
    for piece in pieces:
        text += piece
        while end := next((end for end in _SENTENCE_END.finditer(text) if enough(text[: end.end()])), None):
            if not is_speakable(text[end.end() :]):
                break
            yield text[: end.end()].strip()
            text = text[end.end() :]
    yield text.strip()


def _tidy(text: str) -> str:
    text = re.sub("[ \r\n]+", " ", text.strip())
    if _CJK.search(text):
        return text if text[-1] in _SENTENCE_MARKS else text + "。"
    return text[0].upper() + text[1:] + ("." if text[-1].isalnum() else "")


def inside_numbers(text: str) -> set[int]:
    """The places where a cut would divide a number such as 3.5, 1,000 or 12:30."""
    return {place for number in _NUMBER.finditer(text) for place in range(number.start() + 1, number.end())}


def _cut_at(text: str, marks: str) -> list[str]:
    """Cut after each run of marks, with the closers that follow it."""
    barred = inside_numbers(text)
    runs = re.finditer(f"[{re.escape(marks)}][{re.escape(marks + _CLOSERS)}]*", text)
    cuts = [0, *(run.end() for run in runs if run.end() not in barred), len(text)]
    return [piece for start, stop in pairwise(cuts) if (piece := text[start:stop].strip())]


def cut_to_fit(text: str, count: Count, budget: int) -> Iterator[str]:
    # No token is this long, so looking further ahead would only make a long text take quadratic time.
    horizon = 64 * budget
    while text and count(text[:horizon]) > budget:
        cut = 1
        low = 1
        high = min(len(text), horizon)
        while low <= high:
            middle = (low + high) // 2
            if count(text[:middle].strip()) <= budget:
                cut = middle
                low = middle + 1
            else:
                high = middle - 1
        cut = _better_cut(text[: 2 * horizon], cut)
        yield text[:cut].strip()
        text = text[cut:].strip()
    if text:
        yield text


def _better_cut(text: str, cut: int) -> int:
    """Move a cut back to just after a nearby space or mark; failing that, out of any number that it would divide."""
    barred = inside_numbers(text)
    for place in range(cut, max(cut - _LOOK_BACK, 0), -1):
        if text[place - 1] in f" {_SENTENCE_MARKS}{_CLAUSE_MARKS}" and place not in barred:
            return place
    return next(place for place in (*range(cut, 0, -1), *range(cut, len(text) + 1)) if place not in barred)


def after_transcript(transcript: str, text: str) -> str:
    """The words of a clip and the text that continues it, with one space between them in scripts that use spaces."""
    seam = transcript[-1:] + text[:1]
    if len(seam) < 2 or _UNSPACED.search(seam):
        return transcript + text
    return f"{transcript} {text}"
