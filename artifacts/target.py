"""The machine that native code is made for, and whether this one can run it."""

import platform
from pathlib import Path

import torch

from .errors import Error
from .manifest import Target

# Host code is compiled for the build machine's own processor. These are the extensions that a compiler may use.
_FEATURES = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "popcnt", "movbe", "gfni", "asimd", "sve", "bf16")


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device that `name` means, with its index if it is a GPU."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise Error(f"Unknown device {name!r}. Choose cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Error("CUDA was asked for, but torch finds no GPU here. Use a GPU machine, or build with --device cpu.")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise Error(f"There is no GPU cuda:{index}. Choose an index below {torch.cuda.device_count()}.")
    return torch.device("cuda", index)


def this_machine(device: torch.device) -> Target:
    on_gpu = device.type == "cuda"
    return Target(
        device="cuda" if on_gpu else "cpu",
        system=platform.system(),
        machine=platform.machine(),
        torch=str(torch.__version__),
        cpu_features=_cpu_features(),
        gpu_arch="sm_{}{}".format(*torch.cuda.get_device_capability(device)) if on_gpu else None,
    )


def fitting_device(built: Target, name: str | torch.device | None) -> torch.device:
    """Return the device to run a bundle on, or refuse. This comes before any native code loads."""
    device = resolve_device(built.device if name is None else name)
    here = this_machine(device)
    if here.device != built.device:
        raise Error(f"This bundle was built for {built.device}. Build another with --device {here.device}.")
    for what, wanted, found in (
        ("the platform", f"{built.system} {built.machine}", f"{here.system} {here.machine}"),
        ("torch", _series(built.torch), _series(here.torch)),
        ("the GPU architecture", built.gpu_arch, here.gpu_arch),
    ):
        if wanted != found:
            raise Error(f"This bundle was built for {what} {wanted}, and this machine has {found}. Rebuild it here.")
    if missing := sorted(set(built.cpu_features) - set(here.cpu_features)):
        raise Error(f"This bundle needs CPU features that this machine lacks ({', '.join(missing)}). Rebuild it here.")
    return device


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _cpu_features() -> tuple[str, ...]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ()
    flags = next((line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))), "")
    return tuple(sorted(flag for flag in flags.split() if flag.startswith(_FEATURES)))
