"""Where a model's files come from: a folder, or a repository on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from ..artifacts.errors import Error, HubError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Source:
    """Fetches only the files that are asked for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = Path(name).expanduser()
        self._on_hub = not self._folder.is_dir()
        self._revision: str | None = None
        if self._on_hub and (self._folder.exists() or not _HUB_ID.fullmatch(name)):
            raise Error(
                f"{name} is neither a folder nor a hub id. Give a checkpoint's folder, or an id like OWNER/NAME."
            )
        self._hub_files = self._list_hub_files() if self._on_hub else set()

    @property
    def label(self) -> str:
        """The name for the manifest, which holds no paths of the build machine."""
        return self.name if self._on_hub else self._folder.resolve().name

    def find(self, file: str) -> Path | None:
        if self._on_hub:
            return self._download(file) if file in self._hub_files else None
        path = self._folder / file
        return path if path.is_file() else None

    def need(self, file: str) -> Path:
        path = self.find(file)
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

    def _download(self, file: str) -> Path:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError as error:
            raise Error("Fetching from the hub needs huggingface_hub. Install framekiln's `build` extra.") from error
        try:
            return Path(hf_hub_download(self.name, file, revision=self._revision))
        except Exception as error:  # the client lets its transport's own exceptions through
            reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(". ").removesuffix(": None")
            raise HubError(
                f"{self.name} is not a folder here, and the hub could not supply its {file} ({reason}). "
                "Check the name and your access, or download it yourself and give its folder."
            ) from error

    def _list_hub_files(self) -> set[str]:
        """The repository's files; when the hub is out of reach, those that an earlier build downloaded."""
        snapshot = self._download("config.json").parent
        self._revision = snapshot.name  # every later file comes from the same commit
        from huggingface_hub import list_repo_files

        try:
            return set(list_repo_files(self.name, revision=self._revision))
        except Exception:
            return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")}
