"""A codec outside any request: clips to voices, and whole codes to audio.

Both take the model's lock for one call of the codec at a time, so that streams go on in between.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Codec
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
        self._voices = RecentVoices[Voice]()
        self._encoding = threading.Lock()  # the encoder has one state, for all the calls of a clip

    def voice(self, waveform: Tensor, transcript: str | None, level: float | None) -> Voice:
        """The voice of a clip [channels, samples]. One that was encoded lately is known by its samples."""
        _check_clip(self._codec.spec, waveform.shape[1])
        with self._encoding:
            kept = self._voices.get(waveform, self._encode)
        embedding = None if kept.embedding is None else kept.embedding.clone()
        return replace(kept, codes=kept.codes.clone(), transcript=transcript, level=level, embedding=embedding)

    def load_encoder(self) -> None:
        if self._give_back is None and self._codec.spec.encodes:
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

    def _encode(self, waveform: Tensor) -> Voice:
        spec = self._codec.spec
        embedding = None
        if spec.speaker_encoder:
            embedding = self._timed("encoding", partial(self._codec.embed, waveform))
        chunks = self._timed("encoding", partial(self._codec.encode, waveform))  # which may load the encoder
        parts = []
        while (part := self._timed("encoding", lambda: next(chunks, None))) is not None:
            parts.append(part)
        if self._give_back is not None:
            self._driver.run(self._codec.unload_encoder)
            self._driver.run(self._give_back)
        maker = spec.speaker_encoder.fingerprint if spec.speaker_encoder else None
        return Voice(torch.cat(parts), codec=spec.fingerprint, embedding=embedding, speaker_encoder=maker)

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


def _check_clip(spec: Codec, samples: int) -> None:
    if not spec.encodes:
        raise Error(
            "This bundle has no encoder for clips, since the model that it was built from takes none. "
            "To clone a voice, build a model that can."
        )
    if spec.longest_clip and samples > spec.longest_clip * spec.hop:
        seconds = spec.longest_clip * spec.hop / spec.sample_rate
        raise Error(f"The clip is longer than the {seconds:g} s that this bundle's codec encodes. Trim it.")
