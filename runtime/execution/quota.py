"""The cores and the memory that a container or a service manager allows this process."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import torch

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_PROCESSORS = Path("/sys/devices/system/cpu")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def cores() -> int:
    """How many this process can keep busy: those that it may run on, within its CPU quota."""
    return min([len(_visible()), *_cpu_quotas()])


def memory_limits() -> list[int]:
    """In bytes, of each control group that sets one."""
    limits = []
    for group in _groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return limits


@cache
def fit_threads_to_quota() -> None:
    """Lower torch's threads to the CPU quota, once, unless the user has chosen a number.

    torch counts the host's cores. Threads beyond the quota use it up spinning, and then the whole process is paused.
    """
    quota = min(_cpu_quotas(), default=None)
    if quota is not None and quota < torch.get_num_threads() and not _threads_were_chosen():
        torch.set_num_threads(quota)


def _threads_were_chosen() -> bool:
    """torch does not record a call of `set_num_threads`, so it shows only as a number that is no count of cores."""
    if any(os.environ.get(name) for name in _THREAD_VARIABLES):
        return True
    visible = _visible()
    physical = {_text(_PROCESSORS / f"cpu{index}" / "topology" / "thread_siblings_list") or index for index in visible}
    return torch.get_num_threads() not in (len(visible), len(physical), torch.get_num_interop_threads())


def _visible() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _cpu_quotas() -> Iterator[int]:
    """In cores, rounded up, of each control group that sets one."""
    for group in _groups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period] if quota and period:
                yield math.ceil(quota / period)


def _groups(controller: str) -> list[Path]:
    """The folders whose limits bind this process: its own control group and those above, in both cgroup versions."""
    groups = [_CGROUP, _CGROUP / controller]
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root = _CGROUP / controller if controllers else _CGROUP
        own = PurePosixPath(path.lstrip("/"))
        groups += [root / part for part in (own, *own.parents)]
    return groups


def _numbers(file: Path) -> list[int]:
    """None where the file is absent or sets no limit, which is spelt `max` or -1."""
    words = _text(file).split()
    if all(word.isdecimal() for word in words):
        return [int(word) for word in words]
    return []


def _text(file: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
