"""Compile jobs run side by side, in worker processes. Compiler settings and crashes stay out of the caller's."""

import os
import re
import selectors
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from ...artifacts.errors import Error
from ...runtime.processes import last_words, module_command
from .. import machine
from .registry import backend_for
from .worker import Job

MOST_WORKERS = 12
_WORKER_MEMORY = 2 * 2**30
_UNKEYED = re.compile("(TORCH|AOT_)INDUCTOR_")  # variables that would change the code and not its key


class _Worker:
    def __init__(self, environment: Mapping[str, str], log: Path) -> None:
        command, inherited = module_command("aot.backends.worker")
        kept = {name: value for name, value in inherited.items() if not _UNKEYED.match(name)}
        # Two processes that compile the same code in one Inductor folder can package each other's half-written files.
        folders = {
            "TRITON_CACHE_DIR": str(log.with_name("triton")),
            "TORCHINDUCTOR_CACHE_DIR": str(log.with_suffix("")),
        }
        self.log = log
        self.output = Path()
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**folders, **kept, **environment},
                bufsize=0,
                process_group=0,
            )
        assert self._process.stdin and self._process.stdout
        self._jobs = self._process.stdin
        self.answers = self._process.stdout

    def send(self, output: Path, job: Job) -> None:
        self.output = output
        with suppress(BrokenPipeError):  # `finished` reports a worker that has died
            self._jobs.write(msgspec.json.encode((job, bytes(output))) + b"\n")

    def finished(self) -> Path:
        if self.answers.readline():
            return self.output
        with tempfile.NamedTemporaryFile(prefix="framekiln-", suffix=".log", delete=False) as kept:
            kept.write(output := self.log.read_bytes())
        reason = last_words(output, self._process.wait())
        raise Error(f"Compiling {self.output.stem} failed: {reason}. The compiler's output is in {kept.name}.")

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its own compilers too
        self._process.wait()
        self._jobs.close()
        self.answers.close()


def compile_all(jobs: Mapping[Path, Job], most: int | None = None) -> Generator[Path, None, None]:
    """Compile each job into its path, and yield the paths as they finish. The first failure stops the rest.

    Unless told how many, it runs as many workers as the cores and the free memory allow.
    """
    groups: dict[tuple[str, str, str | None], dict[Path, Job]] = {}
    for path, job in jobs.items():
        groups.setdefault((job.backend, job.device.partition(":")[0], job.target), {})[path] = job
    for (backend, device_type, target), group in groups.items():
        room = most or min(machine.cores(), max(1, machine.free_memory() // _WORKER_MEMORY), MOST_WORKERS)
        environment = backend_for(backend, target).environment(device_type)
        yield from _compile_group(group, min(len(group), room), environment)


def _compile_group(jobs: Mapping[Path, Job], count: int, environment: Mapping[str, str]) -> Iterator[Path]:
    waiting = deque(jobs.items())
    with ExitStack() as stack:
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="framekiln-", ignore_cleanup_errors=True))
        )
        busy = stack.enter_context(selectors.DefaultSelector())
        for index in range(count):
            worker = _Worker(environment, scratch / f"{index}.log")
            stack.callback(worker.stop)
            worker.send(*waiting.popleft())
            busy.register(worker.answers, selectors.EVENT_READ, worker)
        while busy.get_map():
            for key, _ in busy.select():
                path = key.data.finished()
                if waiting:
                    key.data.send(*waiting.popleft())
                else:
                    busy.unregister(key.fileobj)
                yield path
