"""What the benchmark measures about the machine itself."""

import gc
import platform
import re
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_proc('cpuinfo', 'model name') or platform.machine()}, {torch.get_num_threads()} threads"


def bandwidth(device: torch.device) -> float:
    """Bytes a second over a buffer far larger than any cache: the best of plain reads and of copies."""
    source = torch.rand(2**27, device=device)
    target, best = torch.empty_like(source), 0.0
    for moved, move in ((source.nbytes, source.sum), (2 * source.nbytes, lambda: target.copy_(source))):
        calls = 10 if device.type == "cuda" else 1
        for _ in range(5):
            synchronize(device)
            started = time.perf_counter()
            for _ in range(calls):
                move()
            synchronize(device)
            best = max(best, calls * moved / (time.perf_counter() - started))
    return best


def reset_peak_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    """Bytes since the reset: what torch reserved on a GPU, or the whole process's resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if peak := _proc("self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _proc(file: str, key: str) -> str | None:
    with suppress(OSError):
        if found := re.search(rf"^{key}\s*:\s*(.*)", Path("/proc", file).read_text(), re.MULTILINE):
            return found[1]
    return None
