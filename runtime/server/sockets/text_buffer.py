"""A context's text, from the pieces in which it arrives to the parts in which it is spoken."""

from collections import deque
from itertools import islice

from ...text.chunking import whole_sentences

_NEXT_SENTENCE = "The"


class TextBuffer:
    """A part is as many whole sentences as have arrived, within `most` characters, or whatever is left at a cut."""

    def __init__(self, most: int) -> None:
        self.size = 0  # characters that have not been taken
        self._most = most
        self._parts: deque[str | int] = deque()
        self._unfinished = ""

    @property
    def has_unfinished(self) -> bool:
        return bool(self._unfinished.strip())

    def add(self, text: str) -> None:
        if len(self._unfinished) + len(text) > self._most:
            self._set_aside(_sentences_end(self._unfinished) or self._unfinished.rfind(" ") + 1)
        if len(self._unfinished) + len(text) > self._most:
            self.cut()
        self._unfinished += text
        self.size += len(text)

    def cut(self) -> None:
        """What has arrived is to be spoken as it is."""
        self._set_aside(len(self._unfinished))

    def mark(self, number: int) -> None:
        """Have `take` give this number after the text so far."""
        self.cut()
        self._parts.append(number)
        self.size += 1

    def take(self) -> str | int | None:
        if not self._parts and self._unfinished:
            self._set_aside(_sentences_end(self._unfinished))
        if not self._parts:
            return None
        part = self._parts.popleft()
        self.size -= len(part) if isinstance(part, str) else 1
        return part

    def _set_aside(self, length: int) -> None:
        part = self._unfinished[:length]
        self._unfinished = self._unfinished[length:]
        if part.strip():
            self._parts.append(part)
        else:
            self.size -= len(part)


def _sentences_end(text: str) -> int:
    """Where the last sentence that is known to have ended does so."""
    *sentences, _ = islice(whole_sentences([text + _NEXT_SENTENCE]), 64)
    end = 0
    for sentence in sentences:
        end = text.index(sentence, end) + len(sentence)
    return end
