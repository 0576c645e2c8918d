"""Lines that tell the user which of a checkpoint's files and tensors played no part in the build."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from ..source import Source
from .adapters import Adapter
from .tensors import WeightsFile, listed, weight_files


def leaving_out(tensors: Sequence[str], owner: str | None = None) -> str:
    patterns = dict.fromkeys(re.sub(r"\.\d+\..*", ".*", name) for name in tensors)  # one for all numbered layers
    count = f"{len(tensors)} {'tensors' if tensors[1:] else 'tensor'}"
    whose = f" of {owner} that this model has no use for" if owner else ""
    return f"Leaving out {count}{whose}: {', '.join(patterns)}"


def unread_files(
    source: Source, config: Mapping[str, Any], weights: WeightsFile, adapters: Sequence[Adapter]
) -> Iterator[str]:
    """Of those that could hold a part of the model: tensors, code, and the config beside weights from elsewhere."""
    others = [adapter.source for adapter in adapters if adapter.has_folder]
    seen = source.opened.union(weights.source.opened, *(adapter.source.opened for adapter in adapters))
    for other in (source, *others):
        files = [file for file in weight_files(other) if other.place(file) not in seen]
        seen |= set(map(other.place, files))
        if files:
            yield f"Not reading these files of {other.name}: {listed(files)}"
    beside_weights = str(PurePosixPath(weights.file).with_name("config.json"))
    for other, file in ((weights.source, beside_weights), *((other, "config.json") for other in others)):
        if other.place(file) not in seen and other.has(file) and other.json(file) != config:
            yield f"Not using {file} of {other.name}, which differs from the model's config"
    code = [file for file in source.files() if re.fullmatch(r"model\w*\.py", file)]
    if code:
        yield f"Not running {listed(code)}. Changes to the model's code count only through --recipe."
