"""A context's text, from the pieces in which it arrives to the parts in which it is spoken."""

from collections import deque
from collections.abc import Iterator

from ...text.sentences import Passage, sentences_of, whole_sentences

_TAIL = 64  # characters that tell whether a sentence seems to have ended


class TextBuffer:
    """A part is a sentence, or what is left at a cut. Text of up to `most` characters that is cut in time stays whole.

    `language` is an ISO 639 code.
    """

    def __init__(self, most: int, language: str | None) -> None:
        self._most = most
        self._language = language
        self._parts: deque[Passage | int] = deque()
        self._parts_size = 0
        self._new = ""  # in which no sentences have been looked for
        self._tail = ""  # of what has come since the last cut
        self._sentences: Iterator[Passage | None] | None = None
        self._cutting = False

    @property
    def size(self) -> int:
        """Characters that wait, but for the start of one sentence."""
        return self._parts_size + len(self._new)

    @property
    def has_unfinished(self) -> bool:
        return bool(self._tail)

    @property
    def seems_finished(self) -> bool:
        """Whether a usual next word would start a sentence."""
        return sentences_of(f"{self._tail}The", self._language)[-1] == "The"

    def add(self, text: str) -> None:
        if len(self._new) + len(text) > self._most:
            self._find_sentences()
        self._new += text
        self._tail = (self._tail + text)[-_TAIL:]

    def cut(self) -> None:
        """What has arrived is to be spoken as it is."""
        if self._sentences is None:
            self._set_aside(Passage(self._new))
        else:
            self._cutting = True
            self._find_sentences()
        self._new = ""
        self._tail = ""
        self._sentences = None
        self._cutting = False

    def mark(self, number: int) -> None:
        """Have `take` give this number after the text so far."""
        self.cut()
        self._parts.append(number)
        self._parts_size += 1

    def take(self) -> Passage | int | None:
        if self._new and not self._parts:
            self._find_sentences()
        if not self._parts:
            return None
        part = self._parts.popleft()
        self._parts_size -= len(part) if isinstance(part, str) else 1
        return part

    def _find_sentences(self) -> None:
        if self._sentences is None:
            self._sentences = whole_sentences(self._arrivals(), language=self._language)
        for sentence in self._sentences:
            if sentence is None:
                return
            self._set_aside(sentence)

    def _arrivals(self) -> Iterator[str | None]:
        while self._new or not self._cutting:
            text = self._new
            self._new = ""
            yield text or None

    def _set_aside(self, part: Passage) -> None:
        if part.strip():
            self._parts.append(part)
            self._parts_size += len(part)
