"""Paths as users type them."""

import os
from pathlib import Path

from .errors import Error


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Refuses one that no file can have; whether a file has it is the caller's question."""
    try:
        path = Path(name).expanduser()
        str(path).encode()  # the libraries that open a bundle's files take only UTF-8
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, RuntimeError, ValueError, TypeError) as error:
        reason = "it is not UTF-8" if isinstance(error, UnicodeError) else getattr(error, "strerror", None) or error
        raise Error(f"Cannot use the path {str(name)[:200]!r}: {str(reason).rstrip('.')}. Choose another.") from error
    return path
