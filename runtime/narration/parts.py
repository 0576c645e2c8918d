"""The folder beside an unfinished sound file, which keeps each chunk's audio for a later run."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from ...artifacts.atomic import new_file
from ...artifacts.errors import Error
from ..audio import Audio
from ..outfiles import exclusive
from ..voice import Voice
from .retries import Take

_FULL_SCALE = 32767
_OURS = re.compile(r"\.?(?:seed|so-far\.\w+|\d+-[0-9a-f]{16}\.safetensors)(?:\.[0-9a-f]{8}\.partial)?")


class Part(NamedTuple):
    take: Take
    as_voice: dict[str, object]  # the settings that it gives to the chunks after it, if it is their voice
    settles_voice: bool


def parts_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


@contextmanager
def open_parts(output: Path) -> Iterator["Parts"]:
    """The parts are removed if the block succeeds, and otherwise kept if there are any."""
    folder = parts_folder(output)
    with exclusive(output):
        if folder.exists() and not (folder.is_dir() and ((folder / "seed").exists() or not _others(folder))):
            raise Error(f"{folder} exists, and is not from an earlier run. Move it, or choose another output.")
        folder.mkdir(exist_ok=True)
        finished = False
        try:
            yield Parts(folder)
            finished = True
        finally:
            if finished or not any(folder.glob("*.safetensors")):
                for path in set(folder.iterdir()) - set(_others(folder)):
                    path.unlink()
                with suppress(OSError):
                    folder.rmdir()


def _others(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not _OURS.fullmatch(path.name)]


class Parts:
    """A part's name has a hash of all that decides its audio, so one that no longer applies is never found."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def seed(self) -> int:
        """For a caller who gave none: a new one, or that of the run that is being resumed."""
        path = self.folder / "seed"
        with suppress(OSError, ValueError):
            return int(path.read_text()) % 2**64
        seed = secrets.randbits(64)
        with new_file(path) as draft:
            draft.write_text(str(seed))
        return seed

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def get(self, name: str) -> Part | None:
        """None if it is absent or damaged."""
        try:
            tensors = load(self._path(name).read_bytes())
            about = json.loads(tensors["about"].numpy().tobytes())
            audio = Audio(tensors["samples"] / _FULL_SCALE, about["rate"], about["finish_reason"])
            as_voice = about["as_voice"]
            if "codes" in tensors:
                as_voice["voice"] = Voice(tensors["codes"], about["transcript"])
            return Part(Take(audio, about["tries"], about["fault"]), as_voice, about["settles_voice"])
        except (OSError, SafetensorError, ValueError, KeyError):
            return None

    def put(self, name: str, part: Part) -> Part:
        """Returns it as it is kept, in 16 bits, so that a resumed run writes the same samples."""
        audio = part.take.audio
        as_voice = dict(part.as_voice)
        voice = as_voice.pop("voice", None)
        samples = (audio.waveform.clamp(-1, 1) * _FULL_SCALE).round().short().contiguous()
        tensors = {"samples": samples}
        about = {
            "rate": audio.sample_rate,
            "finish_reason": audio.finish_reason,
            "tries": part.take.tries,
            "fault": part.take.fault,
            "as_voice": as_voice,
            "settles_voice": part.settles_voice,
        }
        if isinstance(voice, Voice):
            tensors["codes"] = voice.codes.cpu().contiguous()
            about["transcript"] = voice.transcript
        tensors["about"] = torch.tensor(list(json.dumps(about).encode()), dtype=torch.uint8)
        with new_file(self._path(name)) as draft:
            draft.write_bytes(save(tensors))
        kept = Audio(samples / _FULL_SCALE, audio.sample_rate, audio.finish_reason)
        return part._replace(take=part.take._replace(audio=kept))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"
