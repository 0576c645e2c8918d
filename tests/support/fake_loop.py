"""A loop, a job and a sink that only count, so that scheduling can be tested with no model."""

import sys
from dataclasses import dataclass
from itertools import count

import torch

from framekiln.runtime.audio import Audio
from framekiln.runtime.scheduling.driver import Driver
from framekiln.runtime.scheduling.handle import Handle
from framekiln.runtime.scheduling.incremental_text import IncrementalText
from framekiln.runtime.scheduling.jobs import Job
from framekiln.runtime.scheduling.metrics import Metrics
from framekiln.runtime.scheduling.protocols import Loop, Sink
from framekiln.runtime.scheduling.requests import ScheduledRequest
from framekiln.runtime.scheduling.scheduler import Scheduler
from framekiln.runtime.scheduling.sinks import joined_audio
from framekiln.runtime.text.sentences import whole_sentences

ROWS = torch.zeros((1, 1), dtype=torch.int64)


@dataclass(eq=False)
class FakeRun:
    name: str
    steps: int
    prompt_rows: int  # each is a chunk of prefill
    slots: list
    prefilled: int = 0
    length: int = 0
    in_flight: int = 0
    stops_at: int | None = None
    finish_reason: str | None = None

    @property
    def remaining(self):
        return self.steps - self.length


@dataclass(kw_only=True)
class FakeJob(Job):
    name: str
    steps: int
    prefill: int

    def next_run(self, slots):
        return FakeRun(self.name, self.steps, self.prefill, slots)

    def frames(self, chunk, start=0, count=None):
        return ROWS

    def as_voice(self):
        return {"voice": self.name}


class FakeSink(Sink):
    """A step is one sample, which lasts a second and holds its own index."""

    def __init__(self, job):
        self.job = job
        self.sent = 0

    def steps_due(self, chunk):
        return 1

    def new_pieces(self):
        start = self.sent
        self.sent = sum(run.length for run in self.job.runs)
        return [Audio(torch.arange(start, self.sent)[None].float(), 1, self.job.finish_reason, self.job.candidate)]

    def result(self, pieces):
        return joined_audio(pieces)


class FakeLoop(Loop):
    """`log` has "prefill a" for a chunk of prefill, and "ab x3" for three steps of two runs."""

    incremental = True
    most_prefilling = 4

    def __init__(self, capacity):
        self.capacity = capacity
        self.log = []

    def prefill(self, runs, prefilled):
        waiting = [run for run in runs if run.prefilled < run.prompt_rows]
        if waiting:
            waiting[0].prefilled += 1
            self.log.append(f"prefill {waiting[0].name}")
        return next((count for count, run in enumerate(runs) if run.prefilled < run.prompt_rows), len(runs))

    def batch(self, runs):
        return list(runs[: self.capacity])

    def launch(self, runs, steps):
        slots = [slot for run in runs for slot in run.slots]
        assert len(slots) == len(set(slots))
        steps = min(steps, *(run.remaining for run in runs))
        self.log.append(f"{''.join(run.name for run in runs)} x{steps}")
        for run in runs:
            run.in_flight = steps

        def collect():
            for run in runs:
                run.in_flight = 0
                run.length += steps
                if run.stops_at is not None and run.length > run.stops_at:
                    run.length = run.stops_at
                    run.finish_reason = "stop"
                elif run.length == run.steps:
                    run.finish_reason = "length"

        return collect


class FakeModel:
    device = torch.device("cpu")

    def __init__(self, slots=2, capacity=8):
        self.loop = FakeLoop(capacity)
        self.metrics = Metrics()
        self.scheduler = Scheduler(self.loop, slots, self.metrics)
        self.driver = Driver(self.scheduler, self)
        self.sentences = []  # of fed text, each with its voice

    def run(self, work):
        return work()

    def request(self, name, steps, *, chunks=1, width=1, prefill=0, streamed=False, **job):
        job = FakeJob(name=name, steps=steps, prefill=prefill, prompts=[[ROWS] * width] * chunks, **job)
        return ScheduledRequest(job, FakeSink(job), streamed=streamed)

    def submit(self, *arguments, keep=True, **options):
        return Handle(self.driver, [self.request(*arguments, **options)], keep=keep)

    def submit_fed(self):
        def requests(sentence, settings):
            self.sentences.append((sentence, settings.get("voice")))
            return [self.request(sentence[0], 2, streamed=True)]

        return Handle(self.driver, text=IncrementalText({}, whole_sentences, requests))

    def run_all(self):
        while self.driver.round():
            pass
        return self.loop.log


def interrupted(work, moment):
    """Call `work`, with a KeyboardInterrupt at its n-th chance to handle a signal. Returns how many chances it passed.

    Python handles one on entering a function and on returning from C.
    """
    moments = count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(moments)
