"""Compile jobs run side by side, in worker processes. Compiler settings and crashes stay out of the caller's."""

import os
import re
import selectors
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from ..artifacts.errors import Error
from . import inductor
from .worker import Job

MOST_WORKERS = 12
_WORKER_MEMORY = 2 * 2**30


def module_command(module: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run one of this package's modules with the caller's import path."""
    path = os.pathsep.join(entry for entry in sys.path if entry)
    return [sys.executable, "-P", "-m", f"{__package__}.{module}"], os.environ | {"PYTHONPATH": path}


class _Worker:
    def __init__(self, environment: Mapping[str, str], log: Path) -> None:
        command, inherited = module_command("worker")
        self.log, self.job = log, ""
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**inherited, **environment},
                bufsize=0,
                process_group=0,
            )
        assert self._process.stdin and self._process.stdout
        self._jobs, self.answers = self._process.stdin, self._process.stdout

    def send(self, name: str, job: Job) -> None:
        self.job = name
        with suppress(BrokenPipeError):  # `finished` reports a worker that has died
            self._jobs.write(msgspec.json.encode(job) + b"\n")

    def finished(self) -> str:
        if self.answers.readline():
            return self.job
        with tempfile.NamedTemporaryFile(prefix="framekiln-", suffix=".log", delete=False) as kept:
            kept.write(output := self.log.read_bytes())
        raised = re.findall(r"^[\w.]*(?:Error|Exception): .*", output.decode(errors="replace"), re.MULTILINE)
        reason = raised[-1] if raised else "the compiler's process died, perhaps for lack of memory"
        raise Error(f"Compiling {self.job} failed: {reason[:300]}. The compiler's output is in {kept.name}.")

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its own compilers too
        self._process.wait()
        self._jobs.close()
        self.answers.close()


def compile_all(jobs: Mapping[str, Job], device_type: str) -> Generator[str, None, None]:
    """Yield each job's name as it finishes. The first failure stops the rest."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    count = min(len(jobs), cores, max(1, memory // _WORKER_MEMORY), MOST_WORKERS)
    waiting = deque(jobs.items())
    with ExitStack() as stack:
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="framekiln-", ignore_cleanup_errors=True))
        )
        busy = stack.enter_context(selectors.DefaultSelector())
        for index in range(count):
            worker = _Worker(inductor.environment(device_type), scratch / f"{index}.log")
            stack.callback(worker.stop)
            worker.send(*waiting.popleft())
            busy.register(worker.answers, selectors.EVENT_READ, worker)
        while busy.get_map():
            for key, _ in busy.select():
                name = key.data.finished()
                if waiting:
                    key.data.send(*waiting.popleft())
                else:
                    busy.unregister(key.fileobj)
                yield name
