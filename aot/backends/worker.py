"""A compile process: reads one job a line, and answers each with a line. Ends with its parent's pipe."""

import os
import sys
from pathlib import Path

import msgspec
import torch

from ...artifacts.manifest import Program
from .registry import backend_for


class Job(msgspec.Struct):
    program: Program
    batch: int | None
    backend: str
    device: str
    target: str | None = None  # the architecture, if the device only stands for one


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the compilers print goes to the log
    for line in sys.stdin:
        job, output = msgspec.json.decode(line, type=tuple[Job, bytes])
        device = torch.device(job.device)
        if device.type == "cuda" and job.target is None:
            torch.cuda.set_device(device)
        backend = backend_for(job.backend, job.target)
        backend.compile_program(job.program, job.batch, device, Path(os.fsdecode(output)))
        print("done", file=answers)


if __name__ == "__main__":
    main()
