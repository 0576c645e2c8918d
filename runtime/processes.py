"""One of this package's modules as a process of its own, and what it said if it failed."""

import os
import re
import signal
import sys
from pathlib import Path

_RAISED = re.compile(r'^  File ".*\n(?: .*\n)*([\w.]+(?:: .*)?)$', re.MULTILINE)  # the line that ends a traceback
_DIAGNOSED = re.compile(r"^.*(?:\b(?:error|fatal) *:|LLVM ERROR:).*", re.MULTILINE)  # by a compiler or an assembler
_LONGEST = 300


def module_command(module: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run one of this package's modules with the caller's import path."""
    entries = [entry for entry in sys.path if entry]
    if "" in sys.path:  # the caller may have found a recipe's module there; last, so that it shadows nothing
        entries.append(str(Path.cwd()))
    path = os.pathsep.join(entries)
    return [sys.executable, "-P", "-m", f"framekiln.{module}"], os.environ | {"PYTHONPATH": path}


def last_words(output: bytes, status: int) -> str:
    """Why a process failed: a compiler's first error, the root cause, and what that became."""
    text = output.decode(errors="replace")
    raised = [line.removeprefix("framekiln.artifacts.errors.Error: ") for line in _RAISED.findall(text)]
    lines = _DIAGNOSED.findall(text)[:1] + raised[:1] + raised[-1:]
    if status < 0:
        name = signal.Signals(-status).name
        lines.append(f"its process died of {name}{', perhaps for lack of memory' if name == 'SIGKILL' else ''}")
    reasons = dict.fromkeys(line.strip()[:_LONGEST].rstrip(".") for line in lines)
    return "; ".join(reasons) or f"its process ended with status {status}"
