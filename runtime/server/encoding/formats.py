"""The formats on offer, and the encoder for each."""

from dataclasses import dataclass, replace
from typing import Annotated, Protocol

from pydantic import Field

from ...audio import Audio
from ..errors import RefusalError
from .samples import SampleEncoder

SampleRate = Annotated[int, Field(ge=8000, le=48000)]


class Encoder(Protocol):
    def is_quick(self, piece: Audio) -> bool:
        """Whether feeding it takes less than handing the work to another thread would."""

    def feed(self, piece: Audio) -> bytes:
        """The next bytes. A piece with a finish reason is the last."""


@dataclass(frozen=True)
class Format:
    """The codec and the container go by FFmpeg's names."""

    media_type: str
    codec: str
    container: str | None = None  # None: bare samples, which are mono
    rate: int | None = None  # None: the model's own, or the nearest that the codec has
    mono: bool = False
    rates: tuple[int, ...] = ()  # that the codec has, unless it takes any

    def at(self, rate: int | None) -> "Format":
        """At the rate that a client asked for, if it did."""
        if rate is None:
            return self
        if self.rates and rate not in self.rates:
            choices = ", ".join(map(str, self.rates))
            raise RefusalError(400, f"This format has no sample_rate of {rate}. Choose from: {choices}.", "sample_rate")
        return replace(self, rate=rate)

    def encoder(self, *, streamed: bool) -> Encoder:
        """Unless `streamed`, a container's header states its length, and so all its bytes come with the last piece."""
        if self.container is None:
            assert self.rate is not None
            return SampleEncoder(self.codec, self.rate)
        from .containers import ContainerEncoder  # the one user of PyAV

        rates = (self.rate,) if self.rate else self.rates
        return ContainerEncoder(self.container, self.codec, rates, mono=self.mono, streamed=streamed)


_MPEG_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
FORMATS = {
    "mp3": Format("audio/mpeg", "libmp3lame", "mp3", rates=_MPEG_RATES),
    "opus": Format("audio/ogg", "libopus", "ogg", 48000, rates=(8000, 12000, 16000, 24000, 48000)),
    "aac": Format("audio/aac", "aac", "adts", rates=_MPEG_RATES),
    "flac": Format("audio/flac", "flac", "flac"),
    "wav": Format("audio/wav", "pcm_s16le", "wav"),
    "pcm": Format("audio/pcm", "pcm_s16le", rate=24000),
    "mulaw": Format("audio/pcmu", "pcm_mulaw", rate=8000),
    "alaw": Format("audio/pcma", "pcm_alaw", rate=8000),
}
