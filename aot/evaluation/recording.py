"""What speaking hands to scoring. It is plain data with a file form, so the two can run on different machines."""

import os
from dataclasses import dataclass

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ...artifacts.atomic import new_file
from ...artifacts.errors import Error
from ...runtime.audio import Audio

_MARK = "framekiln_recording"


class Divergence(msgspec.Struct, frozen=True):
    """KL(baseline ‖ bundle) in nats a draw, with both forced through the baseline's utterances.

    `nats` is None if it could not be measured, and `reason` then says why.
    """

    nats: float | None = None
    worst_frame: float | None = None  # the largest mean of one frame's draws
    frames: int = 0
    utterances: int = 0
    reason: str | None = None


@dataclass(frozen=True)
class Speech:
    """One bundle's utterances. Number i was spoken with `seed + i`; one that failed has no samples."""

    bundle: str
    seed: int
    audio: list[Audio]


@dataclass(frozen=True)
class Recording:
    """The same texts as spoken by a bundle, and by its baseline if it has one."""

    texts: list[str]
    speech: Speech
    baseline: Speech | None = None
    divergence: Divergence | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, with the samples as they are: unrounded and unclipped."""
        tensors: dict[str, Tensor] = {}
        sides = []
        for side, speech in enumerate(filter(None, (self.speech, self.baseline))):
            tensors |= {
                f"{side}.{index}": audio.waveform.contiguous().clone() for index, audio in enumerate(speech.audio)
            }
            clips = [(audio.sample_rate, audio.finish_reason) for audio in speech.audio]
            sides.append(_Side(speech.bundle, speech.seed, clips))
        header = msgspec.json.encode(_Header(self.texts, sides, self.divergence))
        with new_file(path) as draft:
            draft.write_bytes(save(tensors, {_MARK: header.decode()}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recording":
        speeches = []
        try:
            with safe_open(path, "pt") as file:
                header = msgspec.json.decode((file.metadata() or {})[_MARK], type=_Header)
                for side, own in enumerate(header.sides):
                    audio = [
                        Audio(file.get_tensor(f"{side}.{index}").clone(), sample_rate, finish_reason)
                        for index, (sample_rate, finish_reason) in enumerate(own.clips)
                    ]
                    speeches.append(Speech(own.bundle, own.seed, audio))
        except (SafetensorError, OSError, KeyError, msgspec.DecodeError) as error:
            raise Error(f"{path} is not a readable recording ({error}). Copy or record it again.") from error
        baseline = speeches[1] if len(speeches) > 1 else None
        return cls(header.texts, speeches[0], baseline, header.divergence)


class _Side(msgspec.Struct):
    bundle: str
    seed: int
    clips: list[tuple[int, str | None]]  # the sample rate and the finish reason of each


class _Header(msgspec.Struct):
    texts: list[str]
    sides: list[_Side]
    divergence: Divergence | None
