"""The machine itself: its cores and memory, and what the benchmark measures of it."""

import gc
import os
import platform
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from ..runtime.execution import quota


def cores() -> int:
    """Those that this process may use, within a container's quota."""
    return quota.cores()


def memory() -> int:
    """Bytes in all, within a container's limit."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *quota.memory_limits()])


def free_memory() -> int:
    available = _proc_bytes("meminfo", "MemAvailable")
    resident = _proc_bytes("self/status", "VmRSS")
    if available is None or resident is None:
        return memory()
    return min(available, memory() - resident)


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
    target = torch.empty_like(source)
    best = 0.0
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
    peak = _proc_bytes("self/status", "VmHWM")
    if peak:
        return peak
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def held_memory(device: torch.device) -> int:
    """As `peak_memory`, but now."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return _proc_bytes("self/status", "VmRSS") or peak_memory(device)


def _proc_bytes(file: str, key: str) -> int | None:
    kilobytes = _proc(file, key)
    return int(kilobytes.split()[0]) * 1024 if kilobytes else None


def _proc(file: str, key: str) -> str | None:
    with suppress(OSError):
        found = re.search(rf"^{key}\s*:\s*(.*)", Path("/proc", file).read_text(), re.MULTILINE)
        if found:
            return found[1]
    return None
