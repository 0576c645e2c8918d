"""What the stepwise speech families share: how a frame's draws are strung together, and the codec after them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import torch.nn.functional as F
from torch import Tensor, nn

from ..artifacts.errors import Error
from ..artifacts.manifest import BATCH, Call, Channel, Codec, Rows
from .checkpoint import Checkpoint
from .codecs import registry
from .codecs.needs import Needs
from .draft import Draft, floats
from .programs import Adapter
from .stacks import Stack, head

Codebooks = Annotated[int, msgspec.Meta(ge=1, le=256)]
Codes = Annotated[int, msgspec.Meta(ge=1, le=2**16)]
_IN_A_LAYER = re.compile(r"(.+?)\.\d+\.\w+\.")


@dataclass(frozen=True)
class Draw:
    """One channel of a frame."""

    weights: Mapping[str, str | Rows] | nn.Module  # `head`, and any adapter before it; or a module that gives logits
    limit: int  # valid ids
    feedback: str | Rows | None  # the local input that each id leads to; None: the next draw shares this one's step


def add_channels(
    draft: Draft,
    local: Stack,
    entry: Sequence[Call],
    draws: Iterable[Draw],
    largest: int,
    *,
    decides: bool = True,
    backbone_width: int = 0,
) -> tuple[Channel, ...]:
    """The frame part: the hidden state goes through `entry`, then each draw follows a local step on the last one's id.

    If the model `decides`, the first draw is the decision to stop. `largest` is the largest id that a channel can give.
    With a `backbone_width`, the first draw is from the backbone's own state, and only it can have a penalty pinned.
    """
    channels: list[Channel] = []
    calls = [*entry, *local.step()]
    position = 0
    for index, draw in enumerate(draws):
        name = f"channel.{index}"
        module = draw.weights if isinstance(draw.weights, nn.Module) else None
        of_backbone = 0 if index else backbone_width
        weights: dict[str, str | Rows] = {} if of_backbone else dict(local.norm)
        weights |= {} if isinstance(draw.weights, nn.Module) else draw.weights
        if draw.feedback is not None:
            weights["feedback"] = draw.feedback
            table = local.tabulate(draft.weight(draw.feedback))
            if table is not None:
                weights |= draft.add_weights(name, {"feedback_qkv": table}, draft.dtype)
        decision = decides and not index
        if not decision and "head" in weights and "head_scale" not in weights:
            weights |= draft.quantised_head(name, weights["head"])
        kind = "decision.head" if decision else "backbone.head" if of_backbone else "code.head"
        penalised = not (index and backbone_width)
        call = head(
            draft,
            kind,
            local.shape,
            weights,
            largest,
            decision,
            module=module,
            of_backbone=of_backbone,
            penalised=penalised,
        )
        draft.routines[name] = [*calls, call]
        size = int(draft.programs[call.program].results[0].shape[1])
        if size < draw.limit or (decision and size != draw.limit):
            raise Error(f"The {kind} of {name} gives {size} logits, for {draw.limit} choices. Correct the recipe.")
        channels.append(Channel(name, size, draw.limit, position))
        calls = [] if draw.feedback is None else local.step(projected="feedback_qkv" in weights)
        position += draw.feedback is not None
    return tuple(channels)


def adapter(draft: Draft, name: str, tensors: Mapping[str, Tensor], width: int) -> Call:
    return draft.call(name, Adapter(), {"x": floats(BATCH, width)}, draft.add_layer(name, tensors))


def add_backbone(draft: Draft, embed: Call, backbone: Stack) -> None:
    draft.routines["prefill"] = [embed, *backbone.prefill()]
    draft.routines["backbone"] = [embed, *backbone.step(), backbone.finish()]


def codebook_sizes(checkpoint: Checkpoint, sizes: list[int], count: int, pad: int) -> list[int]:
    if len(sizes) != count or max(sizes) != pad:
        raise checkpoint.unsupported("there must be n_vq codebook sizes, the largest equal to the pad code")
    return sizes


def special_ids(checkpoint: Checkpoint, config: object, slot_id: int, vocabulary: int) -> dict[str, int]:
    """The ids that prompts are made of, by the config's own names less `_token_id`."""
    names = ("im_start", "im_end", "audio_start", "audio_end", "audio_user_slot")
    ids = {name: getattr(config, f"{name}_token_id") for name in names} | {"audio_assistant_slot": slot_id}
    if max(ids.values()) >= vocabulary:
        raise checkpoint.unsupported("a special token id lies beyond vocab_size")
    return ids


def with_zeros(table: Tensor, rows: int) -> Tensor:
    """A table lengthened to `rows` with zeros, so that the codes beyond its own add nothing."""
    return F.pad(table, (0, 0, 0, rows - len(table)))


def code_head(checkpoint: Checkpoint, draft: Draft, k: int, name: str, table: Rows, size: int) -> str | Rows:
    """Codebook k's head, `name`: its embedding table less the pad row, unless the checkpoint has one that differs."""
    tied = Rows(table.name, table.start, table.stop - 1)
    if checkpoint.is_copy(name):
        return tied
    rows, width = draft.weight(tied).shape
    stored = with_zeros(checkpoint.take(name, size, width), rows)
    return draft.add_weights(f"code.{k}", {"head": stored}, draft.dtype)["head"]


def finish(checkpoint: Checkpoint, draft: Draft, *skipped: str) -> None:
    """Refuse any tensor that is left but the `skipped` patterns. A frame-only build refuses only the frame part's."""
    left = checkpoint.left_over(*skipped)
    within = within_taken_modules(checkpoint, left)
    if draft.options.only_frame:
        if within:
            raise checkpoint.refusal(within)
    elif left:
        advice = "" if within else "; or keep your own backbone, and build with --only frame"
        raise checkpoint.refusal(left, advice)


def within_taken_modules(checkpoint: Checkpoint, names: Iterable[str]) -> list[str]:
    """Those of the names that lie in a module of which something was taken, and so would change what that computes.

    A module around layers that were all left, as a backbone's are, does not count unless it has taken layers too.
    """
    taken = {module for name in checkpoint.taken() for module in _modules(name)}
    transformers = {stack.rpartition(".")[0] for stack in _stacks(checkpoint.taken())}
    around_others = {module for stack in _stacks(checkpoint.untaken()) - taken for module in _modules(stack)}
    whole = taken - (around_others - transformers)
    return [name for name in names if whole.intersection(_modules(name))]


def _stacks(names: Iterable[str]) -> set[str]:
    """The lists of layers that these tensors are in."""
    return {found[1] for found in map(_IN_A_LAYER.match, names) if found}


def _modules(name: str) -> list[str]:
    """The modules around a tensor or a module."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def add_codec(
    checkpoint: Checkpoint, draft: Draft, own: str | None, codebooks: int, size: int, *, levels_clips: bool = True
) -> Codec | None:
    """The codec that the build names, or else the model's `own`. A frame-only build has none unless it names one."""
    codec = registry.add_codec(checkpoint, draft, own, Needs(codebooks, size))
    return codec and msgspec.structs.replace(codec, levels_clips=levels_clips)
