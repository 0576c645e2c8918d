"""A bundle's weights, read onto a device."""

import json
import os
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...artifacts.bundle import CURE, WEIGHTS, Bundle
from ...artifacts.errors import Error

_READERS = 12  # threads; one copies a file from the page cache at a fraction of what a GPU's link takes
_PART = 2**24  # bytes that a thread reads at a time
_ALIGNMENT = 512
_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class WeightReader:
    """Gives a weight by name. Weights are read when they are asked for, so an unused encoder takes no memory."""

    def __init__(self, bundle: Bundle, device: torch.device, *, quick: bool = True) -> None:
        self._path = bundle.file(WEIGHTS, quick=quick)
        self._device = device
        self._coming: dict[str, tuple[Tensor, list[Future[None]]]] = {}
        try:
            self._file = safe_open(self._path, "pt", backend="pread")  # a mapping would stay resident, as a second copy
            if device.type == "cuda":
                self._open_for_threads()
        except (SafetensorError, OSError) as error:
            raise Error(f"{self._path} is damaged ({error}). {CURE}") from error

    def __call__(self, name: str) -> Tensor:
        if name not in self._coming:
            return self._read(name)
        tensor, parts = self._coming.pop(name)
        for part in parts:
            part.result()
        return tensor

    def read_ahead(self, names: Iterable[str]) -> None:
        """Start to read these onto a GPU, side by side through pinned buffers, and return at once."""
        if self._device.type != "cuda":
            return
        stream = torch.cuda.current_stream(self._device)
        wanted = (self._entries.keys() & set(names)) - self._coming.keys()
        places = sorted((*self._entries[name]["data_offsets"], name) for name in wanted)
        rooms = [-(-(stop - start) // _ALIGNMENT) * _ALIGNMENT for start, stop, _ in places]
        try:  # one block, since the allocator would round each tensor up
            memory = torch.empty(sum(rooms), dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError as error:
            raise self._too_large() from error
        readers = ThreadPoolExecutor(_READERS, "framekiln-weights")
        for (start, stop, name), room in zip(places, memory.split(rooms), strict=True):
            content = room[: stop - start]
            parts = [
                readers.submit(self._copy, self._origin + start + at, content[at : at + _PART], stream)
                for at in range(0, stop - start, _PART)
            ]
            entry = self._entries[name]
            self._coming[name] = (content.view(_DTYPES[entry["dtype"]]).view(entry["shape"]), parts)
        readers.shutdown(wait=False)

    def _open_for_threads(self) -> None:
        """The library has checked the header, but does not tell where a tensor lies."""
        self._descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        length = int.from_bytes(os.read(self._descriptor, 8), "little")
        self._entries = json.loads(os.read(self._descriptor, length))
        self._origin = 8 + length

    def _copy(self, offset: int, target: Tensor, stream: torch.cuda.Stream) -> None:
        with torch.inference_mode(), torch.cuda.stream(stream):
            buffer = torch.empty(_PART, dtype=torch.uint8, pin_memory=True)[: len(target)]
            try:
                count = os.preadv(self._descriptor, [buffer.numpy().data], offset)
            except OSError as error:
                raise Error(f"Cannot read {self._path}: {error.strerror}. {CURE}") from error
            if count != len(target):
                raise Error(f"{self._path} became shorter while it was read. {CURE}")
            target.copy_(buffer)

    def _read(self, name: str) -> Tensor:
        try:  # torch's own memory is aligned; the library's may not be
            return self._file.get_tensor(name).to(self._device, copy=True)
        except SafetensorError as error:
            raise Error(f"{self._path} lacks the tensor {name}. {CURE}") from error
        except torch.OutOfMemoryError as error:
            raise self._too_large() from error

    def _too_large(self) -> Error:
        return Error(f"{self._device} has too little free memory for this bundle's weights. Free some.")
