"""The frame part of a model whose backbone draws a frame's first code, and whose small *predictor* draws the others."""

from collections.abc import Iterable, Iterator, Mapping

import torch.nn.functional as F
from torch import Tensor

from ..artifacts import controls
from ..artifacts.errors import Error
from ..artifacts.manifest import Channel
from . import frames
from .checkpoint import Checkpoint
from .draft import Draft
from .stacks import Stack

Defaults = dict[str, int | float | list[int]]


def add_channels(
    draft: Draft,
    predictor: Stack,
    width: int,
    projection: Mapping[str, Tensor],
    codebooks: Iterable[tuple[Tensor, Tensor]],
    largest: int,
) -> tuple[Channel, ...]:
    """The predictor reads the backbone's hidden state of `width`, and then each code's embedding as it is drawn.

    All go through `projection`, a matrix `down` with any bias, if there is one. Each codebook is its head, and its
    table [ids, width]. `largest` is the largest id of any.
    """
    entry = [frames.adapter(draft, "local.adapter", projection, width)] if projection else []
    draws = _draws(draft, {name: tensor.float() for name, tensor in projection.items()}, codebooks)
    return frames.add_channels(draft, predictor, entry, draws, largest, decides=False, backbone_width=width)


def _draws(
    draft: Draft, projection: Mapping[str, Tensor], codebooks: Iterable[tuple[Tensor, Tensor]]
) -> Iterator[frames.Draw]:
    for index, (head, table) in enumerate(codebooks):
        feedback = F.linear(table.float(), projection["down"], projection.get("down_bias")) if projection else table
        names = draft.add_weights(f"channel.{index}", {"head": head, "feedback": feedback}, draft.dtype)
        yield frames.Draw({"head": names["head"]}, len(head), names["feedback"])


def sampling_defaults(checkpoint: Checkpoint, usual: Defaults, prefix: str, switch: str) -> Defaults:
    """`usual`, with the sampling that generation_config.json sets.

    There the predictor's settings start with `prefix`, and `switch` says whether it samples.
    """
    stored = checkpoint.source.json("generation_config.json", optional=True) if checkpoint.source else {}
    keys = {name: name for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    keys |= {name: name.replace("predictor_", prefix) for name in controls.PREDICTOR_SETTINGS}
    defaults = usual | {name: usual[name.removeprefix("predictor_")] for name in controls.PREDICTOR_SETTINGS}
    for name, key in keys.items():
        if stored.get(key) is not None:
            try:
                controls.check_setting(name, stored[key])
            except Error as error:
                raise Error(f"Correct {key} in generation_config.json of {checkpoint.name}: {error}") from error
            defaults[name] = stored[key]
    for name, key in (("temperature", "do_sample"), ("predictor_temperature", switch)):
        if stored.get(key) is False:
            defaults[name] = 0
    return defaults
