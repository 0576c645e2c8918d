"""An adapter's files: where they are, and what they say of its base."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...artifacts.errors import Error
from ...artifacts.manifest import Merged
from ...artifacts.paths import user_path
from ..source import Source
from . import lora
from .changes import Change
from .tensors import SUFFIXES, listed, open_tensors, weight_files

FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter.safetensors")


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    source: Source
    file: str
    config: dict[str, Any]
    weight: float
    changes: list[Change]
    is_laion: bool

    @property
    def place(self) -> str:
        return self.source.place(self.file)

    @property
    def has_folder(self) -> bool:
        """Whether the files beside it are its own. One with a name of the user's choosing may lie anywhere."""
        return self.file in FILES

    @property
    def record(self) -> Merged:
        label = self.source.label if self.has_folder else f"{self.source.label}/{self.file}"
        return Merged(label, self.weight, sha256_of(self.source.need(self.file)))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def adapter_file(source: Source) -> str | None:
    return next((file for file in FILES if source.has(file)), None)


def open_adapter(name: str, weight: float) -> Adapter:
    """`name` is a folder, a hub id, or a file in either."""
    folder, file = os.path.split(name)
    path = user_path(name)
    if not path.is_file() and (path.is_dir() or not file.lower().endswith(SUFFIXES)):
        return read_adapter(Source(name), None, weight)
    return read_adapter(Source(folder or "."), None if file == lora.CONFIG else file, weight)


def read_adapter(source: Source, file: str | None, weight: float) -> Adapter:
    """The adapter in a `file` of this source; by default, in the one of the usual name."""
    name = source.name if file is None else f"{source.name}/{file}"
    file = file or adapter_file(source)
    if file is None:
        others = listed(weight_files(source))
        cure = f"If one of these is the adapter, name it: {others}." if others else "Give the folder that PEFT saved."
        raise Error(f"{name} is no adapter: it has none of {', '.join(FILES)}. {cure}")
    config = source.json(lora.CONFIG, optional=True)
    tensors = open_tensors(source, file)
    if not tensors:
        raise Error(f"The adapter {name} holds no tensors. Save it again, from a process that has all its parameters.")
    is_laion = lora.is_laion(config, tensors)
    changes = (lora.laion_changes if is_laion else lora.peft_changes)(name, config, tensors)
    return Adapter(name, source, file, config, weight, changes, is_laion)
