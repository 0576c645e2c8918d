"""Which recipe builds which codec, and where a model's codec is found."""

from collections.abc import Callable
from typing import NamedTuple

from ...artifacts.errors import Error
from ...artifacts.manifest import Codec, CodecKind
from ..checkpoint import Checkpoint, Outline, RandomCheckpoint, StoredCheckpoint
from ..draft import Draft
from ..reading.unread import leaving_out
from ..released import HIGGS_CODEC, open_checkpoint
from . import higgs, mimi, moss, qwen3_tts
from .needs import Needs

_FOLDER = "audio_tokenizer"  # in which a masked model may carry its codec


class CodecRecipe(NamedTuple):
    title: str
    kind: CodecKind
    add: Callable[[Checkpoint, Draft, Needs], Codec]  # adds the routines that this kind has


CODECS = {
    **dict.fromkeys(moss.MODEL_TYPES, CodecRecipe("a MOSS audio tokenizer", "causal", moss.add_codec)),
    mimi.MODEL_TYPE: CodecRecipe("Mimi", "causal", mimi.add_codec),
    qwen3_tts.MODEL_TYPE: CodecRecipe("Qwen3-TTS's 12 Hz tokenizer", "causal", qwen3_tts.add_codec),
    higgs.MODEL_TYPE: CodecRecipe("a Higgs Audio v2 tokenizer", "bidirectional", higgs.add_codec),
}


def is_codec(model_type: object) -> bool:
    return isinstance(model_type, str) and model_type in CODECS


def add_codec(model: Checkpoint, draft: Draft, default: str | Checkpoint | None, needs: Needs) -> Codec | None:
    """Add the codec that the build names; else the one that comes with the model; else its `default`.

    That is a name, or the part of the model's own checkpoint that is its codec. A frame-only build has none unless it
    names one.
    """
    name = draft.options.codec
    if name == "none" or (name is None and draft.options.only_frame):
        return None
    if isinstance(default, Checkpoint) and name == model.name:  # as a manifest names such a codec
        name = None
    codec = _named(model, name, needs) if name else _own(model, default, needs)
    recipe = _recipe(codec, needs)
    if recipe is None:
        titles = dict.fromkeys(recipe.title for recipe in CODECS.values() if recipe.kind == needs.kind)
        raise Error(f"{codec.name} is not {' or '.join(titles)}. Give the model's own codec, or --codec none.")
    read = Outline(codec) if isinstance(model, Outline) else codec
    record = recipe.add(read, draft, needs)
    if codec is not default:  # the model's own account covers a part of its checkpoint
        draft.notes += _account(read, model)
    return record


def _account(codec: Checkpoint, model: Checkpoint) -> list[str]:
    """What was passed over in the codec's checkpoint. The model's account has the files in its own folders."""
    is_carried = codec.source and model.source and codec.source.is_from(model.source)
    notes = [] if is_carried else codec.account()
    skipped = codec.untaken()
    return [*notes, leaving_out(skipped, codec.name)] if skipped else notes


def _recipe(codec: Checkpoint, needs: Needs) -> CodecRecipe | None:
    recipe = CODECS.get(str(codec.config.get("model_type")))
    return recipe if recipe and recipe.kind == needs.kind else None


def _named(model: Checkpoint, name: str, needs: Needs) -> Checkpoint:
    """A manifest names a codec that came in a model's folder by that model, so such a name must open it."""
    named = open_checkpoint(name, random_weights=model.source is None)
    return _carried_by(named, needs) or named


def _own(model: Checkpoint, default: str | Checkpoint | None, needs: Needs) -> Checkpoint:
    carried = _carried_by(model, needs)
    if carried:
        return carried
    if isinstance(default, Checkpoint):
        return default
    if default is None:
        raise Error(f"{model.name} does not name its codec. Give --codec MODEL, or --codec none for codes only.")
    if model.source is None and default == HIGGS_CODEC:  # its config has the codebooks of whichever model it is for
        return RandomCheckpoint(default, {"model_type": higgs.MODEL_TYPE, "codebook_size": needs.codebook_size})
    return open_checkpoint(default, random_weights=model.source is None)


def _carried_by(checkpoint: Checkpoint, needs: Needs) -> Checkpoint | None:
    name = needs.folder or (_FOLDER if needs.kind == "bidirectional" else None)
    if checkpoint.source is None or name is None:
        return None
    folder = checkpoint.source.within(name)
    return StoredCheckpoint(folder) if folder.find("config.json") else None
