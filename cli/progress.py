"""How far long work has come, and the time left, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from .shared import note

_LOG_EVERY = 10.0  # seconds


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int, int], None]]:
    """Gives a function of the units done, those of them that took no time, and all. A log gets a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    began = time.monotonic()
    logged = -_LOG_EVERY
    columns = (BarColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty())
    task = bar.add_task("", visible=False)

    def update(done: int, kept: int, total: int) -> None:
        nonlocal began, logged
        now = time.monotonic()
        line = f"{done}/{total} {unit} ({100 * done // total}%)"
        if done == kept:
            began = now
        else:
            line += f", {timedelta(seconds=round((now - began) / (done - kept) * (total - done)))} left"
        if not bar.disable:
            bar.update(task, completed=done, total=total, description=line, visible=True)
            bar.start()
        elif done > kept and (now - logged >= _LOG_EVERY or done == total):
            logged = now
            note(line)

    try:
        yield update
    finally:
        if not bar.disable:
            bar.stop()
