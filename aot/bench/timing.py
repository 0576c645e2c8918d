"""The measurements that every loop's benchmark makes."""

import platform
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error
from ...runtime.execution.executor import Executor
from .. import machine
from ..backends.pool import module_command

_MOST_REPEATS = 50
_TABLES = ("table", "feedback")


def hardware(device: torch.device) -> str:
    return f"{machine.describe(device)}, Python {platform.python_version()}"


def weight_bytes(executor: Executor, *routines: str) -> int:
    """What these routines read of the weights. Of a lookup table they read next to nothing."""
    calls = (call for routine in routines for call in executor.plan.routines.get(routine, []))
    weights = (item for call in calls for item in call.weights.items())
    return sum(executor.bound_weight(bound).nbytes for name, bound in weights if not name.startswith(_TABLES))


def cold_start(bundle: Bundle, device: torch.device) -> float:
    for name in bundle.manifest.files if bundle.repository else ():
        bundle.file(name, quick=True)  # downloading is no part of it
    command, environment = module_command("aot.bench.first_output")
    command += [str(bundle.root), str(device)]
    if bundle.expected:  # checking every file is then part of a start
        command.append(bundle.expected)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"The bundle did not run in a new process: {done.stderr.strip().rpartition(chr(10))[2]}")
    return float(done.stdout.split()[-1])


def median_ms(
    run: Callable[[Any], object], device: torch.device, seconds: float, prepare: Callable[[], Any] = lambda: None
) -> float:
    """Time `run(prepare())` again and again for about `seconds`, and at least once."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or (time.perf_counter() < deadline and len(times) < _MOST_REPEATS):
        prepared = prepare()
        machine.synchronize(device)
        started = time.perf_counter()
        run(prepared)
        machine.synchronize(device)
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)
