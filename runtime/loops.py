"""Driving the engine: many jobs to their ends, or one job as a stream of audio."""

from collections import deque
from collections.abc import Generator, Iterable

import torch

from ..artifacts.errors import Error
from .audio import Audio
from .codec import CodecRunner
from .engine import Engine, Run
from .jobs import Job

POLL = 8  # steps between looks at the device's output


def not_finite() -> Error:
    return Error(
        "The model's logits became NaN or infinite. Run `framekiln verify` on the bundle; "
        "if it is float16, rebuild it with --dtype bfloat16 or float32."
    )


def run_jobs(engine: Engine, jobs: Iterable[Job]) -> None:
    """Run jobs together, as many at a time as the free slots and the largest bucket allow."""
    waiting, width = deque(jobs), max(1, min(len(engine.free), max(engine.steps)))
    live: dict[int, Job] = {}  # by slot
    try:
        while waiting or live:
            while waiting and len(live) < width:
                slot = engine.acquire()
                job = live[slot] = waiting.popleft()
                job.runs.append(engine.admit(slot, job.next_request()))
            engine.advance([job.runs[-1] for job in live.values()], POLL)
            for slot in [slot for slot, job in live.items() if job.runs[-1].finish_reason]:
                job = live.pop(slot)
                engine.release(slot)
                if job.finish_reason is None:
                    waiting.appendleft(job)
    finally:
        for slot in live:
            engine.release(slot)


def stream_job(engine: Engine, codec: CodecRunner, job: Job) -> Generator[Audio, None, None]:
    """Yield a job's audio as it is made. The last piece has the finish reason, and may have no samples."""
    spec, slot = codec.spec, engine.acquire()
    try:
        for pause in (*job.pauses, None):
            run = engine.admit(slot, job.next_request())
            job.runs.append(run)
            yield from _stream_run(engine, codec, job, run)
            if pause is not None:
                silence = torch.zeros((spec.channels, round(pause * spec.sample_rate)), dtype=torch.float32)
                yield Audio(silence, spec.sample_rate)
    finally:
        engine.release(slot)


def _stream_run(engine: Engine, codec: CodecRunner, job: Job, run: Run) -> Generator[Audio, None, None]:
    """Pieces of 1, 2, 4, ... frames: each is ready before the last has played, at up to half of real time."""
    lead = 0
    if job.prefix is not None:  # the new frames continue the clip, so the codec must have heard it
        codec.decode(run.slot, 0, job.prefix)
        lead = len(job.prefix)
    done, size = 0, 1
    while run.finish_reason is None:
        engine.advance([run], size)
        if run.finish_reason == "error":
            raise not_finite()
        codes = job.frames(run, done)
        if len(codes) or job.finish_reason:
            yield Audio(codec.decode(run.slot, lead + done, codes), codec.spec.sample_rate, job.finish_reason)
        done, size = done + len(codes), min(2 * size, codec.spec.max_chunk)
