"""Files of tensors: safetensors or a torch pickle, whole or in shards."""

import re
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...artifacts.consistency import is_inside
from ...artifacts.errors import Error
from ..source import Source

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
USUAL = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_FLOATS = ("F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16")
# What torch.compile, DDP, FSDP, activation checkpointing, PEFT and LAION's trainer add to a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_model\.model)\."
)
_MOST_NAMED = 5


class NoHeadersError(Exception):
    """Only a download would tell a file's tensors."""


class WeightsFile(NamedTuple):
    source: Source
    file: str  # of tensors, or an index of shards
    label: str  # for the manifest, which holds no paths of the build machine


class Stored(NamedTuple):
    """A tensor in a file, which is read when it is needed."""

    name: str  # as the file spells it
    owner: str  # the checkpoint or the adapter
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], Tensor]

    def check_dtype(self) -> None:
        if self.dtype not in _FLOATS:
            raise Error(f"The tensor {self.name} of {self.owner} is {self.dtype}. Give an unquantised checkpoint.")

    def check_integers(self) -> None:
        if not re.fullmatch(r"[IU]\d+|BOOL|torch\.(u?int\d+|bool)", self.dtype):
            raise Error(f"The tensor {self.name} of {self.owner} is {self.dtype}, and not integers. Check the recipe.")

    def read(self) -> Tensor:
        self.check_dtype()
        tensor = self.load()
        if not is_finite(tensor):
            raise Error(f"The tensor {self.name} of {self.owner} holds NaN or infinity. Give an undamaged checkpoint.")
        return tensor


def is_finite(tensor: Tensor) -> bool:
    """The extremes show NaN too, and take a fraction of the time of testing each value."""
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def listed(names: Iterable[str]) -> str:
    """The first few, for a message."""
    names = list(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def unwrapped(name: str) -> str:
    """A tensor's name in the model itself, whatever wrapped that when it was saved."""
    return _WRAPPERS.sub("", name).removeprefix("base.")


def weight_files(source: Source) -> list[str]:
    """Every file that may hold tensors."""
    return [file for file in source.files() if file.lower().endswith(SUFFIXES)]


def usual_file(source: Source) -> str | None:
    """The file that transformers would load."""
    return next((file for file in USUAL if source.has(file)), None)


def open_weights(source: Source, file: str, notes: list[str], *, download: bool = True) -> dict[str, Stored]:
    """A checkpoint's tensors by their unwrapped names. Where two would share one, both keep their own."""
    opener = partial(open_tensors, source, download=download)
    tensors = _open_shards(source, file, opener, notes) if file.lower().endswith(".json") else opener(file)
    spellings: dict[str, list[str]] = {}
    for name in tensors:
        spellings.setdefault(unwrapped(name), []).append(name)
    return {name if names[1:] else short: tensors[name] for short, names in spellings.items() for name in names}


def open_tensors(source: Source, file: str, *, download: bool = True) -> dict[str, Stored]:
    """One file's tensors. Without `download`, those of a file that is still on the hub cannot be read."""
    is_safetensors = file.lower().endswith(".safetensors")
    if download or source.is_at_hand(file):
        return (_open_safetensors if is_safetensors else _open_pickle)(source.need(file), source.name)
    header = source.header(file) if is_safetensors else None
    if header is None:
        raise NoHeadersError
    return {
        name: Stored(name, source.name, tuple(shape), dtype, partial(torch.empty, shape, device="meta"))
        for name, (dtype, shape) in header.items()
    }


def _open_shards(
    source: Source, index: str, opener: Callable[[str], dict[str, Stored]], notes: list[str]
) -> dict[str, Stored]:
    """The index decides which shard a tensor comes from."""
    homes = source.json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) and is_inside(file) for file in homes.values()):
        raise Error(f"{index} in {source.name} needs a weight_map that names files within its folder. Correct it.")
    tensors: dict[str, Stored] = {}
    stale: dict[str, str] = {}
    for shard in sorted(set(homes.values())):
        for name, stored in opener(str(PurePosixPath(index).parent / shard)).items():
            if homes.get(name, shard) != shard:
                stale[name] = shard
            elif name in tensors:
                raise Error(f"{name} is in two shards of {source.name}, and {index} does not say which. Correct it.")
            else:
                tensors[name] = stored
    for name in sorted(stale.keys() - tensors.keys()):
        raise Error(
            f"{index} in {source.name} puts {name} in {homes[name]}, but it is only in {stale[name]}. "
            "Give the index that was saved with these shards."
        )
    if stale:
        copies = listed(f"{name} in {shard}" for name, shard in stale.items())
        notes.append(f"Not reading second copies, which {index} does not name: {copies}")
    absent = sorted(homes.keys() - tensors.keys())
    if absent:
        notes.append(f"warning: {index} names tensors that are in no shard: {listed(absent)}")
    return tensors


def _open_safetensors(path: Path, owner: str) -> dict[str, Stored]:
    try:
        file = safe_open(path, "pt", backend="pread")  # a mapping would stay resident, as a second copy
    except (SafetensorError, OSError) as error:
        raise Error(f"{path} is not a readable safetensors file ({error}). Fetch it again.") from error
    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: Stored(name, owner, tuple(header.get_shape()), header.get_dtype(), partial(file.get_tensor, name))
        for name, header in headers.items()
    }


def _open_pickle(path: Path, owner: str) -> dict[str, Stored]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can fail in any way
        raise Error(
            f"{path} is damaged, or holds more than tensors. Fetch it again, or save a plain state dict."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise Error(f"{path} is not a state dict of tensors. Save the model's state_dict() alone.")
    return {
        str(name): Stored(str(name), owner, tuple(tensor.shape), str(tensor.dtype), tensor.detach)
        for name, tensor in tensors.items()
    }
