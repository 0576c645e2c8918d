"""Prompt rows through the backbone, into their slots' caches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...artifacts.manifest import Plan, StateSpec
from ..execution.executor import Executor
from ..execution.graphs import Graphs, buckets
from ..execution.state import State
from ..execution.transfers import upload
from .conditions import Conditions

TILE = 16  # rows of a sequence, where prompts are packed
_BUCKET_STEP = 4  # tiles


class Part(NamedTuple):
    """Rows [count, columns] on the host, which continue a slot's prompt at the position `start`."""

    slot: int
    start: int
    rows: Tensor


class LastRows:
    """What the layers made of each slot's last prompt row, so that a first step need not run them again."""

    def __init__(self, executor: Executor, state: State) -> None:
        plan = executor.plan
        self.outputs = state.allocate((state.slots, plan.decoder.width), torch.float32).zero_()
        self._finish = executor.routine("backbone", state, start=len(plan.routines["prefill"]))

    def hidden(self, slots: Tensor) -> Tensor:
        """The hidden state [1, width] of one slot."""
        return self._finish(x=self.outputs.index_select(0, slots))["x"]


class Prefill:
    """A call takes up to `room` rows.

    Where the programs allow it, a call *packs* parts of several prompts, as tiles that are each a sequence of their
    own, and replays the graph of the next bucket. A part's last tile is padded: that writes entries beyond the part,
    which its next part or its steps overwrite before anything reads them. What the layers make of a part's last row
    stays in `last_rows`. Otherwise a call takes one part.
    """

    def __init__(self, executor: Executor, state: State, graphs: Graphs, chunk: int, conditions: Conditions) -> None:
        plan = executor.plan
        self._device = executor.device
        alike: dict[StateSpec, list[str]] = defaultdict(list)
        for name, spec in plan.state_of("prefill").items():
            alike[spec].append(name)
        self.stacks = {spec: state.stack(names) for spec, names in alike.items()}  # each [layers, slots, ...]
        self._routine = partial(executor.routine("prefill", state), **conditions.tensors)
        programs = (plan.programs[call.program] for call in plan.routines["prefill"])
        self.room = min(chunk, *(program.dimensions["count"].most for program in programs))
        tiles = min(self.room // TILE, executor.most_sequences("prefill"))
        self.packs = tiles > 1 and plan.decoder.context % TILE == 0 and not plan.decoder.recurrent
        self.last_rows = LastRows(executor, state) if self.packs and _starts_the_backbone(plan) else None
        if self.packs:
            self.room = tiles * TILE
            self._capture(graphs, tiles, len(plan.decoder.columns))

    def cost(self, rows: int) -> int:
        """How much of a call's room a part of so many rows takes."""
        return rows + -rows % TILE if self.packs else self.room

    def __call__(self, parts: Sequence[Part]) -> None:
        """Their costs must fit the room, and no two may be of one slot."""
        if self.packs:
            self._replay(parts)
            return
        ((slot, start, rows),) = parts
        self._routine(
            rows=rows.to(self._device, copy=True),
            slots=torch.tensor([slot], device=self._device),
            positions=torch.tensor([start], device=self._device),
            span=torch.empty(start + len(rows), dtype=torch.uint8, device=self._device),
        )

    def copy(self, source: int, slot: int, rows: int) -> None:
        """Give a slot the state that another has from a prompt of so many rows."""
        if self.last_rows is not None:
            self.last_rows.outputs[slot].copy_(self.last_rows.outputs[source])
        for spec, stack in self.stacks.items():
            filled = stack[:, :, :, :rows] if spec.kind == "growing" else stack
            filled[:, slot].copy_(filled[:, source])

    def _capture(self, graphs: Graphs, tiles: int, columns: int) -> None:
        # A row for each tile: its slot, its position, the call's row at which its part ends, and its prompt rows.
        self._table = torch.zeros((tiles, 3 + TILE * columns), dtype=torch.int64, device=self._device)
        span = torch.empty(1, dtype=torch.uint8, device=self._device)  # programs that pack find it on the device
        run = partial(_run_packed, self._routine, span, columns, self.last_rows)
        sizes = reversed(buckets(tiles, _BUCKET_STEP, 4))
        self._replays = {size: graphs.capture(partial(run, self._table[:size])) for size in sizes}

    def _replay(self, parts: Sequence[Part]) -> None:
        table = np.empty(self._table.shape, np.int64)
        filled = 0
        for slot, start, rows in parts:
            own = table[filled : filled + self.cost(len(rows)) // TILE]
            padded = rows.numpy().take(range(len(own) * TILE), axis=0, mode="clip")
            own[:, 0] = slot
            own[:, 1] = range(start, start + len(padded), TILE)
            own[:, 2] = filled * TILE + len(rows) - 1
            own[:, 3:] = padded.reshape(len(own), -1)
            filled += len(own)
        table[filled:] = table[filled - 1]  # spare tiles, which compute and store the same values as the last
        upload(table, self._table)
        self._replays[min(size for size in self._replays if size >= filled)]()


def _starts_the_backbone(plan: Plan) -> bool:
    """Whether prefill has the backbone's own layers, and what follows them there needs only their output."""
    prefill = plan.routines["prefill"]
    layers = plan.routines["backbone"][: len(prefill)]
    ending = plan.routines["backbone"][len(prefill) :]
    alike = [(call.weights, call.state) for call in prefill] == [(call.weights, call.state) for call in layers]
    simple = all(plan.programs[call.program].inputs.keys() - call.weights.keys() == {"x"} for call in ending)
    return alike and simple and "x" in plan.programs[prefill[-1].program].outputs


def _run_packed(
    routine: Callable[..., dict[str, Tensor]], span: Tensor, columns: int, last_rows: LastRows | None, table: Tensor
) -> None:
    parts = (table[:, 0], table[:, 1], table[:, 3:])
    slots, positions, rows = (part.clone(memory_format=torch.contiguous_format) for part in parts)
    values = routine(rows=rows.view(-1, columns), slots=slots, positions=positions, span=span)
    if last_rows is not None:
        last_rows.outputs.index_put_((slots,), values["x"][table[:, 2]])
