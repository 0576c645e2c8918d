"""Outputs of long work: found to be writable before it starts, and kept from a second run while it lasts."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..artifacts.atomic import new_file
from ..artifacts.errors import Error


class _TrialError(Exception):
    """Abandons a draft."""


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse now what writing a file would refuse. It leaves nothing behind."""
    with suppress(_TrialError), new_file(path):
        raise _TrialError


@contextmanager
def exclusive(output: Path) -> Iterator[None]:
    """Refuse to work on an output that another run is working on. The lock of a run that was killed ends with it."""
    from filelock import FileLock, Timeout

    path = output.with_name(f".framekiln-{hashlib.sha256(os.fsencode(output.name)).hexdigest()[:8]}.lock")
    lock = FileLock(path)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise Error(f"Another run is writing {output}. Wait for it to end, or choose another output.") from None
    except NotImplementedError:  # this file system has no locks
        pass
    except OSError as error:
        raise Error(f"Cannot write {output}: {error.strerror}. Check the path and the free space.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
