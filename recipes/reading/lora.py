"""The two forms of a LoRA adapter, PEFT's and LAION's, read into changes. Whatever else they hold is refused."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from ...artifacts.errors import Error
from .changes import Change, LowRank, Saved, Shift
from .tensors import Stored, listed, unwrapped

CONFIG = "adapter_config.json"
_LAION_FORMAT = "humaneness-moss-attention-lora-v1"
_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Scale = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Config = TypeVar("_Config")
# Settings that say what was trained and how, which the tensors show or which no longer matters.
_DESCRIPTIVE = frozenset(
    {
        "auto_mapping", "base_model_name_or_path", "bias", "enable_lora", "ensure_weight_tying", "eva_config",
        "exclude_modules", "inference_mode", "layers_pattern", "layers_to_transform", "lora_bias", "lora_dropout",
        "megatron_core", "merge_weights", "peft_type", "peft_version", "qalora_group_size", "revision",
        "runtime_config", "target_modules", "task_type",
    }
)  # fmt: skip
_BASE_KEEPING = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")  # of init_lora_weights
# A state dict that did not pass through `save_pretrained` still has the adapter's name, such as `default`.
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.\w+?)??(?:\.(weight|bias))?")
_OWN_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_BASE_COPY = re.compile(r"\.(base_layer|original_module)(?=\.)")
_OTHER_METHOD = re.compile(r"lora_|token_adapter|trainable_tokens")
_SCALING = re.compile("alpha|scal|rslora", re.IGNORECASE)
_MERGE_IT = "Merge it with peft's merge_and_unload(), and give the result as the model."


class _Peft(msgspec.Struct):
    r: _Rank = 8
    lora_alpha: _Scale = 8
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Scale] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    modules_to_save: list[str] | None = None
    init_lora_weights: bool | str | None = True


class _Laion(msgspec.Struct):
    format: str = _LAION_FORMAT
    rank: _Rank | None = None
    alpha: _Scale | None = None
    residual_scale: _Scale | None = None


def is_laion(config: Mapping[str, Any], tensors: Mapping[str, Stored]) -> bool:
    return "peft_type" not in config and any(name.endswith((".a", ".b")) for name in tensors)


def laion_changes(name: str, config: Mapping[str, Any], tensors: Mapping[str, Stored]) -> list[Change]:
    """Each adapted module has an `a` [rank, in] and a `b` [out, rank]."""
    settings = _read(name, config, _Laion)
    if settings.format != _LAION_FORMAT:
        raise Error(f"The adapter {name} has the format {settings.format!r}. Of LAION's, {_LAION_FORMAT} is read.")
    others = [key for key in config if _SCALING.search(key) and key not in _Laion.__struct_fields__]
    if others and settings.residual_scale is None:
        raise Error(f"{CONFIG} of {name} sets {listed(others)}, which LAION's does not. Give its residual_scale.")
    modules: dict[str, dict[str, Stored]] = {}
    for key, stored in tensors.items():
        module, _, part = unwrapped(key).rpartition(".")
        modules.setdefault(module, {})[part] = stored
    changes: list[Change] = []
    for module, parts in modules.items():
        down, up = _factors(name, parts, "a", "b", settings.rank)
        changes.append(LowRank(f"{module}.weight", down, up, _laion_scale(name, settings, down.shape[0])))
    return changes


def _laion_scale(name: str, settings: _Laion, rank: int) -> float:
    if settings.alpha is None or not rank:
        return 1.0 if settings.residual_scale is None else settings.residual_scale
    if settings.residual_scale not in (None, settings.alpha / rank):
        raise Error(f"In {CONFIG} of {name}, residual_scale is not alpha / rank. Keep the one that it was trained by.")
    return settings.alpha / rank


def peft_changes(name: str, config: Mapping[str, Any], tensors: Mapping[str, Stored]) -> list[Change]:
    settings = _peft_settings(name, config)
    modules: dict[str, dict[str, Stored]] = {}
    saved: dict[tuple[str, bool], Change] = {}
    for key, stored in tensors.items():
        short = unwrapped(key)
        factor = _FACTOR.fullmatch(short)
        if factor:
            module, part, kind = factor.groups()
            parts = modules.setdefault(module, {})
            if parts.setdefault(f"{part}.bias" if kind == "bias" else part, stored) is not stored:
                raise Error(f"{name} holds several adapters for {module}. Save each with save_pretrained().")
        elif _OTHER_METHOD.search(short):
            raise Error(f"The adapter {name} has the tensor {key}, which is no part of plain LoRA. {_MERGE_IT}")
        else:
            change = _saved(short, stored, settings)
            saved[change.target, change.own] = change
    factored = (change for module, parts in modules.items() for change in _factored(name, module, parts, settings))
    return [*saved.values(), *factored]


def _peft_settings(name: str, config: Mapping[str, Any]) -> _Peft:
    if not config:
        raise Error(f"The adapter {name} has no {CONFIG}, which gives its scale. Give the folder that PEFT saved.")
    kind = config.get("peft_type")
    if kind != "LORA":
        raise Error(f"The adapter {name} has the peft_type {kind!r}, and only LORA can be merged here. {_MERGE_IT}")
    settings = _read(name, config, _Peft)
    if settings.init_lora_weights not in _BASE_KEEPING:
        raise Error(
            f"The adapter {name} has init_lora_weights {settings.init_lora_weights!r}, so it was trained on a changed "
            f"copy of its base. {_MERGE_IT}"
        )
    others = [key for key, value in config.items() if value and key not in {*_DESCRIPTIVE, *_Peft.__struct_fields__}]
    if others:
        raise Error(f"The adapter {name} sets {listed(others)} in {CONFIG}, which plain LoRA does not. {_MERGE_IT}")
    return settings


def _read(name: str, config: Mapping[str, Any], kind: type[_Config]) -> _Config:
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        raise Error(f"{CONFIG} of {name} needs correcting: {error}.") from error


def _saved(key: str, stored: Stored, settings: _Peft) -> Saved:
    """A module of `modules_to_save`, a trained bias, or a table that PEFT saves along with them."""
    target = _BASE_COPY.sub("", _OWN_COPY.sub("", key))
    in_own_module = any(f"{module}." in key for module in settings.modules_to_save or ())
    return Saved(target, stored, bool(_OWN_COPY.search(key)) or (in_own_module and not _BASE_COPY.search(key)))


def _factored(name: str, module: str, parts: dict[str, Stored], settings: _Peft) -> Iterator[Change]:
    spellings = (module, _FACTOR.sub(r"\1", next(iter(parts.values())).name).removeprefix("base_model.model."))
    rank = int(_by_pattern(name, settings.rank_pattern, spellings, settings.r))
    alpha = _by_pattern(name, settings.alpha_pattern, spellings, settings.lora_alpha)
    scale = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
    magnitude = parts.pop("magnitude_vector", None)
    bias = parts.pop("B.bias", None)
    embeds = "embedding_A" in parts
    prefix = "embedding_" if embeds else ""
    down, up = _factors(name, parts, f"{prefix}A", f"{prefix}B", rank)
    if (magnitude and magnitude.shape) != (up.shape[:1] if settings.use_dora else None):
        raise Error(
            f"{module}.lora_magnitude_vector of the adapter {name} does not agree with use_dora in {CONFIG}. "
            "Give the two files as PEFT saved them."
        )
    yield LowRank(f"{module}.weight", down, up, scale, magnitude, embeds or settings.fan_in_fan_out)
    if bias:
        yield Shift(f"{module}.bias", bias, scale)


def _by_pattern(name: str, patterns: Mapping[str, float] | None, spellings: Sequence[str], default: float) -> float:
    """The value of the first pattern that matches the end of a module's name, from a dot on, wrapped or not."""
    try:
        for key, value in (patterns or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({key})", module) for module in spellings):
                return value
    except re.error as error:
        raise Error(f"{CONFIG} of {name} has a pattern that is no regular expression ({error}). Correct it.") from error
    return default


def _factors(
    name: str, parts: Mapping[str, Stored], first: str, second: str, rank: int | None
) -> tuple[Stored, Stored]:
    """A module's two matrices, [rank, in] and [out, rank]."""
    if parts.keys() != {first, second}:
        found = listed(stored.name for stored in parts.values()) or "a module with no factors"
        raise Error(f"The adapter {name} has {found}, where two factors belong. Give a complete LoRA adapter.")
    down = parts[first]
    up = parts[second]
    if len(down.shape) != 2 or len(up.shape) != 2:
        raise Error(f"The tensor {down.name} of the adapter {name} is no matrix: {list(down.shape)}. {_MERGE_IT}")
    if down.shape[0] != up.shape[1] or rank not in (None, down.shape[0]):
        raise Error(
            f"{down.name} and {up.name} of the adapter {name} have the ranks {down.shape[0]} and {up.shape[1]}"
            f"{f', and {CONFIG} says {rank}' if rank else ''}. Give the files that were saved together."
        )
    return down, up
