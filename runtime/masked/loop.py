"""The masked engine as the scheduler sees it. Its runs need no prefill, and give all their frames at the end."""

from collections.abc import Sequence
from functools import partial

from ..scheduling.metrics import Metrics
from ..scheduling.protocols import Collect, Loop
from .engine import MaskedEngine, Run


class MaskedLoop(Loop[Run]):
    incremental = False

    def __init__(self, engine: MaskedEngine, metrics: Metrics) -> None:
        self.engine = engine
        self._metrics = metrics

    def batch(self, runs: Sequence[Run]) -> list[Run]:
        return next(self.engine.batches(runs))

    def launch(self, runs: Sequence[Run], steps: int) -> Collect:
        burst = self.engine.launch(runs, min(steps, self.engine.burst))
        self._metrics.scheduled_steps += burst.steps * burst.rows
        self._metrics.useful_steps += burst.steps * sum(sum(run.request.lengths) for run in runs)
        return partial(self.engine.collect, burst)
