"""The stepwise engine as the scheduler sees it: shared prefills, batches, and the rule that stops a loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from torch import Tensor

from ..scheduling.metrics import Metrics
from ..scheduling.protocols import Collect, Loop
from . import repetition
from .engine import Burst, Engine, Run


class StepwiseLoop(Loop[Run]):
    incremental = True

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.engine = engine
        self._metrics = metrics
        self._repetition = repetition.FRAMES if engine.decoder.frames else repetition.TOKENS

    def check_width(self, slots: int) -> None:
        self.engine.check_width(slots)

    def prefill(self, run: Run, prefilled: Callable[[], Iterable[Run]]) -> Iterator[None]:
        chunks = 0
        for slot, rows in zip(run.slots, run.request.branches, strict=True):
            source = self._cached_in(rows, prefilled())
            if source is not None:
                self.engine.copy_prefill(source, slot, len(rows) - 1)
                self._metrics.reused_rows += len(rows) - 1
                continue
            for start in self.engine.prefill_starts(rows):
                if chunks:
                    yield
                chunks += 1
                self._metrics.prefilled_rows += self.engine.prefill(slot, rows, start)
        self.engine.start(run)

    def is_cached(self, run: Run, prefilled: Iterable[Run]) -> bool:
        sources = list(prefilled)
        return all(self._cached_in(rows, sources) is not None for rows in run.request.branches)

    def must_copy_now(self, prompt: Tensor, source: Run) -> bool:
        return bool(self.engine.decoder.recurrent) and prompt.numpy().tobytes() in source.slot_of_prompt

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
        return batch

    def launch(self, runs: Sequence[Run], steps: int) -> Collect:
        drawn_before = [len(run.drawn) for run in runs]
        launched_before = self.engine.launched
        burst = self.engine.launch(runs, steps)
        self._metrics.scheduled_steps += self.engine.launched - launched_before
        return partial(self._collect, burst, drawn_before)

    def _collect(self, burst: Burst, drawn_before: list[int]) -> None:
        self.engine.collect(burst)
        for run, before in zip(burst.runs, drawn_before, strict=True):
            end = self._repetition.end(run.drawn, max(before, run.request.min_steps))
            if end:
                del run.drawn[end:]
                run.finish_reason = "repetition"
            self._metrics.useful_steps += (len(run.drawn) - before) * len(run.slots)

    def _cached_in(self, rows: Tensor, prefilled: Iterable[Run]) -> int | None:
        """The slot of a run that has this very prompt, and still holds its prefill."""
        prompt = rows.numpy().tobytes()
        for run in prefilled:
            if prompt in run.slot_of_prompt and self.engine.holds_prefill(run):
                return run.slot_of_prompt[prompt]
        return None
