"""A bundle on disk: reading it with its checksums, and writing its manifest."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from .errors import Error
from .keys import file_digest
from .manifest import FORMAT, File, Manifest

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
_CURE = "Copy the bundle again, or rebuild it."


class _Header(msgspec.Struct):
    """What marks a manifest of any format version as ours."""

    format: int
    framekiln: str


@dataclass(frozen=True)
class Bundle:
    root: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        root = Path(path).absolute()
        try:
            text = (root / MANIFEST).read_bytes()
            version = msgspec.json.decode(text, type=_Header).format
            if version != FORMAT:
                raise Error(f"{path} has bundle format {version}; this framekiln reads {FORMAT}. Upgrade framekiln.")
            return cls(root, msgspec.json.decode(text, type=Manifest))
        except OSError as error:
            raise Error(
                f"{path} is not a bundle: cannot read its {MANIFEST} ({error.strerror}). "
                "Make one with `framekiln build MODEL -o BUNDLE`."
            ) from error
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Error(f"{root / MANIFEST} is damaged or is not a bundle's manifest: {error}. {_CURE}") from error

    def file(self, name: str, *, checksum: bool = True) -> Path:
        """Return the path of a listed file, having checked its size and, unless told not to, its content."""
        record = self.manifest.files.get(name)
        if record is None or not is_inside(name):
            raise Error(f"The manifest of {self.root} names {name!r}, which is not a file of the bundle. {_CURE}")
        path = self.root / name
        try:
            if (size := path.stat().st_size) != record.size:
                raise Error(f"{path} has {size} bytes where the manifest says {record.size}. {_CURE}")
            if checksum and file_digest(path) != record.sha256:
                raise Error(f"{path} does not match its checksum. {_CURE}")
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror}. {_CURE}") from error
        return path


def inspect(bundle: str | os.PathLike[str]) -> dict[str, Any]:
    """Describe a bundle from its manifest. No native code loads, so this works on any machine."""
    manifest = Bundle.open(bundle).manifest
    plan = manifest.plan
    return msgspec.to_builtins(
        {
            "format": manifest.format,
            "framekiln": manifest.framekiln,
            "family": plan.family,
            "source": manifest.source,
            "random_weights": manifest.random_weights,
            "dtype": plan.dtype,
            "quantize": plan.quantize,
            "only": None if plan.decoder.backbone else "frame",
            "unused_tensors": plan.unused,
            "context": plan.decoder.context,
            "batches": list(manifest.batches),
            "target": manifest.target,
            "defaults": plan.defaults,
            "pinned": plan.pinned,
            "codec": plan.codec,
            "artifacts": manifest.artifacts,
            "files": manifest.files,
            "verification": manifest.verification,
        }
    )


def is_inside(name: str) -> bool:
    """Whether a relative path stays within the folder that it is joined to."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and "\0" not in name


def describe_file(path: Path) -> File:
    return File(path.stat().st_size, file_digest(path))


def write_manifest(root: Path, manifest: Manifest) -> None:
    (root / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")


def check_replaceable(path: Path) -> None:
    """Refuse an output path that holds anything but a bundle's own files."""
    try:
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        text = (path / MANIFEST).read_bytes()
        msgspec.json.decode(text, type=_Header)
        listed = {MANIFEST, *msgspec.json.decode(text)["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        raise Error(f"{path} exists and is not a bundle. Choose another output, or remove it yourself.") from None
    found = (item.relative_to(path).as_posix() for item in path.rglob("*") if not item.is_dir())
    if stray := next((name for name in found if name not in listed), None):
        raise Error(f"{path} holds {stray}, which is not part of the bundle. Move it away, or choose another output.")
