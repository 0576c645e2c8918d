"""The places that an order builds for, and the dtypes that their GPUs have."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ...artifacts.errors import Error
from ...artifacts.manifest import Target
from ...artifacts.target import gpu_target, resolve_device, this_machine

_FIRST_WITH_BFLOAT16 = 80


class Place(NamedTuple):
    """A device here; or with a `target` a GPU architecture, for which the device only stands while compiling."""

    device: torch.device
    target: str | None = None

    @property
    def machine(self) -> Target:
        return gpu_target(self.target) if self.target else this_machine(self.device)

    @property
    def present(self) -> torch.device | None:
        """The device, if programs can run on it here."""
        return None if self.target else self.device

    @property
    def lacks_bfloat16(self) -> bool:
        architecture = self.machine.gpu_arch
        return architecture is not None and int(architecture.removeprefix("sm_")) < _FIRST_WITH_BFLOAT16

    def __str__(self) -> str:
        return self.target or str(self.device)


def places_of(devices: Iterable[torch.device], targets: Iterable[str]) -> list[Place]:
    """One for each distinct kind of machine, since two GPUs of one kind run the same code. Devices come first."""
    places = [Place(resolve_device(device)) for device in devices]
    places += [Place(torch.device("cuda", 0), target) for target in targets]
    first: dict[Target, Place] = {}
    for place in places:
        first.setdefault(place.machine, place)
    return list(first.values())


def check_dtypes(place: Place, dtypes: Mapping[str, str | None], *, of_bundle: bool = False) -> None:
    """Refuse a dtype that the place lacks. Each is given under the option that chooses it."""
    options = [option for option, dtype in dtypes.items() if dtype == "bfloat16"]
    if options and place.lacks_bfloat16:
        whose = ", in which this bundle was built. Build from the checkpoint" if of_bundle else ". Build"
        cure = " ".join(f"{option} float16" for option in options)
        raise Error(f"A GPU of {place.machine.gpu_arch} has no bfloat16{whose} with {cure}.")
