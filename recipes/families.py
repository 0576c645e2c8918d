"""Which recipe builds which model type: our own, or one that another package registers."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

import torch
from msgspec import structs
from torch import Tensor

from ..artifacts.consistency import recipe_faults
from ..artifacts.errors import Error
from ..artifacts.manifest import Plan
from ..artifacts.plugins import find_plugin, known_names
from . import text
from .checkpoint import Checkpoint, Outline
from .codecs.registry import is_codec
from .draft import Draft, Options
from .models import csm, edgerock, moss_local, moss_local_v15, moss_nano, omnivoice, qwen3_5, qwen3_tts
from .modules.loading import noting_unplaced
from .reading.tensors import listed
from .recipe_file import load_recipe
from .released import open_checkpoint

Recipe = Callable[[Checkpoint, Draft], Plan]
ENTRY_POINTS = "framekiln.recipes"  # each is named after the model type that it builds
RECIPES: dict[str, Recipe] = {
    "csm": csm.recipe,
    "edgerock": edgerock.recipe,
    "llama": text.recipe,
    "moss_tts_delay": moss_local.recipe,
    "moss_tts_local": moss_local_v15.recipe,
    "moss_tts_nano": moss_nano.recipe,
    "omnivoice": omnivoice.recipe,
    "qwen3": text.recipe,
    "qwen3_5": qwen3_5.recipe,
    "qwen3_5_text": qwen3_5.recipe,
    "qwen3_tts": qwen3_tts.recipe,
}


@dataclass(frozen=True)
class Prepared:
    """All of a bundle but its compiled code."""

    source: str
    plan: Plan
    weights: dict[str, Tensor]
    files: dict[str, bytes]
    batches: tuple[int, ...]
    plugin: str | None = None  # the recipe, if it is another package's
    notes: tuple[str, ...] = ()  # for the user: what was merged, and what was passed over


def prepare(model: str, options: Options, *, random_weights: bool = False, outline: bool = False) -> Prepared:
    """An `outline` reads headers and takes no memory. It has the right programs, and weights of the right sizes."""
    checkpoint = open_checkpoint(
        model, random_weights=random_weights, weights=options.weights, adapters=options.adapters
    )
    model_type = checkpoint.config.get("model_type")
    if is_codec(model_type):
        raise Error(f"{model} is a codec. Build a speech model, and give this one with --codec.")
    recipe, plugin = (load_recipe(options.recipe), options.recipe) if options.recipe else _find_recipe(model_type)
    draft = Draft(options)
    checkpoint = Outline(checkpoint) if outline else checkpoint
    with torch.device("meta") if outline else nullcontext(), noting_unplaced() as unplaced:
        plan = recipe(checkpoint, draft)
    fault = next(recipe_faults(plan), None) if isinstance(plan, Plan) else "it is not a Plan"
    if fault:
        raise Error(f"The recipe for {model_type} gave a result that cannot run: {fault}. Report this to its authors.")
    if options.state_dtype and not plan.decoder.recurrent:
        raise Error(f"{model} has no recurrent state and so no use for --state-dtype. Leave it out.")
    for name in draft.superseded - plan.weights_of(plan.routines):
        del draft.weights[name]
    notes = (*checkpoint.account(), *draft.notes)
    if unplaced:
        notes += (
            f"warning: the recipe loads {listed(sorted(unplaced))}, which no module in the bundle reads. Unless it "
            "uses them in another way, the bundle is not your model.",
        )
    plan = structs.replace(
        plan,
        unused=list(dict.fromkeys((*plan.unused, *checkpoint.untaken()))),  # whatever the recipe said of them
        adapters=[adapter.record for adapter in checkpoint.adapters],
        weights_file=checkpoint.weights_file,
    )
    return Prepared(checkpoint.label, plan, draft.weights, draft.files, draft.batches, plugin, notes)


def _find_recipe(model_type: object) -> tuple[Recipe, str | None]:
    """Another package's recipe comes before ours, so that it keeps working if we later take on its model type."""
    plugin = find_plugin(ENTRY_POINTS, model_type, "recipe")
    if plugin:
        return cast("Recipe", plugin.loaded), plugin.origin
    if not isinstance(model_type, str) or model_type not in RECIPES:
        known = known_names(ENTRY_POINTS, RECIPES)  # a name close to this one is another architecture
        raise Error(f"Unknown model type {model_type!r}. There are recipes for {known}, and a package can add more.")
    return RECIPES[model_type], None
