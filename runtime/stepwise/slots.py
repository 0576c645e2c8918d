"""Per-request state, in fixed slots on the device, so that requests come and go while a graph stays valid."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...artifacts import controls as layout
from ...artifacts.manifest import Decoder
from ..execution.transfers import upload
from .conditions import Condition
from .rule import StepRule
from .tapes import OpenTape


@dataclass(frozen=True)
class Request:
    """One run of the decoder. All tensors are on the host."""

    rows: Tensor  # int64 [prompt rows, columns]
    controls: Tensor  # float32 [channels, COLUMNS]
    draws: Tensor  # float32 [most steps, channels]
    depth: int  # channels that matter; the draws of the rest are forced to the unused code
    stop_ids: frozenset[int]
    variants: frozenset[int]  # the bundle's sampling variants that give what it asks for
    neutral: Tensor | None = None  # the prompt rows of guidance's second branch
    stop_channels: int = 1  # each of so many first channels must draw a stop id
    min_steps: int = 0  # before which nothing ends it
    tape: Tensor | OpenTape | None = None  # int64 [steps, taped columns]
    condition: Condition | None = None

    @property
    def branches(self) -> list[Tensor]:
        """The prompts that each take a slot and a row of the batch."""
        return [self.rows] if self.neutral is None else [self.rows, self.neutral]

    def key(self, rows: Tensor) -> bytes:
        """Equal for prompt rows, of this request and of others, that leave equal state."""
        return rows.numpy().tobytes() + (self.condition.key if self.condition else b"")

    def stops(self, step: int, codes: list[int]) -> bool:
        """Whether these draws end the run."""
        return step >= self.min_steps and self.stop_ids.issuperset(codes[: self.stop_channels])

    def forcing(self, codes: Tensor) -> "Request":
        """Teacher forcing: this request, drawing `codes` [steps, channels] whatever its logits say."""
        return replace(self, draws=layout.forced(codes).float(), min_steps=0)


class Slots:
    """A step reads a slot's `rows` at its `positions`, and leaves what it drew in `output` at that position."""

    def __init__(self, decoder: Decoder, count: int, device: torch.device) -> None:
        channels = len(decoder.channels)
        context = decoder.context
        columns = layout.COLUMNS + decoder.ranks
        self._decoder = decoder
        self.rule = StepRule(decoder)
        self.rows = torch.zeros((count, len(decoder.columns)), dtype=torch.int64, device=device)
        self.positions = torch.zeros(count, dtype=torch.int64, device=device)
        self.controls = torch.zeros((channels, count, columns), dtype=torch.float32, device=device)
        self.draws = torch.zeros((count, context, channels), dtype=torch.float32, device=device)
        self.seen = torch.zeros((channels, count, decoder.seen_width), dtype=torch.uint8, device=device)
        self.output = torch.zeros((count, context, channels), dtype=torch.int64, device=device)
        self.codes = self.output.view(-1, channels)[:, self.rule.first_code :]  # a row for each slot and position
        self.hidden = torch.zeros((count, decoder.width), dtype=torch.float32, device=device)  # with no backbone
        self._tape = torch.zeros((count, context, len(self.rule.taped)), dtype=torch.int64, device=device)
        self._first_stop = torch.zeros(count, dtype=torch.int64, device=device)  # the position from which it may stop
        self._channels = torch.arange(channels).to(device)
        self._generated = torch.tensor(layout.GENERATED, dtype=torch.uint8, device=device)
        ids = partial(torch.tensor, dtype=torch.int64, device=device)
        self._drawn_places = ids(list(self.rule.drawn))
        self._taped_places = ids(list(self.rule.taped))
        self._constant_places = ids(list(self.rule.constant))
        self._constants = ids(list(self.rule.constant.values()))

    def fill(self, slot: int, request: Request, rows: Tensor) -> None:
        """Start a branch at the last of its prompt `rows`. The earlier ones are prefill's business."""
        start = len(rows) - 1
        upload(rows[-1], self.rows[slot])
        self.positions[slot].fill_(start)
        upload(request.controls, self.controls[:, slot])
        upload(request.draws, self.draws[slot, start : start + len(request.draws)])
        if self._decoder.penalise_prompt:
            seen = torch.zeros(self.seen[:, slot].shape, dtype=torch.uint8)
            self.rule.mark_prompt(seen, request.rows)
            upload(seen, self.seen[:, slot])
        else:
            self.seen[:, slot].zero_()
        if self.rule.masks_stop:
            self._first_stop[slot].fill_(start + request.min_steps)
        if self.rule.taped:
            tape = torch.tensor(list(self.rule.taped.values())).repeat(len(request.draws), 1)
            if isinstance(request.tape, Tensor):
                tape[: len(request.tape)] = request.tape[: len(tape)]
            upload(tape, self._tape[slot, start : start + len(tape)])

    def extend_tape(self, slot: int, position: int, entries: list[list[int]], *, awaited: bool) -> None:
        """Write entries from the step at `position` on. If the first is `awaited`, that step's row was made without."""
        tape = self._tape[slot, position : position + len(entries)]
        upload(torch.tensor(entries[: len(tape)], dtype=torch.int64), tape)
        for index, place in enumerate(self.rule.taped if awaited else ()):
            self.rows[slot, place].copy_(tape[0, index])

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of a batch's rows [batch, columns] and positions [batch]."""
        return self.rows.index_select(0, slots), self.positions.index_select(0, slots)

    def controls_at(self, slots: Tensor, positions: Tensor) -> Tensor:
        """A batch's controls [channels, batch, COLUMNS]."""
        controls = self.controls.index_select(1, slots)
        controls[:, :, layout.DRAW] = self.draws[slots, positions].T
        if self.rule.masks_stop:  # it is the last valid id
            controls[0, :, layout.LIMIT] -= (positions < self._first_stop.index_select(0, slots)).float()
        return controls

    def move_on(self, slots: Tensor, positions: Tensor) -> None:
        """What need not wait for a step's codes: the next positions, and the next rows' other columns."""
        self.positions.index_put_((slots,), positions + 1)
        if self.rule.constant:
            self.rows.index_put_((slots[:, None], self._constant_places), self._constants)
        if self.rule.taped:
            self.rows.index_put_((slots[:, None], self._taped_places), self._tape[slots, positions])

    def latest(self, slots: Tensor, steps: int) -> Tensor:
        """What some slots drew in their last steps, as [slots, steps, channels]."""
        positions = self.positions[slots[:, None]] + torch.arange(-steps, 0, device=slots.device)
        return self.output[slots[:, None], positions]

    def record(self, slots: Tensor, positions: Tensor, codes: Tensor) -> None:
        """Keep a step's `codes` [batch, channels], and put them in the next rows.

        A failed draw's -1 indexes the end of whatever it meets, which is harmless: its request ends at the next poll.
        """
        self.output.index_put_((slots, positions), codes)
        self.seen.index_put_((self._channels, slots[:, None], codes), self._generated)
        self.rows.index_put_((slots[:, None], self._drawn_places), self.rule.fed_back(codes))
