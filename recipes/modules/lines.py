"""Where in a user's own code something happened, for messages."""

import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parents[2]
_OURS = (Path(torch.__file__).parent, *(_PACKAGE / name for name in ("aot", "artifacts", "cli", "kernels", "recipes")))
_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


def line_of(frames: Iterable[tuple[str, int | None]]) -> str:
    """The innermost of these files and line numbers that is the user's, or else another library's, with its code."""
    theirs = [
        (file, number or 0)
        for file, number in frames
        if not file.startswith("<") and not any(map(Path(file).is_relative_to, _OURS))
    ]
    own = [(file, number) for file, number in theirs if not any(map(Path(file).is_relative_to, _LIBRARIES))]
    if not theirs:
        return ""
    # Their call into a library, and then the place there.
    places = dict.fromkeys([*own[-1:], theirs[-1]])
    return ", then ".join(f"{file}:{number} (`{linecache.getline(file, number).strip()}`)" for file, number in places)


def line_in_trace(stack_trace: str) -> str:
    """Of a traceback as text, which is how a traced node records its origin."""
    return line_of((file, int(number)) for file, number in re.findall(r'File "(.*)", line (\d+)', stack_trace))


def raised_at(error: BaseException) -> str:
    return line_of((frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__))


def cause_of(error: BaseException) -> str:
    """Its type and its first line. torch follows that with pages of advice."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".rstrip(".: ")


class ModuleFaultError(Exception):
    """Why a module cannot be built, and the cure. Whoever catches it knows which module that is."""

    def __init__(self, cause: str, line: str = "") -> None:
        super().__init__(f"at {line}, {cause}" if line else cause)
