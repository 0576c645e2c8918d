"""A checkpoint's config and tensors, read strictly: each tensor is taken at a stated shape, or skipped by name."""

import math
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..artifacts.consistency import is_inside
from ..artifacts.errors import Error
from .source import Source

Config = TypeVar("Config")
_Readers = dict[str, Callable[[], Tensor]]


class Checkpoint(ABC):
    name: str
    label: str
    config: dict[str, Any]
    source: Source | None = None  # None where the weights are random and there are no files

    def read_config(self, kind: type[Config]) -> Config:
        try:
            return msgspec.convert(self.config, kind)
        except msgspec.ValidationError as error:
            raise self.unsupported(str(error)) from error

    def unsupported(self, what: str) -> Error:
        return Error(
            f"Cannot build {self.name} from its config.json: {what}. See docs/models.md for what is supported."
        )

    def first_of(self, *names: str) -> str:
        """Which of a tensor's spellings this checkpoint uses; the first if it has none."""
        return next((name for name in names if self.has(name)), names[0])

    def take_gain(self, name: str, size: int) -> Tensor:
        """A norm's gain that is stored as its difference from 1, in float32."""
        return 1 + self.take(name, size).float()

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def take(self, name: str, *shape: int) -> Tensor: ...

    @abstractmethod
    def untaken(self) -> list[str]: ...

    def finish(self, *skipped: str) -> None:
        """Refuse any tensor that was not taken, unless it matches one of these regular expressions."""
        left = [name for name in self.untaken() if not any(re.fullmatch(pattern, name) for pattern in skipped)]
        if left:
            more = f" and {len(left) - 5} more" if len(left) > 5 else ""
            raise Error(
                f"{self.name} has tensors that its model type does not use: {', '.join(left[:5])}{more}. "
                "Leaving them out could change the output. Check config.json; for a fine-tune with inputs of its own, "
                "build with --only frame."
            )


class StoredCheckpoint(Checkpoint):
    """Safetensors or a torch pickle, whole or in shards."""

    source: Source

    def __init__(self, name: str | Source) -> None:
        self.source = Source(name) if isinstance(name, str) else name
        self.name = self.source.name
        self.config = self.source.json("config.json")
        self.label = self.source.label
        self._taken: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self._readers

    def take(self, name: str, *shape: int) -> Tensor:
        if not self.has(name):
            raise Error(f"{self.name} lacks the tensor {name}. Give a complete checkpoint in its released layout.")
        tensor = self._readers[name]()
        if tuple(tensor.shape) != shape:
            raise Error(
                f"The tensor {name} of {self.name} has shape {list(tensor.shape)}, but config.json calls for "
                f"{list(shape)}. Use the config that belongs to these weights."
            )
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise Error(f"The tensor {name} of {self.name} is {tensor.dtype}. Give an unquantised checkpoint.")
        if not tensor.isfinite().all():
            raise Error(f"The tensor {name} of {self.name} holds NaN or infinity. Give an undamaged checkpoint.")
        self._taken.add(name)
        return tensor

    def untaken(self) -> list[str]:
        return sorted(self._readers.keys() - self._taken)

    @cached_property
    def _readers(self) -> _Readers:
        for single, read in (("model.safetensors", _open_safetensors), ("pytorch_model.bin", _open_pickle)):
            path = self.source.find(single)
            if path:
                return read(path)
            if self.source.find(f"{single}.index.json"):
                shards = self._shards(f"{single}.index.json")
                return {name: reader for shard in shards for name, reader in read(self.source.need(shard)).items()}
        raise Error(
            f"{self.name} has no weights. It needs model.safetensors, pytorch_model.bin, or an index of shards."
        )

    def _shards(self, index: str) -> list[str]:
        files = self.source.json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(file, str) and is_inside(file) for file in files.values()):
            raise Error(f"{index} in {self.name} needs a weight_map that names files within its folder. Correct it.")
        return sorted(set(files.values()))


class RandomCheckpoint(Checkpoint):
    """Seeded random tensors of whatever shape is asked for, scaled to keep activations near 1."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name = self.label = name
        self.config = config

    def has(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        start = zlib.crc32(name.encode()) % len(_noise())
        count = math.prod(shape)
        noise = _noise().roll(start)[:count]
        if name.endswith((".bias", ".scale")):
            noise = noise * 0.1
        elif name.endswith(".dt_bias"):  # a recurrence that remembers some tens of tokens
            noise = noise - 5
        elif all(size == 1 for size in shape[1:]):  # a gain
            noise = 1 + noise * 0.1
        else:
            noise = noise * shape[1] ** -0.5
        return noise.bfloat16().repeat(-(-count // len(noise)))[:count].view(shape)

    def take_gain(self, name: str, size: int) -> Tensor:
        return self.take(name, size).float()

    def untaken(self) -> list[str]:
        return []


class Outline(Checkpoint):
    """A checkpoint's config with tensors that have shapes and no values. A recipe run on it gives the same programs."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.label = checkpoint.label
        self.config = checkpoint.config
        self.source = checkpoint.source

    def has(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        if math.prod(shape) > 2**34:
            raise self.unsupported(f"it calls for {name} with the shape {list(shape)}, which no model has")
        return torch.empty(shape, device="meta")

    def untaken(self) -> list[str]:
        return []


@cache
def _noise() -> Tensor:
    """Drawing billions of numbers would take minutes, so large tensors repeat these. A prime count keeps rows apart."""
    return torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))


def _open_safetensors(path: Path) -> _Readers:
    try:
        file = safe_open(path, "pt", backend="pread")  # a mapping would stay resident, as a second copy
    except (SafetensorError, OSError) as error:
        raise Error(f"{path} is not a readable safetensors file ({error}). Fetch it again.") from error
    return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118


def _open_pickle(path: Path) -> _Readers:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can fail in any way
        raise Error(
            f"{path} is damaged, or holds more than tensors. Fetch it again, or save a plain state dict."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise Error(f"{path} is not a state dict of tensors. Save the model's state_dict() alone.")
    return {str(name): tensor.detach for name, tensor in tensors.items()}
