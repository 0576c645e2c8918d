"""Compiled programs and passed checks kept by key, so that a build does only what no earlier build has."""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from .atomic import new_file
from .errors import Error
from .keys import Facts, artifact_key

_ABOUT = "about.json"
_DIGEST = re.compile("[0-9a-f]{64}")
_OURS = re.compile(rf"{_DIGEST.pattern}|{re.escape(_ABOUT)}|\..*\.partial")


class About(msgspec.Struct, frozen=True):
    program: str = "?"
    facts: Facts = {}


class Entry(msgspec.Struct, frozen=True):
    key: str
    size: int
    used: float  # when a build last wrote or took it, in seconds since 1970
    about: About


class Store:
    """A folder of `KEY/CHECKSUM` files. It takes no locks, so any number of builds may share it, on any disk.

    A file appears whole, under the hash of its content. One that is damaged, or pruned meanwhile, is compiled again.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def default(cls) -> "Store":
        """The store in $FRAMEKILN_CACHE, or else in the user's cache folder."""
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cls(Path(os.environ.get("FRAMEKILN_CACHE") or caches / "framekiln").expanduser() / "programs")

    def has(self, key: str) -> bool:
        return next(self._sound(key), None) is not None

    def get(self, key: str) -> bytes | None:
        """This counts as a use."""
        for file, content in self._sound(key):
            with suppress(OSError):  # the store may be read-only
                os.utime(file)
            return content
        return None

    def put(self, program: str, facts: Facts, content: bytes) -> None:
        folder = self.root / artifact_key(facts)
        with new_file(folder / hashlib.sha256(content).hexdigest()) as draft:
            draft.write_bytes(content)
        with new_file(folder / _ABOUT) as draft:
            draft.write_bytes(msgspec.json.encode(About(program, facts)))

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        entries = []
        for folder in _listed(self.root, _DIGEST):
            about = About()
            with suppress(OSError, ValueError):
                about = msgspec.json.decode((folder / _ABOUT).read_bytes(), type=About)
            with suppress(OSError):
                files = [file.stat() for file in _listed(folder, _OURS)]
                used = max((file.st_mtime for file in files), default=folder.stat().st_mtime)
                entries.append(Entry(folder.name, sum(file.st_size for file in files), used, about))
        return sorted(entries, key=lambda entry: -entry.used)

    def stale(self, *, days: float | None = None, size: int | None = None) -> list[Entry]:
        """The entries unused for `days`, and the least recently used of those beyond `size` bytes."""
        stale = []
        total = 0
        now = time.time()
        for entry in self.entries():
            total += entry.size
            if (days is not None and now - entry.used >= days * 86400) or (size is not None and total > size):
                stale.append(entry)
        return stale

    def remove(self, key: str) -> None:
        """Deletes only the files that a store writes."""
        try:
            for file in _listed(self.root / key, _OURS):
                file.unlink(missing_ok=True)
        except OSError as error:
            raise Error(f"Cannot remove {self.root / key}: {error.strerror}. Check its permissions.") from error
        with suppress(OSError):
            (self.root / key).rmdir()

    def _sound(self, key: str) -> Iterator[tuple[Path, bytes]]:
        for file in _listed(self.root / key, _DIGEST):
            try:
                content = file.read_bytes()
            except OSError:
                continue
            if hashlib.sha256(content).hexdigest() == file.name:
                yield file, content


def _listed(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return sorted(item for item in folder.iterdir() if pattern.fullmatch(item.name) and not item.is_symlink())
    except OSError:
        return []
