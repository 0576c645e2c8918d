"""Sound files, written as their audio is made."""

import io
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
import numpy as np

from ..audio import Audio

_SHORTEST_HURRIED = 0.32  # seconds; the tempo filter can make nothing at all of less, so silence is added


class _Pipe(io.BytesIO):
    """What has been sent cannot be gone back to, so headers state no length."""

    def seekable(self) -> bool:
        return False


class ContainerEncoder:
    """`feed` gives the next bytes. Unless `streamed`, it gives the whole file with the last piece."""

    def __init__(self, kind: Any, speed: float, *, streamed: bool) -> None:
        self._kind = kind
        self._speed = speed
        self._streamed = streamed
        self._sink = _Pipe() if streamed else io.BytesIO()
        self._graph: Any = None
        self._stream: Any = None
        self._samples = 0

    def is_quick(self, piece: Audio) -> bool:
        """Whether feeding it takes less than handing the work to another thread would."""
        return False

    def feed(self, piece: Audio) -> bytes:
        layout = "mono" if len(piece.waveform) == 1 else "stereo"
        if self._graph is None:
            self._open(piece.sample_rate, layout)
        samples = np.ascontiguousarray(piece.waveform.numpy().clip(-1, 1))  # torch would wake a team of threads
        if piece.finish_reason and self._speed > 1:
            missing = int(_SHORTEST_HURRIED * piece.sample_rate) - self._samples - samples.shape[1]
            samples = np.pad(samples, ((0, 0), (0, max(0, missing))))
        if samples.size:
            frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
            frame.sample_rate = piece.sample_rate
            frame.pts = self._samples
            self._samples += frame.samples
            self._encode(frame)
        if piece.finish_reason:
            self._encode(None)
            if self._stream is not None:
                self._container.mux(self._stream.encode(None))
                self._container.close()
        elif not self._streamed:
            return b""
        content = self._sink.getvalue()
        self._sink.seek(0)
        self._sink.truncate()
        return content

    def _open(self, rate: int, layout: str) -> None:
        kind = self._kind
        # One filter changes the tempo by half at most.
        tempos = [] if self._speed == 1 else [self._speed] if self._speed >= 0.5 else [self._speed**0.5] * 2
        filters = [("atempo", str(tempo)) for tempo in tempos]
        if kind.container is None:
            filters.append(("aformat", f"sample_fmts=s16:sample_rates={kind.rate}:channel_layouts=mono"))
        else:
            options = {"flush_packets": "1", "page_duration": "80000"}  # or Ogg holds a second back
            self._container = av.open(self._sink, "w", kind.container, container_options=options)
            rates = av.Codec(kind.codec, "w").audio_rates or [rate]
            wanted = kind.rate or min(rates, key=lambda other: abs(other - rate))
            self._stream = self._container.add_stream(kind.codec, wanted, layout=layout)
            self._container.start_encoding()
        self._graph = graph = av.filter.Graph()
        with suppress(AttributeError):  # older releases of PyAV have no say in it
            graph.threads = 1  # or each request starts a thread for every core
        source = graph.add_abuffer(format="fltp", sample_rate=rate, layout=layout, time_base=Fraction(1, rate))
        graph.link_nodes(source, *(graph.add(*step) for step in filters), graph.add("abuffersink"))
        graph.configure()

    def _encode(self, frame: av.AudioFrame | None) -> None:
        self._graph.push(frame)
        for paced in self._paced():
            if self._stream is None:
                self._sink.write(memoryview(paced.planes[0])[: 2 * paced.samples])
            else:
                self._container.mux(self._stream.encode(paced))

    def _paced(self) -> Iterator[Any]:
        while True:
            try:
                yield self._graph.pull()
            except (BlockingIOError, EOFError):
                return
