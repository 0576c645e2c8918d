"""The machine that native code is made for, and whether this one can run it."""

import ctypes
import platform
import re
from pathlib import Path

import torch

from .errors import Error
from .manifest import Target

# CPU code is compiled for the build machine's own processor. These are the extensions that a compiler may use.
_FEATURES = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "popcnt", "movbe", "gfni", "asimd", "sve", "bf16")
_OLDEST_DRIVER = (12, 3)  # which can change a graph's edges
_PR_SVE_GET_VL = 51
ANY_CPU = Target("cpu", "any", "any", "any", ())  # the target of programs that are not native code


def parse_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name) if isinstance(name, str | torch.device) else None
    except (RuntimeError, ValueError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise Error(f"Unknown device {name!r}. Choose cpu, cuda or cuda:N.")
    return device if device.type == "cuda" else torch.device("cpu")


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device that `name` means here, with its index if it is a GPU."""
    device = parse_device(name)
    if device.type == "cpu":
        return device
    if not torch.cuda.is_available():
        raise Error(
            "CUDA was asked for, but torch finds no GPU here. Use a GPU machine, or build with --device cpu, or for a "
            "GPU elsewhere with --target."
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    if not 0 <= index < torch.cuda.device_count():
        raise Error(f"There is no GPU cuda:{index}. Choose an index below {torch.cuda.device_count()}.")
    return torch.device("cuda", index)


def this_machine(device: torch.device) -> Target:
    """The target of code built here. The host code of a CUDA program keeps to the processor family's baseline."""
    if device.type == "cpu":
        return Target("cpu", *_platform(), _cpu_features())
    return gpu_target("sm_{}{}".format(*torch.cuda.get_device_capability(device)))


def gpu_target(architecture: str) -> Target:
    """The target of code built here for a GPU such as `sm_89`, which need not be here."""
    toolkit = str(torch.version.cuda)
    driver = "{}.{}".format(*max((*_numbers(toolkit)[:1], 0), _OLDEST_DRIVER))
    return Target("cuda", *_platform(), (), architecture, toolkit, driver)


def _platform() -> tuple[str, str, str]:
    return platform.system(), platform.machine(), str(torch.__version__)


def misfit(built: Target, device: torch.device) -> str | None:
    """Why code for `built` cannot run on this device, as a phrase that follows "was built"; None if it can."""
    here = this_machine(device)
    if here.device != built.device:
        return f"for {built.device}, not {here.device}"
    if built == ANY_CPU:
        return None
    for what, wanted, found in (
        ("the platform", f"{built.system} {built.machine}", f"{here.system} {here.machine}"),
        ("torch", series(built.torch), series(here.torch)),
        ("the GPU architecture", built.gpu_arch, here.gpu_arch),
        ("a torch with CUDA", str(built.cuda).partition(".")[0], str(here.cuda).partition(".")[0]),
    ):
        if wanted != found:
            return f"for {what} {wanted}, and this machine has {found}"
    missing = sorted(set(built.cpu_features) - set(_cpu_features()))
    if missing:
        return f"for CPU features that this machine lacks ({', '.join(missing)})"
    if built.driver and here.driver and (driver := _driver()) < _numbers(built.driver):
        return "for a driver of CUDA {} or later, and this machine's stops at {}.{}".format(built.driver, *driver)
    return None


def describe(target: Target) -> str:
    if target == ANY_CPU:
        return "any CPU"
    return f"{target.gpu_arch or 'cpu'}, {target.system} {target.machine}, torch {target.torch}"


def identify(device: torch.device) -> str:
    """The model of a device here, and for a GPU its driver."""
    if device.type == "cpu":
        return f"this {platform.machine()} CPU"
    return "{} with a driver of CUDA {}.{}".format(torch.cuda.get_device_name(device), *_driver())


def vector_misfit(vectors: str) -> str | None:
    """As `misfit`, for CPU code whose toolchain has these `vectors`. SVE code is compiled for one length of them."""
    built = re.fullmatch("SVE([0-9]+)", vectors)
    if built is None:
        return None
    bits = _sve_bits()
    return None if bits == int(built[1]) else f"for SVE vectors of {built[1]} bits, and this machine's have {bits}"


def cpu_vectors() -> str:
    """The vector instructions of CPU code built here. ATEN_CPU_CAPABILITY can lower them."""
    bits = _sve_bits()
    return f"SVE{bits}" if bits else torch.backends.cpu.get_cpu_capability()


def series(version: str) -> str:
    """A version without its patch number, within which compiled code stays valid."""
    return ".".join(version.split(".")[:2])


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version)))


def _driver() -> tuple[int, int]:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _sve_bits() -> int:
    """The length of this process's SVE vectors; 0 where it has none."""
    if "sve" not in _cpu_features():
        return 0
    return 8 * (max(0, ctypes.CDLL(None).prctl(_PR_SVE_GET_VL, 0, 0, 0, 0)) & 0xFFFF)


def _cpu_features() -> tuple[str, ...]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ()
    flags = next((line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))), "")
    return tuple(sorted(flag for flag in flags.split() if flag.startswith(_FEATURES)))
