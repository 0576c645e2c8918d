"""One client's speech, in any protocol: from texts to pieces and their bytes, with what is measured on the way."""

import asyncio
import io
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from ...artifacts.errors import Error, UnknownError
from ..audio import Audio
from ..effects import EffectChain, Effects
from ..scheduling.handle import Handle, Usage
from ..segments import Segment
from ..text.reading import NothingToSayError
from ..voice import Voice
from .encoding.formats import Encoder
from .errors import RefusalError
from .log import Entry
from .requests import FIELDS, Delivery, not_taken, read_data_url, without_boilerplate
from .service import Service
from .voices import DESCRIBING

_SHORT_TEXT = 512  # characters
_SILENCE = 0.2  # seconds, for a text with nothing to say


class Stream:
    """It follows a player that starts with the first bytes, to count underruns and to know how far ahead it is."""

    def __init__(self, service: Service, delivery: Delivery, entry: Entry) -> None:
        self.delivery = delivery
        self.entry = entry
        self._usage = Usage()
        self.seconds = 0.0  # sent so far
        self._service = service
        self._settings = dict(delivery.settings)
        if not service.model.manifest.plan.defaults.get("min_frames"):
            self._settings.setdefault("min_frames", 1)  # no format can hold nothing
        self._voice: Voice | None = None
        self._encoder: Encoder | None = None
        self._dry_at = 0.0  # when the player will have played all that it was sent
        self._playing = False  # whether running dry would be the server's doing
        entry.voice = "ref_audio" if delivery.clip else delivery.voice
        entry.ignored = (*delivery.ignored, *self._drop_hints()) or None

    @property
    def ahead(self) -> float:
        """Seconds of audio that the player has in hand."""
        return self._dry_at - time.monotonic()

    def accept(self, text: str, field: str) -> None:
        """Check and count text that the client sent."""
        most = self._service.limits.text
        if len(text) > most:
            raise RefusalError(
                400, f"{field} has {len(text)} characters, and this server takes {most}. Split it.", field
            )
        self.entry.characters = (self.entry.characters or 0) + len(text)
        if self._service.log_text:
            self.entry.text = ((self.entry.text or "") + text)[:most]

    async def pieces(self, text: str) -> AsyncGenerator[Audio, None]:
        """A text's audio, whose last piece has a finish reason. Closing this cancels it."""
        self._playing = self.ahead > 0
        handle = await self._start(text)
        if handle is None:
            yield Audio(self.silence(_SILENCE).waveform, self._rate, "stop", segments=(Segment(text, 0, _SILENCE),))
            return
        tempo = None if self._takes_speed else EffectChain(Effects(self.delivery.speed))
        try:
            with handle:
                async for piece in handle:
                    assert isinstance(piece, Audio)
                    if piece.finish_reason:
                        self._usage = Usage(*map(sum, zip(self._usage, handle.usage, strict=True)))
                    for paced in [piece] if tempo is None else tempo.apply(piece):
                        yield paced
        except Error as error:
            if handle.failure is not None:
                self._service.report_failure(handle.failure)
            raise RefusalError(500, str(error)) from error

    def tokens(self) -> dict[str, int]:
        """OpenAI's `usage`. Prompt rows and frames stand for tokens."""
        rows, frames = self._usage
        return {"input_tokens": rows, "output_tokens": frames, "total_tokens": rows + frames}

    def silence(self, seconds: float) -> Audio:
        channels = 1 if self._settings.get("mono") else len(self._service.first_speech.waveform)
        return Audio(torch.zeros((channels, round(seconds * self._rate)), dtype=torch.float32), self._rate)

    async def encode(self, piece: Audio) -> bytes:
        """The bytes to send for a piece. The last of a text ends its file, so that nothing is held back."""
        if self._encoder is None:
            self._encoder = self.delivery.format.encoder(streamed=self.delivery.streamed)
        encoder = self._encoder
        content = encoder.feed(piece) if encoder.is_quick(piece) else await asyncio.to_thread(encoder.feed, piece)
        self._measure(piece.seconds)
        if piece.finish_reason:
            self._encoder = None
        return content

    @property
    def _rate(self) -> int:
        return self._service.first_speech.sample_rate

    @property
    def _takes_speed(self) -> bool:
        """A masked model sets its speed by choosing a length. Given one, it leaves the tempo to the server."""
        has_length = "duration" in self._settings or "frames" in self._settings
        return not (has_length and self._service.model.manifest.plan.decoder.masked)

    def _drop_hints(self) -> list[str]:
        """Take out what clients send to any model and this one has no use for. Returns those fields."""
        settings = self._settings
        sent = set(settings)
        if "instruction" in settings:
            settings["instruction"] = without_boilerplate(str(settings["instruction"]))
        for name in ("instruction", "language"):
            if name in self._service.unused_hints or str(settings.get(name)).lower() in ("", "auto"):
                settings.pop(name, None)
        return sorted(FIELDS[name] for name in sent - settings.keys())

    def _measure(self, seconds: float) -> None:
        if not seconds:
            return
        entry = self.entry
        meters = self._service.meters
        now = time.monotonic()
        if entry.first_audio_ms is None:
            entry.first_audio_ms = round(1000 * (now - entry.began))
            meters.first_audio.observe(now - entry.began)
        if self._playing and self._dry_at < now and self.delivery.streamed:
            entry.underruns = (entry.underruns or 0) + 1
            meters.underruns.inc()
        self._playing = True
        self._dry_at = max(self._dry_at, now) + seconds
        self.seconds += seconds
        entry.audio_seconds = round(self.seconds, 2)
        meters.audio.inc(seconds)

    async def _start(self, text: str) -> Handle | None:
        service = self._service
        if self.delivery.clip:
            intake = service.clips
        else:
            intake = service.short_texts if len(text) <= _SHORT_TEXT else service.long_texts
        described = any(self._description) or service.model.manifest.plan.decoder.speakers
        if described and not service.keeps_speaker and self._voice is None and self._keeps_speaker():
            # This may speak, and so run rounds for every request: an interrupt would fail them all.
            self._voice = await service.long_texts.run(self._find_voice, interruptible=False)
        return await intake.run(partial(self._submit, text), discard=_cancel)

    @property
    def _description(self) -> tuple[object, ...]:
        values = (self._settings.get(name) for name in DESCRIBING)
        return tuple(tuple(value) if isinstance(value, list) else value for value in values)

    def _keeps_speaker(self) -> bool:
        """Whether the speaker may not be left to chance. A request with a seed gets what the library gives for it."""
        delivery = self.delivery
        if delivery.clip or "transcript" in self._settings:
            return False
        conditioning = self._service.model.manifest.plan.decoder.conditioning
        if conditioning and conditioning.of_voice and "conditioning" in self._settings:
            return False
        return delivery.in_parts or (bool(delivery.voice) and "seed" not in self._settings)

    def _find_voice(self) -> Voice | None:
        voices = self._service.voices
        voice = voices.get(self.delivery.voice)
        speaker = voices.speaker(self.delivery.voice)
        if speaker is not None:
            self._settings.setdefault("speaker", speaker)
        if voice is None and self._keeps_speaker():
            with _in_terms_of_fields():
                return voices.own(*self._description)
        return voice

    def _submit(self, text: str) -> Handle | None:
        """Check a text, encode its clip and queue it. This blocks. None if it has nothing to say."""
        delivery = self.delivery
        if self._voice is None and not delivery.clip:
            self._voice = self._find_voice()
        voice = io.BytesIO(read_data_url(delivery.clip)) if delivery.clip else self._voice
        settings = self._settings | {"voice": voice, "normalize": self._service.normalize}
        if delivery.speed != 1 and self._takes_speed:
            settings["speed"] = delivery.speed
        try:
            with _in_terms_of_fields():
                return self._service.model.submit(text, audio=True, stream=delivery.streamed, keep=False, **settings)
        except NothingToSayError:
            return None


@contextmanager
def _in_terms_of_fields() -> Iterator[None]:
    """Refuse a setting that the model lacks by the name of its field."""
    try:
        yield
    except UnknownError as error:
        if not error.what.startswith("setting"):
            raise
        raise not_taken(error.name) from error


def _cancel(handle: Handle | None) -> None:
    if handle is not None:
        handle.cancel()
