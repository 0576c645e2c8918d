"""Bare mono samples.

Every piece of every agent's stream comes through here. Each pass over its samples gives up the GIL, and has to win it
back from the scheduler, so there are few.
"""

import io
from functools import cache

import numpy as np
import soundfile
import soxr

from ...audio import Audio

_QUICK = 2.0  # seconds
_FULL_SCALE = 32768
_COMPANDED = {"pcm_mulaw": "ULAW", "pcm_alaw": "ALAW"}


class SampleEncoder:
    def __init__(self, codec: str, rate: int) -> None:
        self._codec = codec
        self._rate = rate
        self._resampler: soxr.ResampleStream | None = None

    def is_quick(self, piece: Audio) -> bool:
        return piece.seconds < _QUICK

    def feed(self, piece: Audio) -> bytes:
        channels = piece.waveform.numpy()  # torch would wake a team of threads
        scaled = np.einsum("c,cs->s", np.full(len(channels), _FULL_SCALE / len(channels), np.float32), channels)
        if piece.sample_rate != self._rate:
            if self._resampler is None:  # a higher quality holds more back, up to the whole first piece
                self._resampler = soxr.ResampleStream(piece.sample_rate, self._rate, 1, quality="MQ")
            scaled = self._resampler.resample_chunk(scaled, last=piece.finish_reason is not None)
        scaled = scaled.clip(-_FULL_SCALE, _FULL_SCALE - 1)
        if self._codec == "pcm_f32le":
            return (scaled / _FULL_SCALE).astype("<f4").tobytes()
        samples = np.rint(scaled, out=np.empty(len(scaled), "<i2"), casting="unsafe")
        if self._codec in _COMPANDED:
            return _companding_table(self._codec)[samples.view("<u2")].tobytes()
        return samples.tobytes()


@cache
def _companding_table(codec: str) -> np.ndarray:
    """G.711's byte for each 16-bit sample, by the sample's bits."""
    every = np.arange(2**16, dtype=np.uint16).view(np.int16).clip(min=-32767)  # libsndfile gives -32768 the wrong sign
    table = io.BytesIO()
    soundfile.write(table, every, 8000, _COMPANDED[codec], format="RAW")
    return np.frombuffer(table.getvalue(), np.uint8)
