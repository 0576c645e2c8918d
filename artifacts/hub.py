"""Files from the Hugging Face hub: checkpoints for a build, and bundles to run."""

import os
import re
from pathlib import Path

from .errors import Error, HubError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """OWNER/NAME or OWNER/NAME@REVISION, given as a string, where nothing here is called OWNER.

    A bundle is a program, so a mistyped path must not fetch a stranger's.
    """
    return isinstance(name, str) and has_hub_form(name) and not os.path.lexists(name.partition("/")[0])


def has_hub_form(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name))


class Repository:
    """One commit of a repository: the one that its `first` file came from."""

    def __init__(self, name: str, first: str) -> None:
        self._name = name
        self._id, _, revision = name.partition("@")
        self._revision = revision or None
        self.folder = self.download(first).parent
        self._revision = self.folder.name

    def download(self, file: str) -> Path:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError as error:
            raise Error("Fetching from the hub needs huggingface_hub. Install it with pip.") from error
        try:
            return Path(hf_hub_download(self._id, file, revision=self._revision))
        except Exception as error:  # the client lets its transport's own exceptions through
            reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(". ").removesuffix(": None")
            raise HubError(
                f"{self._name} is not a folder here, and the hub could not supply its {file} ({reason}). "
                "Check the name and your access, or download it yourself and give its folder."
            ) from error

    def files(self) -> set[str]:
        """All of them; when the hub is out of reach, those that were downloaded before."""
        from huggingface_hub import list_repo_files

        try:
            return set(list_repo_files(self._id, revision=self._revision))
        except Exception:
            return {path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()}
