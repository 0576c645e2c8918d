"""Driving the engine: jobs run together to their ends, quietly or as a stream of audio."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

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


def _drive(engine: Engine, jobs: Iterable[Job], steps: Callable[[Run], int]) -> Generator[tuple[Job, int], None, None]:
    """Run as many jobs at a time as slots and buckets allow. `steps` says how far a run may go unwatched.

    After each advance, yields every job that moved and how many steps its last run had taken before. That run keeps
    its slots until the next advance.
    """
    waiting = deque(jobs)
    live: list[tuple[Job, list[int]]] = []
    try:
        while waiting or live:
            while waiting:
                room = min(len(engine.free), engine.capacity - sum(len(slots) for _, slots in live))
                shared = waiting[0].settings.serving.intersection(*(job.settings.serving for job, _ in live))
                if live and (waiting[0].width > room or not shared):
                    break
                job = waiting.popleft()
                live.append((job, slots := engine.acquire(job.width)))
                job.runs.append(engine.admit(slots, job.next_request()))
            runs = [job.runs[-1] for job, _ in live]
            moved = [(job, len(job.runs[-1].drawn)) for job, _ in live]
            engine.advance(runs, min(map(steps, runs)))
            yield from moved
            for job, slots in live:
                if job.runs[-1].finish_reason:
                    engine.release(slots)
                    if job.finish_reason is None:
                        waiting.appendleft(job)
            live = [(job, slots) for job, slots in live if not job.runs[-1].finish_reason]
    finally:
        for _, slots in live:
            engine.release(slots)


def run_jobs(engine: Engine, jobs: Iterable[Job]) -> None:
    for _ in _drive(engine, jobs, lambda _: POLL):
        pass


def stream_jobs(engine: Engine, codec: CodecRunner, jobs: Iterable[Job]) -> Generator[Audio, None, None]:
    """Yield audio as it is made. A job's last piece has its finish reason, and may have no samples.

    Pieces are 1, 2, 4, ... frames: each is ready before the last has played, at up to half of real time.
    """
    with closing(_drive(engine, jobs, lambda run: min(len(run.drawn) + 1, codec.spec.max_chunk))) as moves:
        for job, done in moves:
            yield from _new_audio(codec, job, done)


def _new_audio(codec: CodecRunner, job: Job, done: int) -> Iterator[Audio]:
    run, rate, mono = job.runs[-1], codec.spec.sample_rate, job.settings.given.get("mono")
    if run.finish_reason == "error":
        raise not_finite()
    lead = 0 if job.prefix is None else len(job.prefix)
    if job.prefix is not None and not done:  # the new frames continue the clip, so the codec must have heard it
        codec.decode(run.slots[0], 0, job.prefix)
    waveform = codec.decode(run.slots[0], lead + done, job.frames(run, done))
    waveform = waveform.mean(0, keepdim=True) if mono else waveform
    if waveform.numel() or job.finish_reason:
        yield Audio(waveform, rate, job.finish_reason, job.candidate)
    if run.finish_reason and not job.finish_reason:
        silence = waveform.new_zeros((len(waveform), round(job.pauses[len(job.runs) - 1] * rate)))
        yield Audio(silence, rate, None, job.candidate)
