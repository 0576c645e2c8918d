"""Which recipe builds which model type."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..artifacts.errors import Error, unknown
from ..artifacts.manifest import Plan
from . import moss_codec, moss_local, moss_local_v15, moss_nano, text
from .checkpoint import Checkpoint
from .draft import Draft, Options
from .released import open_checkpoint

RECIPES: dict[str, Callable[[Checkpoint, Draft], Plan]] = {
    "llama": text.recipe,
    "moss_tts_delay": moss_local.recipe,
    "moss_tts_local": moss_local_v15.recipe,
    "moss_tts_nano": moss_nano.recipe,
    "qwen3": text.recipe,
}


@dataclass(frozen=True)
class Prepared:
    """All of a bundle but its compiled code."""

    source: str
    plan: Plan
    weights: dict[str, Tensor]
    files: dict[str, bytes]
    batches: tuple[int, ...]


def prepare(model: str, options: Options, *, random_weights: bool = False) -> Prepared:
    checkpoint = open_checkpoint(model, random_weights=random_weights)
    model_type = checkpoint.config.get("model_type")
    if model_type in moss_codec.MODEL_TYPES:
        raise Error(f"{model} is a codec. Build a speech model, and give this one with --codec.")
    if not isinstance(model_type, str) or model_type not in RECIPES:
        raise unknown("model type", model_type, RECIPES)
    draft = Draft(options)
    plan = RECIPES[model_type](checkpoint, draft)
    return Prepared(checkpoint.label, plan, draft.weights, draft.files, draft.batches)
