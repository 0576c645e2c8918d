"""Which files of a repository make the model: its config, its tokenizer, one set of weights, and any adapters."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from ...artifacts.consistency import is_inside
from ...artifacts.errors import Error
from ...artifacts.paths import user_path
from ..checkpoint import StoredCheckpoint
from ..source import LAION_ASSETS, Source
from . import lora
from .adapters import FILES, Adapter, adapter_file, open_adapter, read_adapter
from .changes import Saved
from .tensors import WeightsFile, listed, usual_file, weight_files

_LAION_BACKBONE = "assets/qwen3/config.json"
_LAION_WEIGHTS = "checkpoints/HVS-Small-2026-10-12/model_bf16.pt"
_LAION_BASE = "base"  # the folder in which their adapter's repository carries its model
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)


def open_stored(name: str, weights: str | None, given: Sequence[tuple[str, float]]) -> StoredCheckpoint:
    """`name` may be an adapter alone, which stands for its base with it merged in."""
    source = Source(name)
    adapters = [open_adapter(location, weight) for location, weight in given]
    places = {adapter.place for adapter in adapters}
    if (source.has(lora.CONFIG) or adapter_file(source)) and not _has_model(source, weights):
        own = read_adapter(source, None, 1.0)
        adapters = adapters if own.place in places else [own, *adapters]
        source = _base_of(own)
    beside = adapter_file(source)
    if beside and weights is None and source.place(beside) not in places:
        raise Error(
            f"{source.name} has an adapter, {beside}, beside full weights, which may or may not hold it already. "
            f"To merge it in, add --adapter {source.name}. To take the weights as they are, add --weights "
            f"{usual_file(source) or 'FILE'}."
        )
    notes: list[str] = []
    chosen = None if weights is None else _named_weights(source, weights)
    if _is_laion(source):
        chosen = chosen or _laion_weights(source)
        config = source.json(f"{LAION_ASSETS}/config.json") | {"qwen3_config": source.json(_LAION_BACKBONE)}
        source = source.borrowing(source.within(LAION_ASSETS), _TEXT_FILES)
    else:
        config = _config(source)
    for adapter in adapters:
        if adapter.has_folder:
            source = _with_text_files_of(adapter, source, notes)
    config = _resized(config, adapters)
    return StoredCheckpoint(source, config=config, weights=chosen, adapters=adapters, notes=notes)


def _is_laion(source: Source) -> bool:
    return not source.has("config.json") and source.has(f"{LAION_ASSETS}/config.json")


def _has_model(source: Source, weights: str | None) -> bool:
    """A trainer may save config.json with an adapter, so that alone does not tell."""
    if usual_file(source) or _is_laion(source):
        return True
    return weights is not None and source.has("config.json") and _own_weights(source, weights) is not None


def _config(source: Source) -> dict[str, Any]:
    if not source.has("config.json"):
        paths = map(PurePosixPath, source.files())
        folders = [f"{source.name}/{path.parent}" for path in paths if path.name in ("config.json", lora.CONFIG)]
        if folders:
            raise Error(f"{source.name} has no config.json, but its folders do. Give one of them: {listed(folders)}.")
    return source.json("config.json")


def _base_of(adapter: Adapter) -> Source:
    cure = f"Give the base as the model, and add --adapter {adapter.name}."
    if adapter.is_laion and _is_laion(carried := adapter.source.within(_LAION_BASE)):
        return carried
    base = adapter.config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise Error(f"{adapter.name} is an adapter that does not name its base. {cure}")
    revision = adapter.config.get("revision")
    try:
        source = Source(f"{base}@{revision}" if revision and not user_path(base).is_dir() else base)
    except Error as error:
        raise type(error)(f"{adapter.name} is an adapter, and its base cannot be opened. {cure} ({error})") from error
    if adapter_file(source) and not _has_model(source, None):
        raise Error(f"{adapter.name} is an adapter, and so is the base that it names, {base}. {cure}")
    return source


def _own_weights(source: Source, name: str) -> str | None:
    """The file that `name` stands for, if it is a file or a folder of the repository."""
    inside = str(PurePosixPath(name))
    if not is_inside(inside):
        return None
    if source.has(inside):
        return inside
    file = usual_file(source.within(inside))
    return file and f"{inside}/{file}"


def _named_weights(source: Source, name: str) -> WeightsFile:
    """A file or a folder, of the repository or of this machine. Where both have one, `./` means this machine's."""
    own = _own_weights(source, name)
    local = _local_weights(name)
    if own and (local is None or local.source.place(local.file) == source.place(own)):
        return WeightsFile(source, own, own)
    if own and not name.startswith("./"):
        raise Error(
            f"--weights {name} is both in {source.name} and in the working folder. For the one here, write ./{name}. "
            "For the model's, give its whole path, or work from another folder."
        )
    if local:
        return local
    files = weight_files(source)
    within = [file for file in files if PurePosixPath(file).is_relative_to(name)]
    cure = f"Choose from: {listed(within or files)}." if files else "Give a file of tensors."
    raise Error(f"--weights {name} is no file of weights, in {source.name} or on this machine. {cure}")


def _local_weights(name: str) -> WeightsFile | None:
    path = user_path(name)
    if path.is_file():
        return WeightsFile(Source(os.fspath(path.parent)), path.name, path.name)
    if path.is_dir() and (file := usual_file(folder := Source(name))):
        return WeightsFile(folder, file, f"{folder.label}/{file}")
    return None


def _laion_weights(source: Source) -> WeightsFile:
    if source.has(_LAION_WEIGHTS):
        return WeightsFile(source, _LAION_WEIGHTS, _LAION_WEIGHTS)
    files = [file for file in weight_files(source) if PurePosixPath(file).name not in FILES]
    models = [file for file in files if PurePosixPath(file).name.startswith("model")]
    if len(models) != 1:
        cure = f"Choose with --weights from: {listed(files)}." if files else "Fetch its checkpoints/ too."
        raise Error(f"{source.name} has {'several sets of' if files else 'no'} weights. {cure}")
    return WeightsFile(source, models[0], models[0])


def _with_text_files_of(adapter: Adapter, source: Source, notes: list[str]) -> Source:
    """A tokenizer, a template or generation settings that were saved with an adapter are those that it knows."""
    theirs = adapter.source
    files = [
        file
        for file in _TEXT_FILES
        if theirs.has(file) and not (source.has(file) and source.read(file) == theirs.read(file))
    ]
    if not files:
        return source
    notes.append(f"Taking {', '.join(files)} from the adapter {adapter.name}")
    if "tokenizer_config.json" in files and "chat_template" in theirs.json("tokenizer_config.json"):
        files.append("chat_template.jinja")  # or the base's file would come before that template
    return source.borrowing(theirs, files)


def _resized(config: dict[str, Any], adapters: Sequence[Adapter]) -> dict[str, Any]:
    """An adapter that adds tokens saves its larger table, and no config."""
    saved = (change for adapter in adapters for change in adapter.changes if isinstance(change, Saved))
    tables = (change.tensor for change in saved if change.target.endswith(("embed_tokens.weight", "wte.weight")))
    table = next((table for table in tables if len(table.shape) == 2), None)
    parts = {key: part for key, part in config.items() if isinstance(part, dict) and "vocab_size" in part}
    sizes = {str(part["vocab_size"]) for part in (config, *parts.values()) if "vocab_size" in part}
    if table is None or len(sizes) != 1:
        return config
    size = {"vocab_size": table.shape[0]}
    return config | {key: part | size for key, part in parts.items()} | (size if "vocab_size" in config else {})
