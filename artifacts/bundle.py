"""A bundle on disk: reading it with its checksums, and writing its manifest."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from . import migration
from .atomic import new_file, surviving
from .consistency import manifest_faults
from .errors import Error
from .hub import Repository, is_hub_id
from .keys import file_digest
from .manifest import FORMAT, Build, File, Manifest
from .paths import user_path

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
GOLDEN = "golden.safetensors"
CURE = "Copy the bundle again, or rebuild it."
_HASHED_AT_LOAD = 2**30  # about a second's work; beyond it, only `verify` reads a safetensors file's tensors
_DIGITS = 64  # of a digest
_WRAPPING = re.compile(r"[\s\ufeff\u200b'\"`]")  # what comes along with one that is copied from a page, a file or JSON
_UNKNOWN = re.compile("Object contains unknown field|Invalid enum value|Invalid value")  # as msgspec words them


class _Header(msgspec.Struct):
    """What marks a manifest of any format version as ours."""

    format: int
    framekiln: str


@dataclass(frozen=True)
class Bundle:
    root: Path
    manifest: Manifest
    name: str = "BUNDLE"  # as the user gave it, for messages
    edited: bool = False
    repository: Repository | None = None  # files are fetched as they are needed, so other targets' never are
    digest: str = ""  # of the manifest as it was read; a draft has none
    expected: str | None = None  # the digest, if the user named it; pass it on wherever the bundle is opened again
    # The files found sound, as they then stood. Each is read once, unless it changes.
    _hashed: dict[str, tuple[int, ...]] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str], expect: str | None = None) -> "Bundle":
        """Read the manifest of a folder or a hub id. `check_intact` comes later, so that a misfit is named first.

        With `expect`, a digest, any other bundle is refused now, and every file is read and checked in full.
        """
        expected = None if expect is None else parse_digest(expect)
        repository = Repository(str(path), MANIFEST) if is_hub_id(path) else None
        root = repository.folder if repository else surviving(user_path(path).absolute())
        try:
            document = json.loads((root / MANIFEST).read_bytes())  # takes a BOM too
            version = msgspec.convert(document, _Header).format
            checksum = document.pop("checksum", None)
            digest = _digest(document)
            if expected not in (None, digest):
                raise Error(
                    f"{path} is not the expected bundle: its digest is {digest}, not {expected}. None of its code was "
                    "loaded. Fetch the bundle that you meant, or expect this digest if you trust this one."
                )
            if not 1 <= version <= FORMAT:
                cure = "Upgrade framekiln." if version > FORMAT else CURE
                raise Error(f"{path} has bundle format {version}; this framekiln reads 1 to {FORMAT}. {cure}")
            edited = checksum != digest
            if version == 1:
                _migrate(document)
            manifest = _convert(document, path, intact=not edited)
            msgspec.json.encode(manifest)  # fails on half a surrogate pair, which JSON can spell and UTF-8 cannot
            fault = next(manifest_faults(manifest), None)
            if fault:
                raise ValueError(fault)
        except OSError as error:
            raise Error(
                f"{path} is not a bundle: cannot read its {MANIFEST} ({error.strerror}). "
                "Make one with `framekiln build MODEL -o BUNDLE`."
            ) from error
        except (ValueError, RecursionError) as error:
            raise Error(f"{root / MANIFEST} is damaged or is not a bundle's manifest: {error}. {CURE}") from error
        bundle = cls(root, manifest, os.fspath(path), edited, repository, digest, expected)
        if expected:
            bundle.check_files()
        return bundle

    def check_intact(self) -> None:
        if self.edited:
            raise Error(f"{self.root / MANIFEST} does not match its checksum: it was edited or is damaged. {CURE}")

    def check_files(self) -> None:
        for name in self.manifest.files:
            self.file(name)

    def vouch_for(self, name: str) -> None:
        """The manifest's checksum was just taken from this file, so it is not hashed again unless it changes."""
        self._hashed[name] = _standing(self.root / name)

    def file(self, name: str, *, quick: bool = False) -> Path:
        """Return the path of a listed file, having checked it.

        If `quick`, only the header of a large one is checked, unless the bundle was opened by its digest.
        """
        self.check_intact()
        record = self.manifest.files.get(name)
        path = self.root / name
        if record is None:
            raise Error(f"The manifest of {self.root} does not list {name}. {CURE}")
        if self.repository and name not in self._hashed:
            self.repository.download(name)
        try:
            standing = _standing(path)
            size = standing[1]
            if self._hashed.get(name) == standing:
                return path
            if size != record.size:
                raise Error(f"{path} has {size} bytes where the manifest says {record.size}. {CURE}")
            whole = not quick or self.expected is not None or size <= _HASHED_AT_LOAD
            matches = file_digest(path) == record.sha256 if whole else _header_digest(path) == record.header_sha256
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror}. {CURE}") from error
        if not matches:
            raise Error(f"{path} does not match its checksum. {CURE}")
        if whole:
            self._hashed[name] = standing
        return path


def parse_digest(given: object) -> str:
    """The lower-case digits of a digest as a person pasted it. Nothing that names less than one bundle is taken."""
    digits = _WRAPPING.sub("", given).lower().removeprefix("sha256:") if isinstance(given, str) else None
    if digits is None:
        fault = f"is of type {type(given).__name__}, not a string"
    elif not digits:
        fault = "is empty, perhaps from a variable that is not set"
    elif not re.fullmatch("[0-9a-f]+", digits):
        fault = f"{digits[: 2 * _DIGITS]!r} is not hexadecimal"
    elif len(digits) != _DIGITS:
        fault = f"has {len(digits)} digits"
    else:
        return digits
    raise Error(f"The expected digest {fault}. Give all {_DIGITS} digits that `framekiln inspect BUNDLE` prints.")


def _convert(document: dict[str, Any], path: str | os.PathLike[str], *, intact: bool) -> Manifest:
    """An unknown field or choice under a checksum that holds is no damage: a later release wrote it."""
    try:
        return msgspec.convert(document, Manifest)
    except msgspec.ValidationError as error:
        if intact and _UNKNOWN.match(str(error)):
            raise Error(
                f"{path} was written by framekiln {document['framekiln']!r}, and uses something that this release "
                f"does not know ({error}). Upgrade framekiln."
            ) from error
        raise


def _migrate(document: dict[str, Any]) -> None:
    try:
        migration.from_format_1(document)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not in format 1 ({error!r})") from error


def inspect(bundle: str | os.PathLike[str], *, expect: str | None = None) -> dict[str, Any]:
    """Describe a bundle from its manifest. No native code loads, so this works on any machine.

    Its `digest` is what `expect` takes, here and in `load`. Only with that are the other files read.
    """
    opened = Bundle.open(bundle, expect)
    opened.check_intact()
    manifest = opened.manifest
    plan = opened.manifest.plan
    description = {
        "digest": opened.digest,
        "format": manifest.format,
        "framekiln": manifest.framekiln,
        "family": plan.family,
        "source": manifest.source,
        "random_weights": manifest.random_weights,
        "dtype": plan.dtype,
        "quantize": plan.quantize,
        "state_dtype": plan.decoder.recurrent,
        "only": None if plan.decoder.backbone else "frame",
        "unused_tensors": plan.unused,
        "adapters": plan.adapters,
        "weights_file": plan.weights_file,
        "context": plan.decoder.context,
        "speakers": plan.decoder.speakers,
        "conditioning_size": plan.decoder.conditioning.size if plan.decoder.conditioning else 0,
        "defaults": plan.defaults,
        "codec": plan.codec and msgspec.structs.replace(plan.codec, window=plan.codec.window or plan.codec.reach),
        "codec_dtype": plan.codec and plan.codec.dtype,
        "builds": [_described(build) for build in manifest.builds],
        "files": manifest.files,
    }
    return msgspec.json.decode(msgspec.json.encode(description))


def _described(build: Build) -> dict[str, object]:
    """A build's fields, with one digest in each toolchain for the sources of all its artifacts."""
    toolchains = {}
    for backend, toolchain in build.toolchains.items():
        digests = sorted({artifact.sources for artifact in build.artifacts if artifact.backend == backend})
        joined = "".join(digests)
        sources = joined if len(digests) == 1 else hashlib.sha256(joined.encode()).hexdigest()
        toolchains[backend] = toolchain | {"sources": sources}
    return msgspec.structs.asdict(build) | {"toolchains": toolchains, "checked": build.checked}


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """Whether a folder has a manifest of ours, of any version."""
    try:
        msgspec.convert(json.loads((surviving(user_path(path)) / MANIFEST).read_bytes()), _Header)
    except (OSError, ValueError, RecursionError):
        return False
    return True


def describe_file(path: Path) -> File:
    return File(path.stat().st_size, file_digest(path), _header_digest(path) if path.suffix == ".safetensors" else None)


def write_manifest(root: Path, manifest: Manifest | dict[str, Any]) -> None:
    document = msgspec.to_builtins(manifest)
    with new_file(root / MANIFEST) as draft:
        draft.write_text(json.dumps(document | {"checksum": _digest(document)}, indent=1) + "\n")


def check_replaceable(path: Path) -> None:
    """Refuse an output path that holds anything but a bundle's own files."""
    if os.path.ismount(real := path.resolve()) or Path.cwd().is_relative_to(real):
        raise Error(
            f"A build replaces its output folder, and {path} is a mount point or the working folder. "
            "Name another, such as a new folder within it."
        )
    try:
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        document = json.loads((path / MANIFEST).read_bytes())
        msgspec.convert(document, _Header)
        listed = {MANIFEST, *document["files"]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise Error(f"{path} exists and is not a bundle. Choose another output, or remove it yourself.") from None
    found = (item.relative_to(path).as_posix() for item in path.rglob("*") if item.is_symlink() or not item.is_dir())
    stray = next((name for name in found if name not in listed), None)
    if stray:
        raise Error(f"{path} holds {stray}, which is not part of the bundle. Move it away, or choose another output.")


def _digest(document: object) -> str:
    """The manifest has every file's checksum, so this names the whole bundle.

    Layout does not count. The order of keys does, since a program's inputs are passed by position.
    """
    return hashlib.sha256(json.dumps(document, separators=(",", ":")).encode()).hexdigest()


def _standing(path: Path) -> tuple[int, int, int, int]:
    """What changes if a file is replaced or written to."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _header_digest(path: Path) -> str:
    with path.open("rb") as file:
        length = file.read(8)
        return hashlib.sha256(length + file.read(min(int.from_bytes(length, "little"), 2**27))).hexdigest()
