"""Sound files, written as their audio is made."""

import io
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np

from ...audio import Audio


class _Pipe(io.BytesIO):
    """What has been sent cannot be gone back to, so headers state no length."""

    def seekable(self) -> bool:
        return False


class ContainerEncoder:
    """Writes at that one of `rates` which is nearest to the audio's, or with none at the audio's own."""

    def __init__(self, container: str, codec: str, rates: Sequence[int], *, mono: bool, streamed: bool) -> None:
        self._container_name = container
        self._codec = codec
        self._rates = rates
        self._mono = mono
        self._streamed = streamed
        self._sink = _Pipe() if streamed else io.BytesIO()
        self._stream: Any = None
        self._samples = 0

    def is_quick(self, piece: Audio) -> bool:
        return False

    def feed(self, piece: Audio) -> bytes:
        samples = piece.waveform.numpy().clip(-1, 1)  # torch would wake a team of threads
        if self._mono:
            samples = samples.mean(0, keepdims=True)
        layout = "mono" if len(samples) == 1 else "stereo"
        if self._stream is None:
            self._open(piece.sample_rate, layout)
        if samples.size:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
            frame.sample_rate = piece.sample_rate
            frame.time_base = Fraction(1, piece.sample_rate)
            frame.pts = self._samples
            self._samples += frame.samples
            self._container.mux(self._stream.encode(frame))
        if piece.finish_reason:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        elif not self._streamed:
            return b""
        content = self._sink.getvalue()
        self._sink.seek(0)
        self._sink.truncate()
        return content

    def _open(self, rate: int, layout: str) -> None:
        options = {"flush_packets": "1", "page_duration": "80000"}  # or Ogg holds a second back
        self._container = av.open(self._sink, "w", self._container_name, container_options=options)
        nearest = min(self._rates, key=lambda other: abs(other - rate), default=rate)
        self._stream = self._container.add_stream(self._codec, nearest, layout=layout)
        self._container.start_encoding()
