"""What a user asks to have built, checked as far as it can be without the model."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from ..artifacts.bundle import is_bundle
from ..artifacts.controls import check_pins
from ..artifacts.errors import Error, check_count, unknown
from ..artifacts.manifest import DType, Pins
from ..artifacts.paths import user_path
from ..artifacts.target import parse_device
from ..recipes.draft import Options
from ..runtime.execution.variants import MOST_BATCH, MOST_CONTEXT
from .backends.registry import AUTO, BACKENDS, DEFAULT, backend_for
from .targets.names import parse_target
from .targets.places import Place, places_of

Location = str | os.PathLike[str]
Device = str | torch.device
Adapters = Location | tuple[Location, float] | Iterable[Location | tuple[Location, float]]
_CHOICES: dict[str, Iterable[str]] = {
    "backend": (*BACKENDS, AUTO),
    "dtype": ("float32", "bfloat16", "float16"),
    "state_dtype": ("float32", "bfloat16", "float16"),
    "codec_dtype": ("auto", "float32", "float16", "bfloat16"),
    "quantize": ("int8",),
    "only": ("frame",),
}


@dataclass(frozen=True)
class Order:
    """Whatever is empty or None is left to the recipe, or to the bundle that is being added to."""

    model: str
    output: Path
    options: Options
    random_weights: bool
    devices: tuple[torch.device, ...]
    backend: str | None
    batches: tuple[int, ...]
    sampling: list[Pins]
    extends: bool  # whether `model` is a bundle
    codec_dtype: str = "float32"
    targets: tuple[str, ...] = ()  # GPU architectures, which are built for without a GPU
    expect: str | None = None  # the digest of the bundle that is added to

    def places(self) -> list[Place]:
        """Refuses a device that is not here."""
        return places_of(self.devices, self.targets)

    @classmethod
    def check(cls, model: Location, output: Location, **given: Any) -> "Order":
        """Takes the keyword arguments of `build`."""
        given = {name: check_option(name, value) for name, value in given.items() if value is not None}
        targets = given.get("target", ())
        devices = _devices(given.get("device", ()), given.get("backend"), targets)
        shaping = ("codec", "dtype", "state_dtype", "codec_dtype", "context", "quantize", "only", "random_weights")
        fixed = [name for name in (*shaping, "adapter", "weights", "recipe") if given.get(name)]
        extends = is_bundle(model)
        if extends and fixed:
            raise Error(
                f"{model} is a bundle, so a build can only add devices, targets, buckets and sampling to it. "
                f"To choose --{fixed[0].replace('_', '-')}, build from the checkpoint."
            )
        if "expect" in given and not extends:
            raise Error(f"--expect names a bundle to add to, and {model} is none. Leave it out.")
        usual = _usual_dtype(devices, targets)
        exact = "float32" in (usual, given.get("dtype"))  # whoever asks a GPU for float32 wants the codec's too
        if given.get("backend") == "onnx" and given.get("codec_dtype") == "bfloat16":
            raise Error("ONNX Runtime cannot compute in bfloat16 on a CPU. Build with --codec-dtype float32.")
        options = Options(
            dtype=cast(DType, given.get("dtype", usual)),
            context=given.get("context"),
            codec=given.get("codec"),
            quantize=given.get("quantize"),
            only_frame=bool(given.get("only")),
            state_dtype=given.get("state_dtype"),
            adapters=given.get("adapter", ()),
            weights=given.get("weights"),
            recipe=given.get("recipe"),
        )
        return cls(
            os.fspath(model),
            user_path(output),
            options,
            bool(given.get("random_weights")),
            devices,
            given.get("backend"),
            given.get("batch", ()),
            given.get("pin", []),
            extends,
            given.get("codec_dtype", "float32" if exact else "auto"),
            targets,
            given.get("expect"),
        )


def _devices(
    named: tuple[torch.device, ...], backend: str | None, targets: tuple[str, ...]
) -> tuple[torch.device, ...]:
    """With targets, a plain `cuda` means those, so that an order means the same with a GPU here and without."""
    if targets:
        backend_for(backend or DEFAULT, targets[0])  # refuses one that needs the GPU
        return tuple(device for device in named if device != torch.device("cuda"))
    on_gpu = backend == "tensorrt" or (torch.cuda.is_available() and backend != "onnx")
    return named or (torch.device("cuda" if on_gpu else "cpu"),)


def _usual_dtype(devices: tuple[torch.device, ...], targets: tuple[str, ...]) -> DType:
    gpus = [device for device in devices if device.type == "cuda"]
    if not gpus and not targets:
        return "float32"
    known = places_of(gpus if torch.cuda.is_available() else (), targets)
    return "float16" if any(place.lacks_bfloat16 for place in known) else "bfloat16"


def check_option(name: str, value: Any) -> Any:
    """Return one option of `build` in its standard form."""
    several = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    match name:
        case "batch":
            return tuple(sorted({check_count("Each batch size", size, 1, MOST_BATCH) for size in several}))
        case "context":
            return check_count("context", value, 2, MOST_CONTEXT)
        case "adapter":
            is_pair = len(several) == 2 and isinstance(several[1], int | float)
            return tuple(map(_adapter, [several] if is_pair else several))
        case "codec" | "weights" | "recipe":
            user_path(value)
            return os.fspath(value)
        case "device":
            names = [part.strip() for part in value.split(",")] if isinstance(value, str) else several
            return tuple(dict.fromkeys(map(parse_device, names)))
        case "target":
            names = [part for item in several for part in (item.split(",") if isinstance(item, str) else [item])]
            return () if names == ["none"] else tuple(dict.fromkeys(map(parse_target, names)))
        case "pin":
            if not all(isinstance(pins, Mapping) for pins in several):
                raise Error(f"pin takes a dictionary of sampling settings, or a list of them, not {value!r}.")
            return [check_pins(pins) for pins in several]
        case "quantize" | "only" if value == "none":
            return None
    if name in _CHOICES:
        value = str(value).removeprefix("torch.")
        if value not in _CHOICES[name]:
            raise unknown(name.replace("backend", "back end"), value, _CHOICES[name])
    return value


def _adapter(given: Any) -> tuple[str, float]:
    """An adapter and its weight, from a pair, from `LOCATION:WEIGHT`, or from a location alone."""
    is_pair = isinstance(given, list | tuple) and len(given) == 2
    location, weight = given if is_pair else _split_weight(given)
    user_path(location)
    with suppress(TypeError, ValueError):
        if math.isfinite(float(weight)):
            return os.fspath(location), float(weight)
    raise Error(f"The weight of the adapter {location} must be a number, such as 0.5, not {weight!r}.")


def _split_weight(given: Location) -> tuple[Location, str | float]:
    """A path that exists is taken whole, even if it ends as a weight would."""
    if user_path(given).exists():
        return given, 1.0
    weighted = re.fullmatch(r"(.+):\s*([-+.,\d][-+.,\deE]*)", os.fspath(given))
    return (weighted[1], weighted[2]) if weighted else (given, 1.0)
