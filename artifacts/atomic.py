"""Writes that leave the old file or folder, or the whole new one."""

import ctypes
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import Error

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def new_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    with _beside(Path(path)) as (draft, target):
        if target.exists() and not target.is_file():
            raise Error(f"Cannot write {path}: it is not a regular file. Give a file's name.")
        draft.touch()
        yield draft
        _flush(draft)
        draft.replace(target)


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block succeeds."""
    with _beside(Path(path)) as (draft, target):
        draft.mkdir()
        yield draft
        for item in (*draft.rglob("*"), draft):
            _flush(item)
        if target.exists():
            _exchange(draft, target)
        else:
            draft.rename(target)


@contextmanager
def _beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield an unused name next to `path`, and `path` resolved. Leaves neither the draft nor empty new parents."""
    target = path.resolve()
    draft = target.parent / f".{target.name[:64]}.{secrets.token_hex(4)}.partial"
    created: list[Path] = []
    try:
        created = [parent for parent in target.parents if not parent.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft, target
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}. Check the path and the free space.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()
        with suppress(OSError):
            for parent in created:
                parent.rmdir()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(draft: Path, target: Path) -> None:
    """Swap two folders: in one step where the file system can, and otherwise by renames."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap is not None and swap(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    old = target.rename(draft.with_suffix(".old"))
    try:
        draft.rename(target)
    except OSError:
        old.rename(target)
        raise
    old.rename(draft)
