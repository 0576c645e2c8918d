"""The stepwise engine as the scheduler sees it: shared prefills, batches, and the rule that stops a loop."""

from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor

from ..scheduling.metrics import Metrics
from ..scheduling.protocols import Collect, Loop
from . import repetition
from .engine import Burst, Engine, Run
from .prefill import Part
from .prefixes import VoicePrefixes

_PREFILLING = 4  # runs that may wait for their prefill while anything streams, since seating takes time too
_PACKED_PREFILLING = 12
_QUICK_STEP = 0.002  # seconds. A packed call of prefill takes such a model about as long, so a round has time for more
_QUICK_CALLS = 3


class StepwiseLoop(Loop[Run]):
    incremental = True

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.engine = engine
        self._metrics = metrics
        self._last_prompts: dict[int, int] = {}  # each slot's, hashed: a new prompt needs no search of the runs
        self._repetition = repetition.FRAMES if engine.decoder.frames else repetition.TOKENS
        if engine.prefiller is not None:  # a bundle of the frame part alone has no requests
            self._prefiller = engine.prefiller
            self._prefixes = VoicePrefixes(engine.decoder, engine.slots.rule, engine.state, engine.prefiller)
            self.most_prefilling = _PACKED_PREFILLING if engine.prefiller.packs else _PREFILLING

    @property
    def prefill_calls(self) -> int:
        return _QUICK_CALLS if self._prefiller.packs and self.step_seconds < _QUICK_STEP else 1

    def check_width(self, slots: int) -> None:
        self.engine.check_width(slots)

    def prefill(self, runs: Sequence[Run], prefilled: Iterable[Run]) -> int:
        wanted = {prompt for run in runs for prompt in run.slot_of_prompt}
        if set(map(hash, wanted)).isdisjoint(self._last_prompts.values()):
            prefilled = ()
        alike = (run for run in prefilled if not wanted.isdisjoint(run.slot_of_prompt))
        sources = (run for run in alike if self.engine.holds_prefill(run))
        holders = {prompt: slot for run in sources for prompt, slot in run.slot_of_prompt.items()}
        for run in runs:
            self.engine.condition(run)
        self._compute(runs, set(holders))
        for count, run in enumerate(runs):
            for slot, rows in zip(run.slots, run.request.branches, strict=True):
                prompt = run.request.key(rows)
                start = run.prefilled.get(slot, 0)
                end = self._end_of(rows)
                if start < end and prompt not in holders:
                    return count
                if start < end:
                    self._prefiller.copy(holders[prompt], slot, end)
                    self._metrics.reused_rows += len(rows) - 1 - start
                    run.prefilled[slot] = end
                holders.setdefault(prompt, slot)
                self._last_prompts[slot] = hash(prompt)
            self.engine.start(run)
        return len(runs)

    def must_copy_now(self, prompt: Tensor, source: Run) -> bool:
        return bool(self.engine.decoder.recurrent) and source.request.key(prompt) in source.slot_of_prompt

    def batch(self, runs: Sequence[Run]) -> list[Run]:
        """As many as fit one bucket and one sampling variant."""
        batch = []
        room = self.engine.capacity
        variants = runs[0].request.variants
        for run in runs:
            shared = variants & run.request.variants
            if len(run.slots) <= room and shared:
                batch.append(run)
                room -= len(run.slots)
                variants = shared
            if not room:
                break
        return batch

    def launch(self, runs: Sequence[Run], steps: int) -> Collect:
        drawn_before = [len(run.drawn) for run in runs]
        launched_before = self.engine.launched
        burst = self.engine.launch(runs, steps)
        self._metrics.scheduled_steps += self.engine.launched - launched_before
        return partial(self._collect, burst, drawn_before)

    def _collect(self, burst: Burst, drawn_before: list[int]) -> None:
        self.engine.collect(burst)
        seconds = burst.stopwatch.seconds
        if seconds and burst.timed:
            self.step_seconds += (seconds / burst.timed - self.step_seconds) / 4
        for run, before in zip(burst.runs, drawn_before, strict=True):
            end = self._repetition.end(run.drawn, max(before, run.request.min_steps))
            if end:
                del run.drawn[end:]
                run.finish_reason = "repetition"
            self._metrics.useful_steps += (len(run.drawn) - before) * len(run.slots)

    def _end_of(self, rows: Tensor) -> int:
        """How many of a prompt's rows go through prefill. The metrics count the last as a step, and not here."""
        return len(rows) - 1 if self._prefiller.last_rows is None else len(rows)

    def _compute(self, runs: Sequence[Run], taken: set[bytes]) -> None:
        """Make one call of prefill, for the first prompts that are not `taken` and so cannot be copied."""
        chosen: list[tuple[Run, Part, Tensor]] = []  # each with its voice's prefix
        room = self._prefiller.room
        branches = ((run, *branch) for run in runs for branch in zip(run.slots, run.request.branches, strict=True))
        for run, slot, rows in branches:
            prompt = run.request.key(rows)
            if prompt in taken or not room:
                continue
            taken.add(prompt)
            prefix = rows[: self._prefixes.length(rows)]
            if (
                slot not in run.prefilled
                and len(prefix)
                and self._prefixes.restore(run.request.key(prefix), len(prefix), slot)
            ):
                run.prefilled[slot] = len(prefix)
                self._metrics.reused_rows += len(prefix)
            start = run.prefilled.get(slot, 0)
            stop = min(self._end_of(rows), start + room)
            if start < len(prefix) and not self._prefiller.packs:  # these sums depend on where a call begins
                stop = min(stop, len(prefix))
            if start < stop:
                chosen.append((run, Part(slot, start, rows[start:stop]), prefix))
                self._metrics.prefilled_rows += min(stop, len(rows) - 1) - start
                room -= self._prefiller.cost(stop - start)
        if chosen:
            self.engine.prefill([part for _, part, _ in chosen])
        for run, (slot, start, rows), prefix in chosen:
            run.prefilled[slot] = start + len(rows)
            if start < len(prefix) <= start + len(rows):
                self._prefixes.keep(run.request.key(prefix), len(prefix), slot)
