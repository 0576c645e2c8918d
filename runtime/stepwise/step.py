"""One step of a batch: the backbone, then a draw for each channel. On a GPU this is the frame's one graph."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...artifacts.manifest import Pins
from ..execution.executor import Executor
from ..execution.graphs import Graphs
from ..execution.state import State
from ..execution.transfers import upload
from .slots import Slots

Backbone = Callable[..., dict[str, Tensor]]  # the routine, for one bucket


class Trace(NamedTuple):
    """What a step computed on its way, for verification."""

    hidden: Tensor  # [batch, width]
    logits: list[Tensor]  # [batch, size] for each channel that ran, before guidance
    controls: Tensor  # [channels, batch, COLUMNS]
    pairs: Tensor  # [batch, 2]


class Step:
    """Advances the slots in `self.batch` by one row each. With no backbone, it draws from the slots' `hidden`."""

    def __init__(
        self,
        executor: Executor,
        graphs: Graphs,
        state: State,
        slots: Slots,
        size: int,
        pins: Pins,
        backbone: Backbone | None,
    ) -> None:
        decoder = executor.plan.decoder
        device = executor.device
        self._seating = torch.zeros(3 * size, dtype=torch.int64, device=device)  # so that one copy fills both
        self.pairs = self._seating[: 2 * size].view(size, 2)
        self.batch = self._seating[2 * size :]
        self._graphs = graphs
        self._slots = slots
        self._seated = [(0, 0, 0)] * size
        self._backbone = backbone
        self._span = torch.empty(max(decoder.context, len(decoder.channels)), dtype=torch.uint8, device=device)
        self._unused = torch.full_like(self.batch, slots.rule.unused_code)
        self._channels = [
            partial(
                executor.routine(channel.routine, state, size, pins),
                slots=self.batch,
                pairs=self.pairs,
                positions=torch.full_like(self.batch, channel.position),
                span=self._span[: channel.position + 1],
                seen=seen,
            )
            for channel, seen in zip(decoder.channels, slots.seen, strict=True)
        ]

    def seat(self, requests: Iterable[Sequence[int]]) -> None:
        """Fill the batch with each request's slot, or with its conditional and neutral slots."""
        rows: list[tuple[int, int, int]] = []
        for slots in requests:
            rows += [(slot, len(rows), len(rows) + len(slots) - 1) for slot in slots]
        # Spare rows repeat the last, and touch no other slot. They compute and store the same values, or a kernel
        # skips them; either way they draw from the last row's logits, and so record the same codes.
        rows += [rows[-1]] * (len(self.batch) - len(rows))
        if rows != self._seated:
            self._seated = []  # until the copy is made, since an interrupt may come before
            table = np.array(rows, np.int64)
            upload(np.append(table[:, 1:], table[:, 0]), self._seating)
            self._seated = rows

    def __call__(self, span: int, depth: int, known: Callable[[Tensor], Tensor] | None = None) -> Trace:
        """`span` reaches past every position in the batch. Channels from `depth` on give the unused code.

        `known` gives the slots' hidden states in place of the backbone, if their rows have been through it.
        """
        rows, positions = self._slots.gather(self.batch)
        prepared = self._graphs.beside(partial(self._prepare, positions))
        hidden = self.hidden(rows, positions, span) if known is None else known(self.batch)
        controls = prepared()
        codes, logits = self.draw(hidden, controls, depth)
        self._slots.record(self.batch, positions, codes)
        return Trace(hidden, logits, controls, self.pairs)

    def hidden(self, rows: Tensor, positions: Tensor, span: int) -> Tensor:
        if self._backbone is None:
            return self._slots.hidden.index_select(0, self.batch)
        return self._backbone(rows=rows, slots=self.batch, positions=positions, span=self._span[:span])["x"]

    def draw(self, hidden: Tensor, controls: Tensor, depth: int) -> tuple[Tensor, list[Tensor]]:
        """The codebook loop: hidden states to codes [batch, channels]. A text model has one channel."""
        codes = []
        logits = []
        fed = {"x": hidden}
        for channel, own in zip(self._channels[:depth], controls, strict=False):
            values = channel(controls=own, hidden=hidden, **fed)
            fed = {name: values[name] for name in ("x", "projected") if name in values}
            codes.append(values["code"])
            logits.append(values["logits"])
        codes += [self._unused] * (len(self._channels) - depth)
        return torch.stack(codes, dim=1), logits

    def _prepare(self, positions: Tensor) -> Tensor:
        """The bookkeeping that the backbone need not wait for. Returns the draws' controls."""
        self._slots.move_on(self.batch, positions)
        return self._slots.controls_at(self.batch, positions)
