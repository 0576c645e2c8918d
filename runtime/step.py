"""One step of a batch: the backbone, then a draw for each channel. On a GPU this is the frame's one graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from .executor import Executor, State
from .slots import Slots


class Trace(NamedTuple):
    """What a step computed on its way, for verification."""

    hidden: Tensor  # [batch, width]
    logits: list[Tensor]  # [batch, size] for each channel that ran
    controls: Tensor  # [channels, batch, COLUMNS]


class Step:
    """Advances the slots named in `self.batch` by one row each."""

    def __init__(self, executor: Executor, state: State, slots: Slots, size: int) -> None:
        decoder, device = executor.plan.decoder, executor.device
        self.batch = torch.zeros(size, dtype=torch.int64, device=device)
        self._slots = slots
        self._backbone = executor.routine("backbone", state, size)
        self._channels = [executor.routine(channel.routine, state, size) for channel in decoder.channels]
        self._depths = [torch.full_like(self.batch, depth) for depth in range(len(self._channels))]
        self._pad = torch.full_like(self.batch, decoder.frames.pad_code if decoder.frames else 0)
        self._span = torch.empty(max(decoder.context, len(self._channels)), dtype=torch.uint8, device=device)

    def __call__(self, span: int, depth: int) -> Trace:
        """`span` reaches past every position in the batch. Channels from `depth` on give the pad code."""
        rows, positions, controls = self._slots.gather(self.batch)
        hidden = self.backbone(rows, positions, span)
        codes, logits = self.draw(hidden, controls, depth)
        self._slots.record(self.batch, positions, codes)
        return Trace(hidden, logits, controls)

    def backbone(self, rows: Tensor, positions: Tensor, span: int) -> Tensor:
        return self._backbone(rows=rows, slots=self.batch, positions=positions, span=self._span[:span])["x"]

    def draw(self, x: Tensor, controls: Tensor, depth: int) -> tuple[Tensor, list[Tensor]]:
        """The codebook loop: hidden states to codes [batch, channels]. A text model has one channel."""
        codes, logits = [], []
        for index, channel in enumerate(self._channels[:depth]):
            values = channel(
                x=x,
                slots=self.batch,
                positions=self._depths[index],
                span=self._span[: index + 1],
                controls=controls[index],
                seen=self._slots.seen[index],
            )
            x = values["x"]
            codes.append(values["code"])
            logits.append(values["logits"])
        codes += [self._pad] * (len(self._channels) - depth)
        return torch.stack(codes, dim=1), logits
