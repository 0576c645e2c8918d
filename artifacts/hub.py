"""Files from the Hugging Face hub: checkpoints for a build, and bundles to run."""

import os
import re
import warnings
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

from .errors import Error, HubError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_WEIGHTS = (".safetensors", ".bin", ".pt")


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """OWNER/NAME or OWNER/NAME@REVISION, given as a string, where nothing here is called OWNER.

    A bundle is a program, so a mistyped path must not fetch a stranger's.
    """
    return isinstance(name, str) and has_hub_form(name) and not os.path.lexists(name.partition("/")[0])


def has_hub_form(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name))


class Repository:
    """One commit of a repository: the one that its `first` file came from, or else one of the `others`."""

    def __init__(self, name: str, first: str, *others: str) -> None:
        self._name = name
        self._id, _, revision = name.partition("@")
        self._revision = revision or None
        self._outage: BaseException | None = None  # why the hub is out of reach, once it has been
        self.folder = self._snapshot((first, *others))
        self._revision = self.folder.name

    def _snapshot(self, files: tuple[str, ...]) -> Path:
        failures = []
        for file in files:
            try:
                return self.download(file).parents[file.count("/")]
            except HubError as error:
                if _status(error.__cause__ or error) in _DENIED:
                    raise
                failures.append(error)
        raise failures[0]

    def download(self, file: str) -> Path:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError as error:
            raise Error("Fetching from the hub needs huggingface_hub. Install it with pip.") from error
        try:
            return Path(hf_hub_download(self._id, file, revision=self._revision))
        except Exception as error:  # the client lets its transport's own exceptions through
            raise self._failure(file, error) from error

    def find(self, file: str, *, needed: bool = False) -> Path | None:
        """Download a file, or give None if the repository has no such file.

        While the hub is out of reach, an earlier download stands for the repository. If that lacks a file that is
        `needed`, or has no weights at all, the outage is the error.
        """
        if self.listing is not None:
            return self.download(file) if file in self.listing else None
        if (self.folder / file).is_file():
            return self.folder / file
        if self._outage is None:
            try:
                return self.download(file)
            except HubError as error:
                cause = error.__cause__ or error
                if _status(cause) == HTTPStatus.NOT_FOUND:
                    return None
                if _status(cause) in _DENIED:
                    raise
                self._outage = cause
                notice = f"The hub is out of reach ({_reason(cause)}). Using what was downloaded of {self._name}."
                warnings.warn(notice, stacklevel=2)
        if needed or (file.endswith(_WEIGHTS) and not self._has_weights()):
            raise self._failure(file, self._outage) from self._outage
        return None

    def header(self, file: str) -> dict[str, tuple[str, list[int]]] | None:
        """The dtype and shape of each tensor in a safetensors file, with no download. None if the hub does not say."""
        from huggingface_hub import parse_safetensors_file_metadata

        try:
            tensors = parse_safetensors_file_metadata(self._id, file, revision=self._revision).tensors
        except Exception:
            return None
        return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}

    @cached_property
    def listing(self) -> set[str] | None:
        """Every file's name. None if the hub does not say; each file is then asked for, which shows the cause."""
        from huggingface_hub import list_repo_files

        try:
            return set(list_repo_files(self._id, revision=self._revision))
        except Exception:
            return None

    def _has_weights(self) -> bool:
        return any(path.suffix in _WEIGHTS for path in self.folder.rglob("*"))

    def _failure(self, file: str, error: BaseException) -> HubError:
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

        reason = _reason(error)
        if isinstance(error, GatedRepoError):
            reason = "the repository is gated"
            cure = f"Ask for access at https://huggingface.co/{self._id}, and then {_LOG_IN}."
        elif isinstance(error, RepositoryNotFoundError):
            reason = "there is no such repository, or it is private"
            cure = f"Check the name. For a private one, {_LOG_IN}."
        elif _status(error) in _DENIED:
            cure = f"Access was denied: {_LOG_IN}, with a token that may read it."
        elif _status(error) == HTTPStatus.NOT_FOUND:
            cure = "Check the name and the revision."
        else:
            cure = "Check the connection and try again, or download it yourself and give its folder."
        return HubError(
            f"{self._name} is not a folder here, and the hub could not supply its {file} ({reason}). {cure}"
        )


def _status(error: BaseException) -> int | None:
    """The HTTP status behind one of the client's errors, if the hub answered at all."""
    for link in (error, error.__cause__):
        response = getattr(link, "response", None)
        if response is not None:
            return response.status_code
    return None


def _reason(error: BaseException) -> str:
    cause = error.__cause__ or error
    first_line = str(cause).strip().partition("\n")[0]
    return first_line.rstrip(". ").removesuffix(": None") or type(cause).__name__
