"""An encoded reference clip, and its file."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar, cast

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..artifacts.atomic import new_file
from ..artifacts.errors import Error, check_number
from ..artifacts.manifest import Codec, SpeakerEncoder
from .audio import Clip
from .text.checks import check_text

FORMAT = "1"
_MARK = "framekiln_voice"
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Voice:
    """`codes` is int64 [frames, codebooks]. `codec` is the fingerprint of the codec that made them, if known.

    `level` is the clip's RMS, for a model that speaks as loud as its reference. `embedding` is float32 [width], from
    a bundle that has a speaker encoder, and `speaker_encoder` is the fingerprint of that encoder, if known.
    """

    codes: Tensor
    transcript: str | None = None
    codec: str | None = None
    level: float | None = None
    embedding: Tensor | None = None
    speaker_encoder: str | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = {_MARK: FORMAT, "transcript": self.transcript, "codec": self.codec, "level": self.level}
        fields["speaker_encoder"] = self.speaker_encoder
        tensors = {"codes": self.codes.contiguous()}
        if self.embedding is not None:
            tensors["embedding"] = self.embedding.contiguous()
        metadata = {name: str(value) for name, value in fields.items() if value is not None}
        with new_file(path) as draft:
            draft.write_bytes(save(tensors, metadata))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Voice":
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get(_MARK, FORMAT) != FORMAT:
                    raise Error(f"{path} has voice format {metadata[_MARK]}, which is newer. Upgrade framekiln.")
                names = file.keys()
                return cls(
                    codes=file.get_tensor("codes").clone(),
                    transcript=metadata.get("transcript"),
                    codec=metadata.get("codec"),
                    level=float(metadata["level"]) if "level" in metadata else None,
                    embedding=file.get_tensor("embedding").clone() if "embedding" in names else None,
                    speaker_encoder=metadata.get("speaker_encoder"),
                )
        except (SafetensorError, OSError, ValueError) as error:
            raise Error(f"{path} is not a readable saved voice ({error}). Encode the clip again.") from error

    def check(self, codec: Codec | None, codebooks: int, size: int) -> None:
        """Refuse a voice without `codebooks` codes below `size` from this codec, or with another model's embedding."""
        if codec is not None and self.codec not in (None, codec.fingerprint):
            raise Error("This voice was encoded by another codec. Encode its clip again with this bundle.")
        check_codes("A voice's codes", self.codes, range(codebooks, 2**16), size)
        if not len(self.codes):
            raise Error("This voice has no frames. Encode a few seconds of speech.")
        if self.level is not None:
            check_number("A voice's level", self.level, 0, 2**32)
        if codec is not None and codec.speaker_encoder is not None and self.embedding is not None:
            self._check_embedding(codec.speaker_encoder)

    def _check_embedding(self, encoder: SpeakerEncoder) -> None:
        cure = "Encode its clip again with this bundle."
        embedding = self.embedding
        if self.speaker_encoder not in (None, encoder.fingerprint):
            raise Error(f"This voice's embedding was made by another model's speaker encoder. {cure}")
        if not isinstance(embedding, Tensor) or embedding.dtype != torch.float32 or embedding.shape != (encoder.width,):
            raise Error(f"A voice's embedding must be a float32 tensor [{encoder.width}]. {cure}")
        if not np.isfinite(embedding.numpy(force=True)).all():
            raise Error(f"This voice's embedding holds NaN or infinity. {cure}")


Encode = Callable[[Clip], Voice]


def resolve_voices(voice: object, transcript: object, encode: Encode) -> list[Voice]:
    """Voices to clone, or one with a transcript to continue. Each is given as a clip, a `Voice` or its file."""
    items = [] if voice is None else [voice]
    voices = []
    for item in voice if isinstance(voice, list) else items:
        if isinstance(item, str | os.PathLike) and is_saved_voice(item):
            item = Voice.load(item)
        voices.append(item if isinstance(item, Voice) else encode(cast("Clip", item)))  # which checks it
    if transcript is not None:
        if not voices:
            raise Error("A transcript says what a voice clip says, and there is no clip. Give a voice too.")
        voices[0] = replace(voices[0], transcript=check_text("The transcript", transcript))
    return voices


class RecentVoices(Generic[T]):
    """What one codec made of the clips that it encoded last, by their samples: a name or a path could be reused."""

    def __init__(self, most: int = 64) -> None:
        self._most = most
        self._kept = dict[bytes, T]()

    def get(self, waveform: Tensor, encode: Callable[[Tensor], T]) -> T:
        key = hashlib.sha256(waveform.contiguous().numpy().data).digest()
        self._kept[key] = self._kept.pop(key) if key in self._kept else encode(waveform)
        if len(self._kept) > self._most:
            del self._kept[next(iter(self._kept))]
        return self._kept[key]


def check_codes(what: str, codes: object, columns: range, size: int) -> None:
    if not isinstance(codes, Tensor) or codes.dtype != torch.int64 or codes.dim() != 2:
        raise Error(f"{what} must be an int64 tensor [frames, codebooks].")
    if codes.shape[1] not in columns:
        nearest = min(max(codes.shape[1], columns.start), columns.stop - 1)
        raise Error(f"{what} have {codes.shape[1]} codebooks, where this call takes {nearest}.")
    if codes.numpy(force=True).astype(np.uint64).max(initial=0) >= size:  # negative ones wrap around
        raise Error(f"{what} must lie from 0 to {size - 1}. Use codes that this model's codec made.")


def is_saved_voice(path: str | os.PathLike[str]) -> bool:
    """By content, not by name: a safetensors file has a JSON header after eight bytes of length."""
    try:
        with Path(path).open("rb") as file:
            return Path(path).is_file() and file.read(10)[4:] == b'\0\0\0\0{"'
    except (OSError, ValueError):
        return False
