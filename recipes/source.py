"""Where a model's files come from: a folder, or a repository on the Hugging Face hub."""

import copy
import json
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..artifacts.consistency import is_inside
from ..artifacts.errors import Error
from ..artifacts.hub import Repository, has_hub_form
from ..artifacts.paths import user_path

LAION_ASSETS = "assets/sft3"  # where their repositories keep the config and the tokenizer
_LANDMARKS = ("config.json", "adapter_config.json", f"{LAION_ASSETS}/config.json", "adapter.safetensors")
_DEEPEST = 3  # folders within folders that are listed
_MOST_LISTED = 10_000


class Source:
    """Fetches only the files that are asked for. On the hub, its name is OWNER/NAME[/FOLDER][@REVISION]."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.opened: set[str] = set()  # the `place` of each file that was needed, by its folders' sources too
        self._folder = user_path(name)
        self._hub: Repository | None = None
        self._prefix = ""
        self._lenders: dict[str, Source] = {}
        if self._folder.is_dir():
            # The name for the manifest, which holds no paths of the build machine.
            self.label = self._folder.resolve().name.encode(errors="replace").decode()
            return
        path, at, revision = name.partition("@")
        owner, *rest = path.removesuffix("/").split("/", 2)
        self._repository = "/".join((owner, *rest[:1]))
        is_mistyped = len(rest) == 2 and (os.path.lexists(owner) or not is_inside(rest[1]))
        if self._folder.exists() or is_mistyped or not has_hub_form(self._repository + at + revision):
            cure = "; a file of weights goes with --weights" if self._folder.is_file() else ""
            raise Error(
                f"{name} is neither a folder nor a hub id. Give a checkpoint's folder, or an id like OWNER/NAME{cure}."
            )
        self.label = name
        self._prefix = "".join(f"{folder}/" for folder in rest[1:])
        self._hub = Repository(self._repository + at + revision, *(self._prefix + file for file in _LANDMARKS))

    def within(self, folder: str) -> "Source":
        """The files of one of its folders, under the same label."""
        inner = copy.copy(self)
        inner.name = f"{self.name.removesuffix('/')}/{folder}"
        inner._prefix = f"{self._prefix}{folder}/"
        inner._lenders = {}
        return inner

    def is_from(self, other: "Source") -> bool:
        """Whether `within` or `borrowing` relates the two, so that they keep one record of what was opened."""
        return self.opened is other.opened

    def borrowing(self, lender: "Source", files: Iterable[str]) -> "Source":
        """The same source, except that it has these files as `lender` has them, or lacks them as that does."""
        both = copy.copy(self)
        both._lenders = self._lenders | dict.fromkeys(files, lender)
        return both

    def place(self, file: str) -> str:
        """A name for a file that is the same by whichever source it is reached."""
        if self._hub:
            return f"{self._repository}/{self._prefix}{file}"
        path = self._folder / self._prefix / file
        return str(path.parent.resolve() / path.name)

    @property
    def is_listed(self) -> bool:
        """Whether `has` can answer with no download."""
        return self._hub is None or self._hub.listing is not None

    def files(self) -> list[str]:
        """Its files, and those of its nearer folders, as far as they are known with no download."""
        if self._hub and self._hub.listing is not None:
            return sorted(
                file.removeprefix(self._prefix) for file in self._hub.listing if file.startswith(self._prefix)
            )
        root = (self._hub.folder if self._hub else self._folder) / self._prefix
        return sorted(islice(_walk(root), _MOST_LISTED))

    def has(self, file: str) -> bool:
        if file not in self._lenders and self._hub and self._hub.listing is not None:
            return self._prefix + file in self._hub.listing
        return self.find(file) is not None

    def is_at_hand(self, file: str) -> bool:
        return self._hub is None or (self._hub.folder / self._prefix / file).is_file()

    def header(self, file: str) -> dict[str, tuple[str, list[int]]] | None:
        """The dtype and shape of each tensor of a safetensors file on the hub, if it tells them."""
        self.opened.add(self.place(file))
        return self._hub.header(self._prefix + file) if self._hub else None

    def find(self, file: str) -> Path | None:
        if file in self._lenders:
            return self._lenders[file].find(file)
        if self._hub:
            return self._hub.find(self._prefix + file)
        path = self._folder / self._prefix / file
        return path if path.is_file() else None

    def need(self, file: str) -> Path:
        if file in self._lenders:
            return self._lenders[file].need(file)
        path = self._hub.find(self._prefix + file, needed=True) if self._hub else self.find(file)
        if path is None:
            raise Error(f"{self.name} has no {file}. Give a complete checkpoint in its released layout.")
        self.opened.add(self.place(file))
        return path

    def read(self, file: str) -> bytes:
        path = self.need(file)
        try:
            return path.read_bytes()
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error

    def text(self, file: str) -> str:
        try:
            return self.read(file).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise Error(f"{file} in {self.name} is not UTF-8 text. Save it as UTF-8.") from error

    def json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        """A JSON object; an empty one if an optional file is absent."""
        if optional and self.find(file) is None:
            return {}
        try:
            value = json.loads(self.read(file))  # detects a BOM and UTF-16 by itself
        except (ValueError, RecursionError) as error:
            raise Error(f"{file} in {self.name} is not valid JSON: {error}. Correct it or fetch it again.") from error
        if not isinstance(value, dict):
            raise Error(f"{file} in {self.name} must hold a JSON object. Correct it or fetch it again.")
        return value


def _walk(root: Path) -> Iterator[str]:
    """Hidden files and bundles are no part of a checkpoint."""
    for folder, folders, files in os.walk(root):
        inner = Path(folder).relative_to(root)
        is_bundle = "manifest.json" in files and "programs" in folders
        if is_bundle or len(inner.parts) == _DEEPEST:
            folders.clear()
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if not is_bundle:
            yield from ((inner / file).as_posix() for file in files if not file.startswith("."))
