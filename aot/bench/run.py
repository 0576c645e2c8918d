"""`bench`: a bundle timed beside its eager programs, in one run."""

import os
from collections.abc import Callable

import torch

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error
from ...runtime.execution.executor import Executor
from . import masked, stepwise
from .report import Report


def bench(
    bundle: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    steps: int | None = None,
    rows: int | None = None,
    seconds: float = 2.0,
    baselines: bool = True,
    expect: str | None = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Time one request with the default sampling and its stop suppressed: `steps` steps after `rows` prompt rows."""
    opened = Bundle.open(bundle, expect)
    if not 0 <= seconds <= 3600:
        raise Error(f"seconds must be from 0 to 3600, not {seconds}.")
    measure = masked.bench_masked if opened.manifest.plan.decoder.masked else stepwise.bench_stepwise
    return measure(opened, device, steps, rows, seconds, baselines, progress or (lambda _: None))


def step_times(executor: Executor, seconds: float) -> dict[str, float]:
    """The ms of a step with each bucket full."""
    measure = masked.step_times if executor.plan.decoder.masked else stepwise.step_times
    return measure(executor, seconds)
