"""The decode loop for frames and tokens alike: admit a request, advance some slots, collect what they drew."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ...artifacts.controls import NOT_FINITE
from ...artifacts.errors import Error
from ..codecs.protocol import Drawn
from ..execution.executor import Executor
from ..execution.graphs import Graphs
from ..execution.state import State, too_many_slots
from ..execution.transfers import Stopwatch, download
from ..execution.variants import Variants
from .conditions import Conditions
from .prefill import Part, Prefill
from .slots import Request, Slots
from .step import Backbone, Step, Trace
from .tapes import OpenTape


@dataclass(eq=False)
class Run:
    """A request in its slot; a guided one has a second, for the neutral branch."""

    request: Request
    slots: Sequence[int]
    drawn: list[list[int]] = field(default_factory=list)  # one list of channels a step, the stopping step included
    finish_reason: str | None = None
    prefilled: dict[int, int] = field(default_factory=dict)  # by slot, the prompt rows that are in it so far
    codes: Drawn | None = None  # where its steps' codes go, once it has started
    in_flight: int = 0  # steps that have been launched and not collected
    conditioned: bool = False  # whether its slots have its condition
    taped: int = 0  # the entries of an open tape that are in its slots

    @cached_property
    def slot_of_prompt(self) -> dict[bytes, int]:
        return {self.request.key(rows): slot for slot, rows in zip(self.slots, self.request.branches, strict=True)}

    @cached_property
    def prompt_rows(self) -> int:
        return len(self.request.rows)

    @cached_property
    def most_steps(self) -> int:
        return len(self.request.draws)

    @cached_property
    def longest_prompt(self) -> int:
        return max(map(len, self.request.branches))

    @property
    def reach(self) -> int:
        """The rows that its next step attends to."""
        return self.longest_prompt + len(self.drawn)

    @property
    def next_row_is_prefilled(self) -> bool:
        """Whether it has yet to step, and its prompt's last row has been through prefill too."""
        return not self.drawn and self.prefilled.get(self.slots[0]) == self.prompt_rows

    @property
    def length(self) -> int:
        """The steps that gave output. The one that decides to stop gives no frame."""
        return len(self.drawn) - (self.finish_reason == "stop")

    @property
    def remaining(self) -> int:
        tape = self.request.tape
        most = min(self.most_steps, tape.most_steps) if isinstance(tape, OpenTape) else self.most_steps
        return most - len(self.drawn)

    @property
    def waiting(self) -> bool:
        """Whether its next row needs text that has not come yet."""
        tape = self.request.tape
        if self.finish_reason or not isinstance(tape, OpenTape):
            return False
        return not tape.closed and len(tape.entries) < len(self.drawn)

    def on_device(self, start: int, count: int) -> Drawn:
        assert self.codes is not None
        return Drawn(self.codes.table, self.codes.rows[start : start + count])

    def collect(self, steps: list[list[int]], *, may_end: bool = True) -> None:
        """Take some steps' draws. Unless they `may_end` it, none is a stop or a failure."""
        self.in_flight = 0
        for codes in steps if may_end else ():
            if NOT_FINITE in codes:
                self.finish_reason = "error"
                return
            self.drawn.append(codes)
            if self.request.stops(len(self.drawn) - 1, codes):
                self.finish_reason = "stop"
                return
        if not may_end:
            self.drawn += steps
        if not self.remaining:
            self.finish_reason = "length"


class Burst(NamedTuple):
    """Steps that were launched together, and are yet to be read back."""

    runs: Sequence[Run]
    steps: int
    trace: Trace  # of the last, valid until the next launch
    drawn: Callable[[], np.ndarray]  # waits for the draws [batch, steps, channels]
    stopwatch: Stopwatch
    timed: int  # the steps that it times: not one that skipped the backbone


class Engine:
    """Not thread-safe: its owner holds a lock, and calls it within `executor.active()`.

    With no `prefill_chunk` it runs no backbone, and its caller puts each step's hidden states in the slots.
    """

    def __init__(
        self, executor: Executor, graphs: Graphs, variants: Variants, slots: int, prefill_chunk: int | None
    ) -> None:
        self.decoder = executor.plan.decoder
        self._device = executor.device
        self.variants = variants
        batches = variants.batches
        self._graphed = graphs.enabled
        self.state = State(executor.plan, slots, self._device)
        self._conditions = Conditions(executor, self.state)
        self.prefiller = (
            Prefill(executor, self.state, graphs, prefill_chunk, self._conditions) if prefill_chunk else None
        )
        try:
            self.slots = Slots(self.decoder, slots, self._device)
        except RuntimeError as error:
            raise too_many_slots(slots) from error
        self.launched = 0  # row-steps so far
        self.capacity = min(slots, max(batches))  # rows that can advance together
        largest = min(size for size in batches if size >= self.capacity)
        sizes = sorted((size for size in batches if size <= largest), reverse=True)  # the rest fit the first's memory
        self._steps = {
            (size, variant): Step(executor, graphs, self.state, self.slots, size, pins, self._backbone(executor, size))
            for size, (variant, pins) in product(sizes, enumerate(variants.sampling))
        }
        self._depths = self.slots.rule.depths()
        self._spans = executor.spans or [self.decoder.context]
        self._exact_spans = not (graphs.enabled or executor.spans)
        self._replays = {}
        for step, depth, span in product(self._steps.values(), self._depths, reversed(self._spans)):
            self.slots.positions.zero_()
            self._replays[step, depth, span] = graphs.capture(partial(step, span, depth))
        self._first_steps = self._capture_first_steps(graphs)

    def check_width(self, rows: int) -> None:
        if rows > max(self.variants.batches):
            raise self.variants.too_few_rows("Guidance takes two rows of a batch", rows)
        if rows > self.capacity:
            raise Error("Guidance takes two rows of a batch. Load with two slots or more.")

    def admit(self, slots: Sequence[int], request: Request) -> Run:
        """Prefill and start a request in one go."""
        return self.admit_all(slots, [request])[0]

    def admit_all(self, slots: Iterable[int], requests: Sequence[Request]) -> list[Run]:
        """`admit` for each request, taking slots in turn. Equal prompts are prefilled once."""
        free = iter(slots)
        holders = dict[bytes, int]()
        runs = []
        for request in requests:
            run = Run(request, [next(free) for _ in request.branches])
            runs.append(run)
            self.condition(run)
            for slot, rows in zip(run.slots, request.branches, strict=True):
                source = holders.setdefault(request.key(rows), slot)
                if self.prefiller is not None and source != slot:
                    self.prefiller.copy(source, slot, len(rows) - 1)
                elif self.prefiller is not None:
                    for start in range(0, len(rows) - 1, self.prefiller.room):
                        self.prefill([Part(slot, start, rows[:-1][start : start + self.prefiller.room])])
            self.start(run)
        return runs

    def condition(self, run: Run) -> None:
        """Before a run's first prefill. Later calls do nothing."""
        if not run.conditioned:
            self._conditions.fill(run.slots, run.request.condition)
            run.conditioned = True

    def prefill(self, parts: Sequence[Part]) -> None:
        """One call. A prompt's last row may be left out, for the first step to take like any other."""
        assert self.prefiller is not None
        self.prefiller(parts)

    def holds_prefill(self, run: Run) -> bool:
        """Whether a prefilled run's slots can still be copied from. A step overwrites recurrent state."""
        return not (self.decoder.recurrent and run.drawn)

    def start(self, run: Run) -> Run:
        """Make a prefilled run ready to advance."""
        for slot, rows in zip(run.slots, run.request.branches, strict=True):
            self.slots.fill(slot, run.request, rows)
        first = run.slots[0] * self.decoder.context + run.prompt_rows - 1
        run.codes = Drawn(self.slots.codes, range(first, first + run.most_steps))
        return run

    def advance(self, runs: Sequence[Run], steps: int) -> Trace:
        """`launch` and `collect` in one go. Returns the last step's trace, valid until the next."""
        burst = self.launch(runs, steps)
        self.collect(burst)
        return burst.trace

    def launch(self, runs: Sequence[Run], steps: int) -> Burst:
        """Start up to `steps` steps of unfinished runs together.

        A GPU is given all the steps, even past a run's limit, and nothing waits for it. On a CPU reading costs nothing,
        so each step but the last is collected here, and they end as soon as one run finishes.
        """
        step = self.step_for(runs)
        step.seat(run.slots for run in runs)
        reach = max(run.reach for run in runs)
        steps = min(steps, max(run.remaining for run in runs), self.decoder.context - reach + 1)
        if self.slots.rule.taped:
            steps = min(steps, *map(self._tape_steps, runs))
        if self._device.type == "cuda":
            return self._replay(step, runs, reach, steps)
        burst = self._replay(step, runs, reach, 1)
        for taken in range(1, steps):
            self.collect(burst)
            if any(run.finish_reason for run in runs):
                return burst._replace(steps=0)
            burst = self._replay(step, runs, reach + taken, 1)
        return burst

    def collect(self, burst: Burst) -> None:
        """Wait for a burst, and give each run what it drew. Steps beyond a stop or a limit are dropped."""
        if not burst.steps:
            return
        drawn = burst.drawn()
        stop_ids = frozenset().union(*{run.request.stop_ids for run in burst.runs})
        stopping = (drawn[:, :, :1] == list(stop_ids)).any((1, 2))
        eventful = (stopping | (drawn == NOT_FINITE).any((1, 2))).tolist()
        steps = drawn.tolist()
        row = 0
        for run in burst.runs:
            run.collect(steps[row][: run.remaining], may_end=eventful[row])
            row += len(run.slots)

    def step_for(self, runs: Sequence[Run]) -> Step:
        """The smallest bucket that fits, in the first sampling variant that suits all the runs. There must be one."""
        rows = sum(len(run.slots) for run in runs)
        variant = min(frozenset.intersection(*(run.request.variants for run in runs)))
        return self._steps[min(size for size, _ in self._steps if size >= rows), variant]

    def _backbone(self, executor: Executor, size: int) -> Backbone | None:
        if self.prefiller is None:
            return None
        return partial(executor.routine("backbone", self.state, size), **self._conditions.tensors)

    def _capture_first_steps(self, graphs: Graphs) -> dict[tuple[Step, int], Callable[[], Trace]]:
        """By depth, the steps that skip the backbone. A larger bucket has to run it for its other rows anyway."""
        last_rows = self.prefiller.last_rows if self.prefiller else None
        if last_rows is None:
            return {}
        first_steps = {}
        for step, depth in product((step for (size, _), step in self._steps.items() if size == 1), self._depths):
            self.slots.positions.zero_()
            first_steps[step, depth] = graphs.capture(partial(step, 1, depth, last_rows.hidden))
        return first_steps

    def _tape_steps(self, run: Run) -> int:
        """Give a run's slots what has been added to its tape, and return how many steps it has rows for."""
        tape = run.request.tape
        if not isinstance(tape, OpenTape):
            return self.decoder.context
        closed = tape.closed  # first, since the last entries come before it
        new = tape.entries[run.taped : run.most_steps]
        for slot, rows in zip(run.slots, run.request.branches, strict=True) if new else ():
            self.slots.extend_tape(slot, len(rows) - 1 + run.taped, new, awaited=len(run.drawn) > run.taped)
        run.taped += len(new)
        return self.decoder.context if closed else run.taped + 1 - len(run.drawn)

    def _replay(self, step: Step, runs: Sequence[Run], reach: int, steps: int) -> Burst:
        self.launched += steps * len(step.batch)
        depth = max(run.request.depth for run in runs)
        captured = min(size for size in self._depths if size >= depth)
        for run in runs:
            run.in_flight = min(steps, run.remaining)
        first_step = self._first_steps.get((step, captured)) if runs[0].next_row_is_prefilled else None
        skipped = 0
        if first_step is not None:
            trace = first_step()
            skipped = 1
        stopwatch = Stopwatch(self._device)
        for taken in range(skipped, steps):
            span = reach + taken
            if not self._exact_spans:
                span = next((size for size in self._spans if size >= span), self._spans[-1])
            trace = self._replays[step, captured, span]() if self._graphed else step(span, depth)
        stopwatch.stop()
        return Burst(runs, steps, trace, download(self.slots.latest(step.batch, steps)), stopwatch, steps - skipped)
