"""A long text spoken chunk by chunk, several at a time, and written in order as they end."""

import hashlib
import os
import shutil
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import torch

from ...artifacts.atomic import new_file
from ..audio import Audio, SoundWriter
from ..scheduling.handle import Handle
from ..scheduling.jobs import Job, overall_reason
from ..scheduling.protocols import Run
from ..segments import Segment, Timeline
from ..text.chunks import MOST_LEADING, Chunk
from ..text.sentences import Passage
from ..voice import Voice
from .parts import Part, Parts, open_parts
from .retries import best_take
from .subtitles import write_subtitles

Settings = Mapping[str, object]
Started = tuple[Handle, Job[Run]]
Start = Callable[[str, Settings, int], Started]  # submits a text as the chunk of that index
OnProgress = Callable[[int, int, int], None]  # the chunks written, those of them from an earlier run, and all


class Failure(NamedTuple):
    """A chunk that went wrong in every try. The likeliest of them is in the file."""

    chunk: int  # from 1
    start: float  # seconds
    text: str
    fault: str
    tries: int


@dataclass
class Narration:
    """What `Model.narrate` wrote."""

    chunks: int
    seconds: float = 0.0
    finish_reason: str = "stop"
    segments: list[Segment] = field(default_factory=list)
    resumed: int = 0  # chunks that an earlier run had made
    retried: int = 0  # chunks that took more than one try
    failures: list[Failure] = field(default_factory=list)


class Narrator:
    """`settings` have their voices encoded, and `bundle` identifies the model. `ahead` chunks may be under way."""

    def __init__(
        self, chunks: Sequence[Chunk], settings: Settings, start: Start, bundle: bytes, *, ahead: int, retries: int
    ) -> None:
        if len(chunks) > 1 and (settings.get("duration") or settings.get("frames")):  # its family shares that out
            shares = [share for chunk in chunks for share in chunk.shares]
            chunks = [chunks[-1]._replace(text=" ".join(chunk.text for chunk in chunks), shares=shares, speaker="")]
        self._chunks = chunks
        self._settings = {name: value for name, value in settings.items() if value is not None} | {"normalize": None}
        self._speed = float(cast("float", settings.get("speed") or 1))
        self._start = start
        self._bundle = bundle
        self._ahead = ahead
        self._retries = retries
        self._under_way: dict[int, Started] = {}
        self._narration = Narration(len(chunks))

    def write(
        self, output: Path, subtitles: str | os.PathLike[str] | None, sample_rate: int, progress: OnProgress | None
    ) -> Narration:
        """The file appears when it is whole. Until then, what there is of it is among its parts."""
        timeline = Timeline(sample_rate)
        if len(self._chunks) == 1:
            part = self._made(0, self._started(0), leads=False)
            part.take.audio.save(output)
            self._note(0, part, timeline)
            self._write_subtitles(subtitles)
            return self._narration
        with open_parts(output) as parts, closing(self._parts(parts)) as made:
            so_far = parts.folder / f"so-far{output.suffix}"
            with SoundWriter(so_far, output) as writer:
                for index, part in enumerate(made):
                    writer.write(part.take.audio)
                    self._note(index, part, timeline)
                    writer.write(self._pause(index, part.take.audio, timeline))
                    if progress is not None:
                        progress(index + 1, self._narration.resumed, len(self._chunks))
            self._write_subtitles(subtitles)
            with new_file(output) as draft:
                shutil.move(so_far, draft)
        return self._narration

    def _write_subtitles(self, path: str | os.PathLike[str] | None) -> None:
        if path is not None:
            write_subtitles(path, self._narration.segments)

    def _note(self, index: int, part: Part, timeline: Timeline) -> None:
        chunk = self._chunks[index]
        audio, tries, fault = part.take
        narration = self._narration
        if fault is not None:
            narration.failures.append(Failure(index + 1, narration.seconds, chunk.said, fault, tries))
        if tries > 1:
            narration.retried += 1
        narration.finish_reason = overall_reason((narration.finish_reason, audio.finish_reason))
        narration.segments += timeline.add(chunk.shares, [audio.waveform])
        narration.seconds += audio.seconds

    def _pause(self, index: int, audio: Audio, timeline: Timeline) -> Audio:
        seconds = self._chunks[index].pause if index + 1 < len(self._chunks) else 0
        samples = round(seconds * audio.sample_rate / self._speed)
        pause = Audio(torch.zeros((len(audio.waveform), samples), dtype=torch.float32), audio.sample_rate)
        timeline.skip(samples)
        self._narration.seconds += pause.seconds
        return pause

    def _parts(self, parts: Parts) -> Generator[Part, None, None]:
        """Each chunk's, from an earlier run or made now. Without a voice, the first go one by one to give it."""
        self._settings.setdefault("seed", parts.seed())
        leads = not self._settings.get("voice")
        digest = self._digest()
        queued = 0
        try:
            for index in range(len(self._chunks)):
                while queued < min(index + (1 if leads else self._ahead), len(self._chunks)):
                    if not parts.has(self._name(queued, digest)):
                        self._under_way[queued] = self._started(queued)
                    queued += 1
                name = self._name(index, digest)
                part = None if index in self._under_way else parts.get(name)
                if part is None:
                    started = self._under_way.pop(index, None) or self._started(index)
                    part = parts.put(name, self._made(index, started, leads=leads))
                else:
                    self._narration.resumed += 1
                if leads:
                    self._settings |= part.as_voice
                    leads = not part.settles_voice
                    digest = self._digest()
                yield part
        finally:
            for handle, _ in self._under_way.values():
                handle.cancel()

    def _started(self, index: int, **changed: object) -> Started:
        chunk = self._chunks[index]
        return self._start(Passage(chunk.said, chunk.boundary), self._settings | changed, index)

    def _made(self, index: int, started: Started, *, leads: bool) -> Part:
        jobs: dict[Audio, Job[Run]] = {}

        def audio_of(attempt: Started) -> Audio:
            handle, job = attempt
            with handle:
                audio = cast("Audio", handle.result())
            jobs[audio] = job
            return audio

        def again(seed: int | None) -> Audio:
            return audio_of(self._started(index, seed=seed))

        chunk = self._chunks[index]
        take = best_take(audio_of(started), chunk.said, self._settings, self._retries, again)
        if not leads or take.fault == "stopped at once":
            return Part(take, {}, index >= MOST_LEADING)
        job = jobs[take.audio]
        return Part(take, job.as_voice(), job.settles_voice)

    def _digest(self) -> bytes:
        """Of all that decides a chunk's audio, but for its text and its place."""
        settings = [(name, _plain(value)) for name, value in sorted(self._settings.items()) if value is not None]
        return hashlib.sha256(self._bundle + repr((settings, self._retries)).encode()).digest()

    def _name(self, index: int, digest: bytes) -> str:
        return f"{index + 1:06}-{hashlib.sha256(digest + self._chunks[index].said.encode()).hexdigest()[:16]}"


def _plain(value: object) -> object:
    """A setting as what `repr` gives whole."""
    if isinstance(value, Voice):
        embedding = () if value.embedding is None else (value.embedding.tolist(),)
        return value.codes.tolist(), value.transcript, value.level, *embedding
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
