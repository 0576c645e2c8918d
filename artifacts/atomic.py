"""Writes that leave the old file or folder, or the whole new one."""

import ctypes
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import Error

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_WINDOWS = sys.platform == "win32"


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
def new_folder(path: str | os.PathLike[str], may_replace: Callable[[Path], None]) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block succeeds. Of racing writers the last wins.

    `may_replace` raises unless what is at `path` may be deleted. It is asked at the start, and at the last moment.
    """
    may_replace(Path(path))
    with _beside(Path(path)) as (draft, target), ExitStack() as held:
        with _locked(target.parent) as alone:
            if alone:
                _clear_up(target)
            draft.mkdir()
            held.enter_context(_locked(draft))  # tells other writers that this draft's owner is alive
        yield draft
        for item in (*draft.rglob("*"), draft):
            _flush(item)
        with _locked(target.parent):
            may_replace(Path(path))
            if target.exists():
                _exchange(draft, target)
            else:
                draft.rename(target)
        with suppress(OSError):  # the new folder is in place, whatever this says
            _flush(target.parent)


def surviving(path: Path) -> Path:
    """`path`; or its old content, if a writer was killed between the two renames that stand in for a swap."""
    if not os.path.lexists(path) and os.path.lexists(_aside(path)):
        return _aside(path)
    return path


def _aside(target: Path) -> Path:
    return target.parent / f".{target.name[:48]}.replaced"


def _clear_up(target: Path) -> None:
    """Undo what killed writers left. A draft that nobody holds locked is theirs."""
    old = surviving(target)
    if old != target:
        old.rename(target)
    shutil.rmtree(_aside(target), ignore_errors=True)
    drafts = re.compile(rf"\.{re.escape(target.name[:48])}\.[0-9a-f]{{8}}\.partial")
    for draft in (item for item in target.parent.iterdir() if drafts.fullmatch(item.name)):
        with _locked(draft, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields whether the lock is held. Windows and some network file systems cannot lock a folder."""
    with ExitStack() as stack:
        try:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except (ImportError, OSError):
            held = False
        yield held


@contextmanager
def _beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield an unused name next to `path`, and `path` resolved. Leaves neither the draft nor empty new parents."""
    target = path.resolve()
    draft = target.parent / f".{target.name[:48]}.{secrets.token_hex(4)}.partial"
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
    """Wait until it is on the disk. Windows can do that only for a file, and only one that is open for writing."""
    if _WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if _WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _swap(first: Path, second: Path) -> bool:
    if _WINDOWS:
        return False
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _exchange(draft: Path, target: Path) -> None:
    """Swap two folders: in one step where the file system can, and otherwise by renames."""
    if _swap(draft, target):
        return
    shutil.rmtree(_aside(target), ignore_errors=True)
    old = target.rename(_aside(target))
    try:
        draft.rename(target)
    except OSError:
        old.rename(target)
        raise
    shutil.rmtree(old, ignore_errors=True)
