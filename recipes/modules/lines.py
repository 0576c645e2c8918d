"""Where in a user's own code something happened, for messages."""

import inspect
import linecache
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from types import FrameType

import torch
from torch import fx
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode

_PACKAGE = Path(__file__).parents[2]
_OURS = (f"{Path(torch.__file__).parent}/", *(f"{_PACKAGE / name}/" for name in ("artifacts", "kernels", "recipes")))
_LIBRARIES = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib"))


def line_of(frames: Iterable[tuple[str, int | None]]) -> str:
    """The innermost of these files and line numbers that is the user's, or else another library's, with its code."""
    theirs = [(file, number or 0) for file, number in frames if not file.startswith(("<", *_OURS))]
    own = [(file, number) for file, number in theirs if not file.startswith(_LIBRARIES)]
    if not theirs:
        return ""
    # Their call into a library, and then the place there.
    places = dict.fromkeys([*own[-1:], theirs[-1]])
    return ", then ".join(f"{file}:{number} (`{linecache.getline(file, number).strip()}`)" for file, number in places)


class NotingLines(TorchFunctionMode):
    """Gives each traced node its frames within `caller`. torch's own record has only those named `forward`."""

    def __init__(self, caller: FrameType | None) -> None:
        super().__init__()
        self._caller = caller

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        stack = takewhile(lambda entry: entry[0] is not self._caller, traceback.walk_stack(inspect.currentframe()))
        with annotate({"frames": [(frame.f_code.co_filename, number) for frame, number in stack][::-1]}):
            return func(*args, **(kwargs or {}))


def traced_at(node: fx.Node) -> str:
    return line_of(node.meta.get("custom", {}).get("frames", ()))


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
