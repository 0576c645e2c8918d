"""What a model counts."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass
class Metrics:
    """Totals since the model was loaded. A row-step is one row of a batch, or of a masked pass, for one step."""

    useful_steps: int = 0  # row-steps that a request kept
    scheduled_steps: int = 0  # row-steps that ran, spare rows and steps beyond a stop included
    refills: int = 0  # slots given to a request
    prefilled_rows: int = 0
    reused_rows: int = 0  # prompt rows copied from another request's slot, or from a voice's kept prefix
    admitted: int = 0  # requests that have had a slot
    queue_seconds: float = 0.0  # that they waited for their first
    finished: Counter[str] = field(default_factory=Counter)
    stage_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by the host's clock

    def add_time(self, stage: str, started: float) -> None:
        """Count the time since `started`, a reading of `time.perf_counter`."""
        self.stage_seconds[stage] += time.perf_counter() - started

    def timed(self, stage: str, work: Callable[[], T]) -> T:
        started = time.perf_counter()
        result = work()
        self.add_time(stage, started)
        return result
