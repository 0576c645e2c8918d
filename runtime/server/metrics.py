"""What /metrics reports."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from ..model import Model

_TOTALS = {
    "useful_steps": "Steps of one batch row that a request kept.",
    "scheduled_steps": "Steps of one batch row that ran.",
    "refills": "Slots given to a request.",
    "prefilled_rows": "Prompt rows computed.",
    "reused_rows": "Prompt rows copied from another request.",
}


class Meters(Collector):
    def __init__(self, model: Model, open_requests: Callable[[], int], open_sockets: Callable[[], int]) -> None:
        self._model = model
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "framekiln", "registry": self._registry}
        self.refused = Counter("refused", "Requests and messages answered with an error.", ["status"], **own)
        self.audio = Counter("audio_seconds", "Audio made.", **own)
        self.first_audio = Histogram("first_audio_seconds", "From a request to its first audio.", **own)
        self.underruns = Counter("underruns", "Times that a player, started by the first audio, ran dry.", **own)
        Gauge("open_requests", "Requests and contexts under way or queued.", **own).set_function(open_requests)
        Gauge("open_sockets", "WebSockets that are connected.", **own).set_function(open_sockets)
        self._registry.register(self)

    def collect(self) -> Iterator[Metric]:
        metrics = self._model.metrics
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"framekiln_{name}", meaning, getattr(metrics, name))
        meaning = "From a request's submission to its first slot."
        yield SummaryMetricFamily("framekiln_queue_seconds", meaning, metrics.admitted, metrics.queue_seconds)
        finished = CounterMetricFamily("framekiln_finished", "Requests that ended.", labels=["reason"])
        for reason, count in metrics.finished.copy().items():
            finished.add_metric([reason], count)
        yield finished

    def text(self) -> bytes:
        return generate_latest(self._registry)
