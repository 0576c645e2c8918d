"""A bundle's native code and weights, loaded with no compiler and no part of torch's compiler stack."""

from collections.abc import Callable

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..artifacts.bundle import WEIGHTS, Bundle
from ..artifacts.errors import Error
from ..artifacts.manifest import Artifact
from ..artifacts.target import fitting_device
from .executor import Executor, Runner


def compiled_executor(bundle: Bundle, device: str | torch.device | None = None) -> Executor:
    manifest = bundle.manifest
    place = fitting_device(manifest.target, device)
    weight = weight_reader(bundle, place)
    runners = {(artifact.program, artifact.batch): _load(bundle, artifact, place) for artifact in manifest.artifacts}

    def runner(name: str, batch: int) -> Runner:
        return runners[name, batch if manifest.plan.programs[name].batched else None]

    return Executor(manifest.plan, place, weight, runner, manifest.overlapping)


def weight_reader(bundle: Bundle, device: torch.device) -> Callable[[str], Tensor]:
    """Weights are read when a routine first binds them, so an encoder that is never used takes no memory."""
    path = bundle.file(WEIGHTS, checksum=False)  # hashing gigabytes is left to `verify`
    try:
        file = safe_open(path, "pt", backend="pread")  # a mapping would stay resident, as a second copy
    except (SafetensorError, OSError) as error:
        raise Error(f"{path} is damaged ({error}). Copy the bundle again, or rebuild it.") from error

    def read(name: str) -> Tensor:
        try:
            return file.get_tensor(name).to(device, copy=True)  # torch's own memory is aligned; the reader's may not be
        except SafetensorError as error:
            raise Error(f"{path} lacks the tensor {name}. Copy the bundle again, or rebuild it.") from error
        except torch.OutOfMemoryError as error:
            raise Error(f"{device} has too little free memory for this bundle's weights. Free some.") from error

    return read


def _load(bundle: Bundle, artifact: Artifact, device: torch.device) -> Runner:
    if artifact.backend != "inductor":
        raise Error(f"This bundle uses the back end {artifact.backend!r}, which this framekiln lacks. Upgrade it.")
    path = bundle.file(artifact.file)
    # The public aoti_load_package imports dynamo and triton and calls a C++ compiler. The loader beneath it does
    # neither. Its third argument, single-threaded, is what allows graph capture.
    index = -1 if device.index is None else device.index
    try:
        return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, index).boxed_run
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise Error(
            f"Cannot load {path}: {reason}. Programs are unpacked into the temporary folder, which must be writable "
            "and allow executables; if it does, rebuild the bundle here."
        ) from error
