"""The decode loop for frames and tokens alike: admit a request, advance some slots, collect what they drew."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ..artifacts.controls import NOT_FINITE
from ..artifacts.errors import Error
from .executor import Executor, State
from .graphs import Graphs
from .slots import Request, Slots
from .step import Step, Trace


@dataclass
class Run:
    """A request in its slot."""

    request: Request
    slot: int
    drawn: list[list[int]] = field(default_factory=list)  # one list of channels a step, the stopping step included
    finish_reason: str | None = None

    @property
    def position(self) -> int:
        return len(self.request.rows) - 1 + len(self.drawn)

    @property
    def remaining(self) -> int:
        return len(self.request.draws) - len(self.drawn)

    def collect(self, steps: list[list[int]]) -> None:
        for codes in steps:
            if NOT_FINITE in codes:
                self.finish_reason = "error"
                return
            self.drawn.append(codes)
            if codes[0] in self.request.stop_ids:
                self.finish_reason = "stop"
                return
        if not self.remaining:
            self.finish_reason = "length"


class Engine:
    """Not thread-safe: its owner holds a lock, and calls it within `executor.active()`."""

    def __init__(
        self, executor: Executor, graphs: Graphs, batches: Sequence[int], slots: int, prefill_chunk: int
    ) -> None:
        self.decoder, self._device = executor.plan.decoder, executor.device
        self._prefill_chunk, self._graphed = prefill_chunk, graphs.enabled
        self.state = State(executor.plan, slots, self._device)
        self._prefill = executor.routine("prefill", self.state)
        self.slots = Slots(self.decoder, slots, self._device)
        self.free = list(reversed(range(slots)))
        largest = min((size for size in batches if size >= slots), default=max(batches))
        self.steps = {size: Step(executor, self.state, self.slots, size) for size in sorted(batches) if size <= largest}
        self._replays = {}
        for size, step in reversed(self.steps.items()):  # the largest first, so that the others fit in its memory
            self.slots.positions.zero_()
            self._replays[size] = graphs.capture(partial(step, self.decoder.context, len(self.decoder.channels)))

    def acquire(self) -> int:
        if not self.free:
            raise Error("Every slot is held by an unfinished stream. Finish or close one, or load with more slots.")
        return self.free.pop()

    def release(self, slot: int) -> None:
        self.free.append(slot)

    def admit(self, slot: int, request: Request) -> Run:
        """Prefill all but the last prompt row, which the first step takes like any other."""
        where = torch.tensor([slot], device=self._device)
        for start in range(0, len(request.rows) - 1, self._prefill_chunk):
            stop = min(start + self._prefill_chunk, len(request.rows) - 1)
            self._prefill(
                rows=request.rows[start:stop].to(self._device, copy=True),
                slots=where,
                positions=torch.tensor([start], device=self._device),
                span=torch.empty(stop, dtype=torch.uint8, device=self._device),
            )
        self.slots.fill(slot, request)
        return Run(request, slot)

    def advance(self, runs: Sequence[Run], steps: int) -> Trace:
        """Take up to `steps` steps of unfinished runs together. Returns the last step's trace, valid until the next.

        A GPU takes all the steps before anything is read back, and steps beyond a stop are dropped. On a CPU reading
        costs nothing, so this returns as soon as one run finishes.
        """
        size = min(size for size in self.steps if size >= len(runs))
        # Spare rows repeat the last run. They compute and store the same values, and touch no other slot.
        batch = [run.slot for run in runs] + [runs[-1].slot] * (size - len(runs))
        self.steps[size].batch.copy_(torch.tensor(batch))
        steps = min(steps, *(run.remaining for run in runs))
        burst = steps if self._device.type == "cuda" else 1
        for _ in range(0, steps, burst):
            trace = self._launch(size, runs, burst)
            for run, drawn in zip(runs, self._read(runs, burst).tolist(), strict=True):
                run.collect(drawn)
            if any(run.finish_reason for run in runs):
                break
        return trace

    def _launch(self, size: int, runs: Sequence[Run], steps: int) -> Trace:
        reach, depth = max(run.position for run in runs) + 1, max(run.request.depth for run in runs)
        for taken in range(steps):
            trace = self._replays[size]() if self._graphed else self.steps[size](reach + taken, depth)
        return trace

    def _read(self, runs: Sequence[Run], steps: int) -> Tensor:
        return torch.stack([self.slots.output[run.slot, run.position : run.position + steps] for run in runs])
