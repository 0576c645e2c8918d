"""Audio turned into the bytes of a response as it is made."""

from typing import NamedTuple, Protocol

import numpy as np
import soxr

from ..audio import Audio

_QUICK = 2.0  # seconds of bare samples that take less to encode than to hand to another thread


class _Kind(NamedTuple):
    media_type: str
    container: str | None  # None: bare samples
    codec: str
    rate: int | None = None  # None: the model's own


KINDS = {
    "mp3": _Kind("audio/mpeg", "mp3", "libmp3lame"),
    "opus": _Kind("audio/ogg", "ogg", "libopus", 48000),
    "aac": _Kind("audio/aac", "adts", "aac"),
    "flac": _Kind("audio/flac", "flac", "flac"),
    "wav": _Kind("audio/wav", "wav", "pcm_s16le"),
    "pcm": _Kind("audio/pcm", None, "pcm_s16le", 24000),  # and mono: clients assume both
}


class Encoder(Protocol):
    def is_quick(self, piece: Audio) -> bool: ...

    def feed(self, piece: Audio) -> bytes: ...


def open_encoder(name: str, speed: float, *, streamed: bool) -> Encoder:
    if name == "pcm" and speed == 1:
        return SampleEncoder(24000, streamed=streamed)
    from .containers import ContainerEncoder

    return ContainerEncoder(KINDS[name], speed, streamed=streamed)


class SampleEncoder:
    """Mono 16-bit samples with no header."""

    def __init__(self, rate: int, *, streamed: bool) -> None:
        self._rate = rate
        self._streamed = streamed
        self._held = bytearray()
        self._resampler: soxr.ResampleStream | None = None

    def is_quick(self, piece: Audio) -> bool:
        return piece.seconds < _QUICK

    def feed(self, piece: Audio) -> bytes:
        channels = piece.waveform.numpy().clip(-1, 1)  # torch would wake a team of threads
        samples = sum(channels[1:], channels[0])
        if piece.sample_rate != self._rate:
            if self._resampler is None:  # a higher quality holds more back, up to the whole first piece
                self._resampler = soxr.ResampleStream(piece.sample_rate, self._rate, 1, quality="MQ")
            samples = self._resampler.resample_chunk(samples, last=piece.finish_reason is not None)
        content = np.rint(samples * (32768 / len(channels))).clip(-32768, 32767).astype("<i2").tobytes()
        if self._streamed:
            return content
        self._held += content
        return bytes(self._held) if piece.finish_reason else b""
