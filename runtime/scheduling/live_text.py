"""Speech for text that goes into a running request word by word."""

from collections.abc import Mapping

import regex

from ..text.chunks import Boundary
from ..text.scripts import is_speakable
from ..text.sentences import Passage, sentences_of
from .incremental_text import FedText, MakeRequests
from .jobs import Job
from .protocols import Run
from .requests import ScheduledRequest

# What follows such a place cannot change the tokens before it. Of a long row of marks, `Chunk.said` keeps three.
_SETTLED = regex.compile(r"(?r)(?<=[\p{L}\p{N}].{0,3})(?<=\S)(?= )|(?<=\p{L})(?=[,.!?;:\n，。！？；：、])")
_PARAGRAPH = regex.compile(r"\S(?=[^\S\n]*+\n\s*?\n\s*+\S)")
_FULL = 0.75  # the share of a run's room from which the next end of a sentence ends it


class LiveText(FedText):
    """A run takes a paragraph, or as much of one as its `room` in bytes holds. It waits whenever it has no token."""

    def __init__(self, settings: Mapping[str, object], requests: MakeRequests, room: int) -> None:
        super().__init__({**settings, "streaming_text": True, "max_text_tokens": 0}, requests)
        self._room = room
        self._text = ""  # from the start of the latest run's
        self._whole = False  # whether no more will come
        self._open: Job[Run] | None = None  # which takes more text
        self._fed = 0  # characters that it has

    def update(self) -> None:
        for _ in range(2):  # the text so far, and then perhaps its end
            arrived = next(self._arrived, "")
            self._text += arrived or ""
            self._whole = arrived == ""
        if self._open is None or self.cancelled:
            return
        ended = self._ended_part()
        if ended is not None:
            self._open.close_text(ended)
            self._open = None
            self._pass(ended)
        elif len(settled := self._settled_part()) > self._fed:
            self._open.extend_text(settled)
            self._fed = len(settled)

    def next_request(self) -> ScheduledRequest[Run] | None:
        stopped = self._open  # before its text had ended, which decides the pause after it
        self.update()
        if stopped is not None:
            self._pause = stopped.last_pause
        while self._open is None and not (self.cancelled or self.exhausted):
            self._text = self._text.lstrip()
            ended = self._ended_part()
            if ended is None:
                return self._opened()
            request = self._request_for(ended)
            self._pass(ended)
            if request is not None:
                return request
        return None

    def _opened(self) -> ScheduledRequest[Run] | None:
        """A request for the words so far, if they are enough for its prompt."""
        settled = self._settled_part()
        if len(settled) <= self._fed or not is_speakable(settled):
            return None
        self._fed = len(settled)
        request = self._request_for(Passage(settled))
        if request is None or not request.job.open_text():
            return None
        self._open = request.job
        return request

    def _pass(self, part: Passage) -> None:
        self._text = self._text[len(part) :]
        self._fed = 0
        self.exhausted = part.last

    def _settled_part(self) -> str:
        window = _within(self._text, self._room)
        settled = _SETTLED.search(window)
        return window[: settled.start()] if settled else ""

    def _ended_part(self) -> Passage | None:
        """The whole text of the latest run, once that is known."""
        window = _within(self._text, self._room)
        paragraph = _PARAGRAPH.search(window)
        if paragraph:
            return Passage(window[: paragraph.end()], Boundary.PARAGRAPH)
        full = len(_within(window, int(_FULL * self._room)))
        end = 0
        for sentence in sentences_of(window, None)[:-1] if len(window) > full else ():
            end += len(sentence)
            if len(window[:end].rstrip()) >= max(full, self._fed):
                return Passage(window[:end].rstrip())
        if len(window) < len(self._text) and self._text[len(window) :].strip():
            return Passage(self._settled_part() or window, Boundary.FORCED)
        return Passage(window.rstrip(), last=True) if self._whole else None


def _within(text: str, size: int) -> str:
    """As much of a text as takes `size` bytes at most."""
    return text[: len(text[:size].encode(errors="replace")[:size].decode(errors="ignore"))]
