"""A text as it is to be spoken: its sentences, each as written and as said, and chunks made of them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ...artifacts.errors import Error
from .checks import check_text
from .chunks import BLOCK_PAUSES, SPEAKER, Boundary, Chunk, Share
from .markdown import plain_blocks
from .normalizer import Needs, Normalizer
from .scripts import after_transcript, is_speakable, letters, speakable_groups, unwrapped
from .sentences import Passage, sentences_of


class NothingToSayError(Error):
    """A text has marks or emoji alone."""


class Sentence(NamedTuple):
    written: str  # without markdown
    spoken: str  # with the white space after it
    boundary: Boundary


class Reading:
    """`text` is what will be said, and `ends` are where each of its sentences ends in it."""

    def __init__(self, sentences: Sequence[Sentence]) -> None:
        self.sentences = sentences
        self.text = "".join(sentence.spoken for sentence in sentences)
        self.ends = list(accumulate(len(sentence.spoken) for sentence in sentences))

    def blocks(self) -> Iterator[str]:
        """Its paragraphs, headings and list items, stripped."""
        start = 0
        for sentence, end in zip(self.sentences, self.ends, strict=True):
            if sentence.boundary >= Boundary.ITEM or end == len(self.text):
                yield self.text[start:end].strip()
                start = end

    def chunks(self, texts: Iterable[str], sentence_pause: Callable[[str], float]) -> list[Chunk]:
        """The chunks that have these slices of `text`, which leave out only white space."""
        chunks = []
        stop = 0
        speaker = ""
        for text in texts:
            start = self.text.index(text, stop)
            stop = start + len(text)
            shares, boundary = self._shares(start, stop)
            pause = sentence_pause(text) if boundary == Boundary.SENTENCE else BLOCK_PAUSES.get(boundary, 0.0)
            chunks.append(Chunk(text, boundary, pause, shares, "" if SPEAKER.match(text) else speaker))
            speaker = [speaker, *SPEAKER.findall(text)][-1]
        return chunks

    def _shares(self, start: int, stop: int) -> tuple[list[Share], Boundary]:
        """What a slice has of each sentence, and what ends it."""
        shares = []
        boundary = Boundary.FORCED
        for index in range(bisect_left(self.ends, start + 1), bisect_left(self.ends, stop) + 1):
            sentence = self.sentences[index]
            end = self.ends[index]
            ended = end <= stop or self.text[stop:end].isspace()
            written = " ".join(unwrapped(sentence.written).split()) if ended else None
            shares.append(Share(written, letters(self.text[start : min(end, stop)])))
            boundary = sentence.boundary if ended else Boundary.FORCED
            start = end
        return shares, boundary


def read_text(text: str, normalize: object, needs: Needs, language: str | None = None) -> Reading:
    """`normalize` is the setting, and `language` an ISO 639 code. A `Passage` keeps its own boundary."""
    check_text("The text", text)
    ending = text.boundary if isinstance(text, Passage) else Boundary.SENTENCE
    if callable(normalize):
        text = _rewritten(text, normalize)
    if normalize == "auto":
        sentences = _normalized(text, ending, needs, language)
    else:
        sentences = _as_written(text, ending, language)
    if not sentences:
        raise NothingToSayError("The text has nothing to say. Give at least one letter or digit.")
    return Reading(sentences)


def _rewritten(text: str, normalize: Callable[[str], object]) -> str:
    try:
        rewritten = normalize(str(text))
    except Exception as error:  # the caller's own code, which must not stop the other requests of a batch
        raise Error(f"normalize failed on this text: {error!r}.") from error
    return check_text("What normalize gave", rewritten)


def _as_written(text: str, ending: Boundary, language: str | None) -> list[Sentence]:
    if not is_speakable(text):
        return []
    groups = speakable_groups(sentences_of(text, language))
    slices = ["".join(group) for group in groups]
    boundaries = [*(max(passage.boundary for passage in group) for group in groups[:-1]), ending]
    return [Sentence(own, own, boundary) for own, boundary in zip(slices, boundaries, strict=True)]


def _normalized(text: str, ending: Boundary, needs: Needs, language: str | None) -> list[Sentence]:
    normalizer = Normalizer(needs, language, text)
    said: list[Sentence] = []
    blocks = list(plain_blocks(text))
    for count, block in enumerate(blocks, start=1):
        if said and block.boundary == Boundary.HEADING:
            said[-1] = said[-1]._replace(boundary=Boundary.HEADING)
        closing = ending if count == len(blocks) else block.boundary
        for written, _, boundary in _as_written(block, closing, language):
            spoken = normalizer.sentence(written, ends=boundary != Boundary.FORCED)
            if is_speakable(spoken):
                said.append(Sentence(written, spoken, boundary))
            elif said:
                said[-1] = said[-1]._replace(boundary=max(said[-1].boundary, boundary))
    following = [sentence.spoken for sentence in said[1:]]
    return [*map(_spaced, said, following), *said[-1:]]


def _spaced(sentence: Sentence, following: str) -> Sentence:
    if sentence.boundary >= Boundary.ITEM:
        return sentence._replace(spoken=f"{sentence.spoken}\n\n")
    return sentence._replace(spoken=after_transcript(sentence.spoken, following[0])[:-1])
