"""Compiled programs kept by key, so that a build compiles only what no earlier build has."""

import os
import shutil
from pathlib import Path

from .atomic import new_file
from .keys import file_digest


class Store:
    """A folder of `KEY/CHECKSUM` files. Entries appear whole, and one that fails its checksum is passed over."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def default(cls) -> "Store":
        """The store in $FRAMEKILN_CACHE, or else in the user's cache folder."""
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cls(Path(os.environ.get("FRAMEKILN_CACHE") or caches / "framekiln") / "programs")

    def get(self, key: str) -> Path | None:
        try:
            return next((entry for entry in (self.root / key).iterdir() if entry.name == file_digest(entry)), None)
        except OSError:
            return None

    def put(self, key: str, file: Path) -> None:
        with new_file(self.root / key / file_digest(file)) as draft:
            shutil.copyfile(file, draft)
