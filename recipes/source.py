"""Where a model's files come from: a folder, or a repository on the Hugging Face hub."""

import copy
import json
from pathlib import Path
from typing import Any

from ..artifacts.errors import Error
from ..artifacts.hub import Repository, has_hub_form
from ..artifacts.paths import user_path


class Source:
    """Fetches only the files that are asked for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = user_path(name)
        on_hub = not self._folder.is_dir()
        if on_hub and (self._folder.exists() or not has_hub_form(name)):
            raise Error(
                f"{name} is neither a folder nor a hub id. Give a checkpoint's folder, or an id like OWNER/NAME."
            )
        self._hub = Repository(name, "config.json") if on_hub else None
        self._prefix = ""
        # The name for the manifest, which holds no paths of the build machine.
        self.label = name if on_hub else self._folder.resolve().name.encode(errors="replace").decode()

    def within(self, folder: str) -> "Source":
        """The files of one of its folders, under the same label."""
        inner = copy.copy(self)
        inner.name = f"{self.name}/{folder}"
        inner._prefix = f"{self._prefix}{folder}/"
        return inner

    def find(self, file: str) -> Path | None:
        if self._hub:
            return self._hub.find(self._prefix + file)
        path = self._folder / self._prefix / file
        return path if path.is_file() else None

    def need(self, file: str) -> Path:
        path = self._hub.find(self._prefix + file, needed=True) if self._hub else self.find(file)
        if path is None:
            raise Error(f"{self.name} has no {file}. Give a complete checkpoint in its released layout.")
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
