"""What a kernel's tiles must know of a GPU, and that for each architecture that can be built for without one."""

import os
from typing import Any, NamedTuple

import torch

from ..artifacts.errors import unknown

TILES = "FRAMEKILN_TILES"  # names an architecture whose tiles to use on any GPU


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    threads: int  # that a multiprocessor holds

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_tensor_cores(self) -> bool:
        """Ones that Triton uses. On Turing it spells a product out as multiply-adds."""
        return self.capability >= (8, 0)

    @property
    def overlaps(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= (9, 0)


# Each has the multiprocessors of its largest card. On a smaller one the extra programs queue, while too few would
# leave a large one partly idle.
ARCHITECTURES = {
    "sm_75": Gpu((7, 5), 72, 64 * 2**10, 1024),
    "sm_80": Gpu((8, 0), 108, 163 * 2**10, 2048),
    "sm_86": Gpu((8, 6), 84, 99 * 2**10, 1536),
    "sm_89": Gpu((8, 9), 142, 99 * 2**10, 1536),
    "sm_90": Gpu((9, 0), 132, 227 * 2**10, 2048),
    "sm_100": Gpu((10, 0), 148, 227 * 2**10, 2048),
    "sm_120": Gpu((12, 0), 188, 99 * 2**10, 1536),
}


def gpu_at(device: torch.device) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(
        (found.major, found.minor),
        found.multi_processor_count,
        found.shared_memory_per_block_optin,
        found.max_threads_per_multi_processor,
    )


def forced_tiles() -> str | None:
    name = os.environ.get(TILES)
    if name and name not in ARCHITECTURES:
        raise unknown(TILES, name, ARCHITECTURES, suggest=False)
    return name or None


def tiled_for(device: torch.device) -> Gpu:
    """The GPU whose tiles a launch on this device takes. Triton's interpreter takes an H100's."""
    forced = forced_tiles()
    if forced:
        return ARCHITECTURES[forced]
    return gpu_at(device) if device.type == "cuda" else ARCHITECTURES["sm_90"]
