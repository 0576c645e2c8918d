"""A codec outside any request: clips to voices, and whole codes to audio.

Both take the model's lock for one call of the codec at a time, so that streams go on in between.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..audio import Audio
from ..codecs.protocol import AudioCodec, Span, windows
from ..voice import RecentVoices, Voice, check_codes
from .driver import Driver

T = TypeVar("T")


class StandaloneCodec:
    """`give_back` frees memory after each use. With it, the encoder is not kept either."""

    def __init__(self, codec: AudioCodec, driver: Driver, give_back: Callable[[], None] | None) -> None:
        self._codec = codec
        self._driver = driver
        self._give_back = give_back
        self._voices = RecentVoices()
        self._encoding = threading.Lock()  # the encoder has one state, for all the calls of a clip

    def encode(self, waveform: Tensor) -> Tensor:
        """[channels, samples] -> codes [frames, codebooks]. A clip that was encoded lately is known by its samples."""
        with self._encoding:
            return self._voices.codes(waveform, self._encode).clone()

    def voice(self, waveform: Tensor, transcript: str | None, level: float | None) -> Voice:
        return Voice(self.encode(waveform), transcript, self._codec.spec.fingerprint, level)

    def load_encoder(self) -> None:
        if self._give_back is None:
            with self._encoding:
                self._driver.run(self._codec.load_encoder)

    def decode(self, codes: Tensor) -> Audio:
        spec = self._codec.spec
        check_codes("The codes", codes, range(1, spec.codebooks + 1), spec.codebook_size)
        if self._codec.state.tensors:
            waveform = self._driver.with_slot(partial(self._decode, codes))
        else:
            waveform = self._decode(codes, 0)
        if self._give_back is not None:
            self._driver.run(self._give_back)
        return Audio(waveform, spec.sample_rate)

    def _encode(self, waveform: Tensor) -> Tensor:
        chunks = self._timed("encoding", partial(self._codec.encode, waveform))  # which may load the encoder
        parts = []
        while (part := self._timed("encoding", lambda: next(chunks, None))) is not None:
            parts.append(part)
        if self._give_back is not None:
            self._driver.run(self._codec.unload_encoder)
            self._driver.run(self._give_back)
        return torch.cat(parts)

    def _decode(self, codes: Tensor, slot: int) -> Tensor:
        spec = self._codec.spec
        parts = [torch.zeros((spec.channels, 0), dtype=torch.float32, device="cpu")]
        for frames, kept in windows(spec, len(codes)):
            span = Span(slot, frames.start, codes[frames])
            (waveform,) = self._timed("codec", partial(self._codec.decode_many, [span]))
            parts.append(waveform[:, kept])
        return torch.cat(parts, dim=1)

    def _timed(self, stage: str, work: Callable[[], T]) -> T:
        return self._driver.run(partial(self._driver.scheduler.metrics.timed, stage, work))
