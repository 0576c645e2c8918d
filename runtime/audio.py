"""Waveforms, and reading and writing sound files."""

import io
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from torch import Tensor

from ..artifacts.atomic import new_file
from ..artifacts.errors import Error, check_count, unknown
from ..artifacts.manifest import Codec
from .segments import Segment

_FORMATS = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3"}
_WRITE_BLOCK = 2**16  # libsndfile's Vorbis encoder overflows the stack on one long write
_MOST_IN_WAV = 2**31 - 2**10  # samples of 16 bits
_DENSEST = 8 * 96000  # samples a second, so that a small file cannot unpack into gigabytes
_NO_OTHER_FILES = {"protocol_whitelist": "none"}  # or a playlist could have FFmpeg open the paths and URLs in it
_CLIP_CURE = "Export it again, as wav, flac, mp3, m4a, ogg or webm."
_SILENCE = 1e-4  # -80 dBFS, about three steps of 16-bit audio


@dataclass(frozen=True, eq=False)
class Audio:
    """`waveform` is float32 [channels, samples] on the CPU. Of a stream's pieces, the last has the `finish_reason`.

    `candidate` counts from 0 where `n` were asked for. `segments` are its sentences. In a stream, the piece that ends
    a chunk has that chunk's, timed from the start of the stream.
    """

    waveform: Tensor
    sample_rate: int
    finish_reason: str | None = None
    candidate: int = 0
    segments: tuple[Segment, ...] = ()

    @property
    def seconds(self) -> float:
        return self.waveform.shape[1] / self.sample_rate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write .wav or .flac (16-bit), .ogg or .mp3, clipped to [-1, 1]."""
        content = io.BytesIO()
        with SoundWriter(content, path) as writer:
            writer.write(self)
        with new_file(path) as draft:
            draft.write_bytes(content.getbuffer())


class _Watched(io.FileIO):
    """A file that keeps its first failure to write. libsndfile's encoders would pass over one."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = self.failure or error
        return len(content)


class SoundWriter:
    """Writes audio to `file` as it comes, in the format of `path`, which is the name that it will have in the end."""

    def __init__(self, file: Path | io.BytesIO, path: str | os.PathLike[str]) -> None:
        self._format = sound_format(path)
        self._file = file if isinstance(file, io.BytesIO) else _Watched(file, "w+")
        self._path = path
        self._sound: Any = None
        self._samples = 0

    def write(self, audio: Audio) -> None:
        import soundfile

        if self._sound is None:
            try:
                rate = audio.sample_rate
                self._sound = soundfile.SoundFile(self._file, "w", rate, len(audio.waveform), format=self._format)
            except soundfile.LibsndfileError as error:
                raise Error(f"Cannot write {self._path} at {rate} Hz: {error.error_string} Use .wav.") from error
        self._samples += audio.waveform.numel()
        if self._format == "WAV" and self._samples > _MOST_IN_WAV:
            raise Error(f"{self._path} would pass the 4 GiB that a wav file can hold. Use .flac, .ogg or .mp3.")
        for block in audio.waveform.clamp(-1, 1).T.split(_WRITE_BLOCK):
            self._sound.write(block.numpy())
        self._check_written()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._sound is not None:
            self._sound.close()
        if isinstance(self._file, _Watched):
            self._file.close()
        if failure is None:
            self._check_written()

    def _check_written(self) -> None:
        if isinstance(self._file, _Watched) and self._file.failure:
            raise Error(f"Cannot write {self._path}: {self._file.failure.strerror}. Free some space.")


Clip = str | os.PathLike[str] | io.BytesIO | Audio | tuple[Tensor, int]


def wav_stream(pieces: Iterable[Audio]) -> Iterator[tuple[Audio, bytes]]:
    """Each piece with its part of a 16-bit wav file. Its header gives the largest length, meaning unknown."""
    for index, piece in enumerate(pieces):
        channels = len(piece.waveform)
        rate = piece.sample_rate
        layout = struct.pack("<IHHIIHH", 16, 1, channels, rate, 2 * channels * rate, 2 * channels, 16)
        header = b"" if index else b"RIFF\xff\xff\xff\xffWAVEfmt " + layout + b"data\xff\xff\xff\xff"
        yield piece, header + (piece.waveform.T.clamp(-1, 1) * 32767).round().short().numpy().tobytes()


def sound_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise unknown("sound file ending", suffix, _FORMATS)
    return _FORMATS[suffix]


def read_clip(clip: Clip, codec: Codec, most_frames: int, *, level: bool = False) -> Tensor:
    """A reference clip as float32 [channels, samples] at the codec's rate, from one to `most_frames` frames long.

    With `level`, it is moved towards -20 dBFS by at most 3 dB, and a stereo codec takes its first two channels.
    """
    longest = (most_frames + 1) * codec.hop / codec.sample_rate
    if isinstance(clip, str | os.PathLike):
        name = os.fspath(clip)
        waveform, rate = _read_file(Path(clip), longest)
    elif isinstance(clip, io.BytesIO):
        name = "The clip"
        waveform, rate = _read_sound(io.BytesIO(clip.getvalue()), "the clip", longest)
    else:
        name = "The clip"
        waveform, rate = _from_memory(clip)
    if waveform.shape[1] >= longest * rate:
        raise Error(f"{name} is longer than the {longest:.1f} s that fit this bundle's context. Trim it.")
    if not waveform.isfinite().all():
        raise Error(f"{name} holds samples that are NaN or infinite. Export it again.")
    if level and codec.channels == 2:
        waveform = waveform[:2]
    if len(waveform) != codec.channels:
        waveform = waveform.mean(0, keepdim=True).expand(codec.channels, -1)
    if rate != codec.sample_rate and waveform.numel():
        import soxr

        waveform = torch.from_numpy(soxr.resample(waveform.T.contiguous().numpy(), rate, codec.sample_rate)).T
    if waveform.shape[1] < codec.hop:
        frame = 1000 * codec.hop / codec.sample_rate
        raise Error(f"{name} is empty or shorter than one frame ({frame:.0f} ms). Give a few seconds of speech.")
    if waveform.abs().max() < _SILENCE:
        raise Error(f"{name} is silent. Give a few seconds of speech.")
    if level:
        gain = (-20 - 10 * waveform.square().mean().log10()).clamp(-3, 3)
        waveform = waveform * 10 ** (gain / 20)
    return waveform


def _read_file(path: Path, seconds: float) -> tuple[Tensor, int]:
    try:
        # Opened again by descriptor, so that the content decides the format and not the file's name.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            return _read_sound(file, str(path), seconds)
    except (OSError, ValueError) as error:
        raise Error(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from error


def _read_sound(source: BinaryIO, name: str, seconds: float) -> tuple[Tensor, int]:
    """The first sound track, read to its end whatever length it states, or until it has passed `seconds`."""
    import av

    blocks = []
    samples = 0
    rate = 1
    # Before its release 19, which needs Python 3.12 and has no such option, PyAV refuses tags that are not UTF-8.
    any_tags: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(source, "r", container_options=_NO_OTHER_FILES, **any_tags) as container:
            if not container.streams.audio:
                raise Error(f"Cannot read {name} as audio: it has no sound track. {_CLIP_CURE}")
            as_float = av.AudioResampler("flt")
            for frame in (frame for coded in container.decode(audio=0) for frame in as_float.resample(coded)):
                rate = frame.sample_rate
                if rate * frame.layout.nb_channels > _DENSEST:
                    cause = "it has too many channels or too high a rate"
                    raise Error(f"Cannot read {name}: {cause}. Export it as stereo.")
                blocks.append(torch.from_numpy(frame.to_ndarray()).view(frame.samples, -1))
                samples += frame.samples
                if samples > seconds * rate:
                    break
            track = container.streams.audio[0]
            missing = round((track.duration or 0) * (track.time_base or 0) * rate) - samples
            if blocks and 0 < missing < rate // 100:  # FFmpeg trims a few milliseconds too many off a short ogg
                blocks.append(torch.zeros((missing, blocks[0].shape[1])))
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = "it is damaged, or several files joined" if blocks else "it is empty, damaged or of no known format"
        raise Error(f"Cannot read {name} as audio: {cause}. {_CLIP_CURE}") from error
    return torch.cat(blocks).T if blocks else torch.zeros((1, 0)), rate


def _from_memory(clip: object) -> tuple[Tensor, int]:
    if isinstance(clip, Audio):
        clip = (clip.waveform, clip.sample_rate)
    if isinstance(clip, tuple) and len(clip) == 2 and hasattr(clip[0], "shape"):
        waveform = torch.atleast_2d(torch.as_tensor(clip[0]))
        if waveform.is_floating_point() and waveform.dim() == 2 and 1 <= len(waveform) <= 64:
            return waveform.detach().float().cpu(), check_count("A clip's sample rate", clip[1], 1)
    raise Error("A clip is a path, a BytesIO, an Audio, or a float waveform [channels, samples] and its sample rate.")
