"""The caller's end of a request."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ..audio import Audio
from ..effects import EffectChain
from ..outputs import Output, Piece, Result, TextPiece
from .driver import Driver
from .incremental_text import FedText
from .protocols import Run
from .requests import ScheduledRequest


class Usage(NamedTuple):
    prompt_rows: int = 0
    generated: int = 0  # frames or tokens


class Handle:
    """A request under way, made by `Model.submit`. `for` and `async for` give its pieces, and `result` the whole.

    One thread or task reads it. Any may `feed`, `close` and `cancel`. Leaving a `with` block cancels it, and so does
    dropping it.
    """

    def __init__(
        self,
        driver: Driver,
        requests: Sequence[ScheduledRequest[Run]] = (),
        text: FedText | None = None,
        *,
        as_list: bool = False,
        keep: bool = True,
    ) -> None:
        self._driver = driver
        self._text = text
        self._as_list = as_list
        self._keep = keep
        self._requests: Sequence[ScheduledRequest[Run]] = ()  # one a candidate; of fed text, the latest sentence's
        self._unread: list[ScheduledRequest[Run]] = []  # those of them that may have more to give
        self._pieces: deque[Piece] = deque()  # taken from them, for the caller
        self._kept: dict[int, list[Piece]] = defaultdict(list)  # by candidate
        self._effects: dict[int, EffectChain] = {}  # by candidate, if it asks for any
        self._earlier = Usage()  # of the sentences before
        self._streaming = True  # until someone waits for the whole
        self._cancelled = False
        self._cut_short = False  # whether it was cancelled before its end
        self._news: asyncio.Event | None = None
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._notify: Callable[[], None] | None = None
        self._start(requests)

    def feed(self, text: str) -> None:
        """Add to the text of a request that was submitted without. Most models speak each sentence as it ends."""
        if not isinstance(text, str):
            raise Error(f"Each piece of the text must be a string, not {type(text).__name__}.")
        if self._text is None:
            raise Error("This request was submitted with its whole text. To feed one, call submit() with no text.")
        if self._text.closed:
            state = "cancelled" if self._cancelled else "closed"
            raise Error(f"This request was {state}, and takes no more text. Submit another.")
        self._text.feed(text)
        self._wake_reader()

    def close(self) -> None:
        """Say that no more text will come. What was fed is still spoken."""
        if self._text is not None:
            self._text.close()
            self._wake_reader()

    def cancel(self) -> None:
        """Stop the work, free its slots and end any loop over its pieces. One that was done keeps its result."""
        if not self.done:
            self._cut_short = True
        self._cancelled = True
        if self._text is not None:
            self._text.cancelled = True
        self._driver.cancel(self._requests)
        self.close()
        self._wake_reader()

    def result(self) -> Result | list[Result]:
        """Wait for the end, and give what `speak` or `generate` would, with the pieces that were read already."""
        if not self._keep:
            raise Error("This request was submitted with keep=False, and so has only pieces. Iterate over it.")
        self._stop_streaming()
        while self._next(lambda: self._cut_short) is not None:
            pass
        if self._cut_short:
            raise Error("This request was cancelled, and has no result. Submit it again.")
        results = [self._result_of(request) for request in self._requests]
        return results if self._as_list else results[0]

    def wait(self) -> None:
        """Run the rounds until it is done, and raise nothing for a candidate that failed. Its text must be whole."""
        if self._text is not None:
            raise Error("Text that is fed is spoken only as it is read. Iterate over this request, or call result().")
        self._stop_streaming()
        try:
            for request in self._requests:
                self._driver.wait(partial(getattr, request, "done"))
        except KeyboardInterrupt:
            self.cancel()
            raise

    def pieces(self, text: Iterable[str] | None = None) -> Iterator[Piece]:
        """The pieces as they are made. With `text`, feed from it whenever more is needed, and close at its end."""
        source = None if text is None else iter(text)
        while (piece := self._next(lambda: self._cancelled, source)) is not None:
            yield piece

    @property
    def done(self) -> bool:
        """Whether nothing is left to generate. Pieces may be left to read."""
        if self._cut_short:
            return True
        for request in self._requests:
            if request.finish_reason is None:
                return False
        return self._text is None or (self._text.exhausted and bool(self._requests))

    @property
    def failure(self) -> BaseException | None:
        """What broke the model while this request was under way, if anything did."""
        return next((request.failure for request in self._requests if request.failure), None)

    @property
    def usage(self) -> Usage:
        runs = [run for request in self._requests for run in request.job.runs]
        rows = sum(run.prompt_rows for run in runs)
        generated = sum(run.length for run in runs)
        return Usage(self._earlier.prompt_rows + rows, self._earlier.generated + generated)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Piece]:
        return self.pieces()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        """The model's worker thread runs the rounds, so the event loop goes on meanwhile."""
        news = self._subscribe()
        while not self._cancelled:
            news.clear()
            piece = self._poll()
            if self._unread:  # even with a piece in hand: the stream may have paused for its reader
                self._driver.wake_worker()
            if piece is not None:
                return piece
            if self._drained():
                break
            await news.wait()
        raise StopAsyncIteration

    def _next(self, stopped: Callable[[], bool], source: Iterator[str] | None = None) -> Piece | None:
        """Wait for a piece, running the rounds meanwhile. None at the end."""
        try:
            while not stopped():
                piece = self._poll()
                if piece is not None or self._drained():
                    return piece
                if self._unread and not self._lacks_text():
                    self._driver.wait(lambda: self._has_news() or self._lacks_text())
                elif self._unread and self._delivers():
                    continue
                elif source is not None:
                    self._feed_from(source)
                elif self._text is not None:
                    self._text.wait()
        except KeyboardInterrupt:  # a piece may have been lost on its way, so there can be no whole result
            self._cut_short = True
            self.cancel()
            raise
        return None

    def _feed_from(self, source: Iterator[str]) -> None:
        try:
            text = next(source)
        except StopIteration:
            self.close()
        else:
            self.feed(text)

    def _has_news(self) -> bool:
        return any(request.pieces or request.done for request in self._unread)

    def _lacks_text(self) -> bool:
        return self._text is not None and any(request.job.waiting for request in self._unread)

    def _delivers(self) -> bool:
        """Whether a run that waits for text has more pieces after all: its last frames may have been with the codec."""
        self._driver.round()
        return self._has_news()

    def _drained(self) -> bool:
        return not self._unread and (self._text is None or self._text.exhausted)

    def _poll(self) -> Piece | None:
        """The next piece, if there is one yet. Candidates take turns."""
        if self._text is not None and self._unread:
            self._text.update()
        if not self._pieces:
            for request in self._unread.copy():
                self._take(request)
            while self._effects and not self._pieces and self._has_news():  # an effect may hold a piece back
                for request in self._unread.copy():
                    self._take(request)
            if self._text is not None and not self._unread and not self._text.exhausted:
                sentence = self._text.next_request()
                if sentence is not None:
                    self._start([sentence])
                elif self._text.exhausted:  # what was left had nothing to say
                    self._give(self._text.ending(), 0)
        return self._pieces.popleft() if self._pieces else None

    def _take(self, request: ScheduledRequest[Run]) -> None:
        """Move one piece from a request, or if it has ended with none left, what follows its last."""
        ended = request.done  # before looking at its pieces, which all come before its end
        pieces: Sequence[Piece] = ()
        if request.pieces:
            piece = _for_caller(request.take())
            pieces = self._text.relay(piece) if self._text is not None and isinstance(piece, Audio) else [piece]
        elif ended:
            request.raise_if_failed()
            self._unread.remove(request)
            if request.finish_reason == "cancelled":
                return
            if self._text is not None:
                pieces = self._text.end_sentence(request)
            elif not request.gave_pieces:
                pieces = [request.sink.result(())]
        self._give(pieces, request.job.candidate)

    def _give(self, pieces: Sequence[Piece], candidate: int) -> None:
        if self._effects:
            chain = self._effects[candidate]
            pieces = [changed for piece in pieces for changed in chain.apply(cast("Audio", piece))]
        self._pieces += pieces
        if self._keep:
            self._kept[candidate] += map(_copied, pieces)

    def _result_of(self, request: ScheduledRequest[Run]) -> Result:
        pieces = self._kept[request.job.candidate]
        return pieces[0] if pieces and isinstance(pieces[0], Output) else request.sink.result(pieces)

    def _start(self, requests: Sequence[ScheduledRequest[Run]]) -> None:
        if self._requests:
            self._earlier = self.usage
        self._unread = list(requests)
        for request in requests:
            if request.job.effects.any:
                self._effects.setdefault(request.job.candidate, EffectChain(request.job.effects))
            request.notify = self._notify
            request.streamed = request.streamed and self._streaming
            self._driver.scheduler.submit(request, owner=self)
        self._requests = requests
        if self._cancelled:  # by another thread, which did not see these
            self._cut_short = True
            self._driver.cancel(requests)

    def _stop_streaming(self) -> None:
        """Nobody is playing the pieces, so they need no hurry, and the chunks may run side by side."""
        self._streaming = False
        for request in self._requests:
            request.streamed = False

    def _subscribe(self) -> asyncio.Event:
        """The event that is set when there is news. What sets it does not refer to the handle, which can be dropped."""
        event_loop = asyncio.get_running_loop()
        if self._news is None or event_loop is not self._event_loop:
            self._event_loop = event_loop
            self._news = asyncio.Event()
            self._notify = partial(_set_soon, event_loop, self._news)
            for request in self._requests:
                request.notify = self._notify
        return self._news

    def _wake_reader(self) -> None:
        if self._notify is not None:
            self._notify()


def _set_soon(event_loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # the loop has closed
        event_loop.call_soon_threadsafe(event.set)


def _for_caller(piece: Piece) -> Piece:
    if isinstance(piece, Audio):
        return replace(piece, waveform=_ordinary(piece.waveform))
    if isinstance(piece, TextPiece):
        return replace(piece, tokens=_ordinary(piece.tokens))
    return piece


def _copied(piece: Piece) -> Piece:
    """What is kept for the result, since a reader may change its own piece in place."""
    if isinstance(piece, Audio):
        return replace(piece, waveform=torch.from_numpy(piece.waveform.numpy().copy()))
    if isinstance(piece, TextPiece):
        return replace(piece, tokens=torch.from_numpy(piece.tokens.numpy().copy()))
    return piece


def _ordinary(tensor: Tensor) -> Tensor:
    """An inference tensor's memory, as a tensor that may be changed in place. A clone would give up the GIL."""
    return torch.from_numpy(tensor.numpy())
