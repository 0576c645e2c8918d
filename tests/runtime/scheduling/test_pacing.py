"""Deadlines, pieces and overload, on a loop that only counts and a clock that only it moves."""

import time
from types import SimpleNamespace

import pytest
import torch
from support.fake_loop import ROWS, FakeJob, FakeLoop, FakeModel, FakeRun

from framekiln.runtime.scheduling import pacing, requests, scheduler
from framekiln.runtime.scheduling.driver import Driver
from framekiln.runtime.scheduling.handle import Handle
from framekiln.runtime.scheduling.requests import ScheduledRequest
from framekiln.runtime.scheduling.scheduler import Scheduler
from framekiln.runtime.scheduling.sinks import AudioSink
from framekiln.runtime.text.chunks import Boundary, Chunk

FRAME = 0.08


class Clock:
    perf_counter = staticmethod(time.perf_counter)

    def __init__(self):
        self.now = 100.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class FakeCodec:
    """A frame is one sample, which holds its own index. It works in the background, and mixes streams."""

    spec = SimpleNamespace(sample_rate=1 / FRAME, hop=1, channels=1, max_chunk=8)
    mixes = True
    background = True

    def __init__(self, log):
        self.log = log

    def launch(self, spans):
        self.log.append("decode")

        def wait():
            self.log.append("deliver")
            return [torch.tensor([span.codes], dtype=torch.float32) for span in spans]

        return wait


class Streaming(FakeModel):
    """A step takes `step` seconds, whatever its batch."""

    def __init__(self, clock, step, slots, capacity):
        super().__init__(slots, capacity)
        self.codec = FakeCodec(self.loop.log)
        self.scheduler = Scheduler(self.loop, slots, self.metrics, self.codec)
        self.driver = Driver(self.scheduler, self)
        self.loop.step_seconds = step
        launch = self.loop.launch

        def timed(runs, steps):
            clock.sleep(step * min(steps, *(run.remaining for run in runs)))
            return launch(runs, steps)

        self.loop.launch = timed

    def stream(self, name, steps):
        job = FakeJob(name=name, steps=steps, prefill=0, prompts=[[ROWS]], chunks=[Chunk(name, max(Boundary), 0.0, [])])
        return Handle(self.driver, [ScheduledRequest(job, AudioSink(job, self.codec), streamed=True)])

    def async_stream(self, name, steps):
        handle = self.stream(name, steps)
        handle._requests[0].notify = lambda: None
        return handle


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (pacing, requests, scheduler):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(FakeRun, "on_device", lambda run, start, count: range(start, start + count), raising=False)
    return clock


def listen(model, clock, handles, until):
    """Run rounds, and read as a player would. Returns the names of those that ran dry."""
    dry_at = {}
    underran = set()
    while not until() and model.driver.round():
        for name, handle in handles.items():
            for piece in iter(handle._poll, None):
                if clock.now > dry_at.get(name, clock.now):
                    underran.add(name)
                dry_at[name] = max(dry_at.get(name, 0), clock.now) + piece.seconds
    return underran


def test_pieces_grow_with_the_lead_and_lose_no_frame(clock):
    pieces = list(Streaming(clock, 0.003, 2, 2).stream("s", 100))
    lengths = [piece.waveform.shape[1] for piece in pieces]
    assert lengths[0] == 1 and lengths[:-1] == sorted(lengths[:-1]) and max(lengths) >= 16 and len(lengths) < 12
    assert torch.cat([piece.waveform for piece in pieces], dim=1).tolist() == [list(range(100))]


def test_pieces_stay_short_where_a_step_is_nearly_as_long_as_its_frame(clock):
    model = Streaming(clock, 0.9 * FRAME, 2, 2)
    assert max(piece.waveform.shape[1] for piece in model.stream("s", 12)) <= 2


def test_audio_is_delivered_while_the_next_steps_run_but_the_first_at_once(clock):
    model = Streaming(clock, 0.003, 2, 2)
    list(model.stream("s", 10))
    assert model.loop.log == ["s x1", "decode", "deliver", "s x6", "decode", "s x3", "deliver", "decode", "deliver"]


def test_a_stream_about_to_run_dry_goes_first_and_then_a_new_one(clock):
    model = Streaming(clock, 0.001, 3, 1)
    handles = {"a": model.stream("a", 500)}
    listen(model, clock, handles, lambda: handles["a"].usage.generated > 60)
    handles["b"] = model.stream("b", 500)
    model.driver.round()
    assert [entry for entry in model.loop.log if " x" in entry][-1].startswith("b x")
    model.loop.log.clear()
    clock.sleep(0.5)
    handles["c"] = model.stream("c", 500)
    model.driver.round()  # b has little in hand
    assert model.loop.log[0].startswith("b x")


def test_many_more_streams_than_a_batch_are_all_fed(clock):
    model = Streaming(clock, 0.004, 40, 4)  # 80 s of audio a second
    handles = {}
    arrivals = iter(range(40))

    def arrive():
        number = next(arrivals, None) if clock.now > 100 + 0.1 * len(handles) else None
        if number is not None:
            handles[f"<{number}>"] = model.stream(f"<{number}>", 250)
        assert not model.scheduler.overloaded
        return False

    clock.sleep(0.01)
    underran = listen(model, clock, handles, arrive)
    assert (len(handles), underran, model.metrics.finished) == (40, set(), {"length": 40})


def test_a_model_is_overloaded_while_it_cannot_feed_its_listeners(clock):
    model = Streaming(clock, 0.03, 8, 2)  # 5 s of audio a second
    handles = {name: model.stream(name, 300) for name in "abc"}
    listen(model, clock, handles, lambda: clock.now > 103)
    assert not model.scheduler.overloaded
    handles |= {name: model.stream(name, 300) for name in "defgh"}
    listen(model, clock, handles, lambda: clock.now > 108)
    assert model.scheduler.overloaded
    for name in "defgh":
        handles[name].cancel()
    listen(model, clock, handles, lambda: clock.now > 111)
    assert not model.scheduler.overloaded and not model.scheduler.idle


def test_streams_with_time_to_spare_wait_for_an_event_loop_that_is_behind(clock, monkeypatch):
    monkeypatch.setattr(pacing, "_MOST_UNDELIVERED", 1)
    monkeypatch.setattr(pacing, "_LATE", 0)
    model = Streaming(clock, 0.0001, 2, 2)
    handles = [model.async_stream(name, 300) for name in "ab"]
    for _ in range(50):
        model.driver.round()
    waited_at = handles[0].usage.generated
    assert 1.5 < waited_at * FRAME < 4
    for handle in handles:
        list(iter(handle._poll, None))
    model.driver.round()
    assert handles[0].usage.generated > waited_at


def test_pieces_that_were_only_just_given_hold_no_stream_back(clock):
    model = Streaming(clock, 0.003, 40, 40)
    handles = [model.async_stream(f"<{number}>", 96) for number in range(40)]
    launch = model.loop.launch

    def read_and_launch(runs, steps):
        """An event loop gets to its pieces only once the next batch is chosen."""
        for handle in handles:
            list(iter(handle._poll, None))
        return launch(runs, steps)

    model.loop.launch = read_and_launch
    for _ in range(12):
        model.driver.round()
    assert {handle.usage.generated for handle in handles} == {96}


def test_a_shared_round_fills_its_batch_and_takes_fewer_steps(clock, monkeypatch):
    monkeypatch.setattr(pacing, "_ROUND_SAMPLES", 60)
    model = Streaming(clock, 0.001, 20, 20)
    handles = [model.stream(f"<{number}>", 100) for number in range(20)]
    model.driver.round()
    assert {handle.usage.generated for handle in handles} == {3}


def test_a_first_piece_outlasts_the_longest_recent_round(clock, monkeypatch):
    monkeypatch.setattr(pacing, "_ROUND", 0.001)
    model = Streaming(clock, 0.001, 3, 3)
    running = {name: model.stream(name, 900) for name in "ab"}
    with monkeypatch.context() as slow:
        slow.setattr(model.codec, "launch", lambda spans, launch=model.codec.launch: clock.sleep(0.1) or launch(spans))
        model.driver.round()
    listen(model, clock, running, lambda: running["a"].usage.generated > 30)
    assert next(iter(model.stream("c", 50))).seconds > 0.2


def test_readers_that_have_stalled_neither_hold_up_a_listener_nor_overload_the_model(clock):
    model = Streaming(clock, 0.03, 8, 1)  # under 3 s of audio a second
    stalled = [model.async_stream(name, 900) for name in "abcdefg"]
    listen(model, clock, {}, lambda: clock.now > 101.5)
    assert model.scheduler.overloaded
    listen(model, clock, {}, lambda: False)
    assert not model.scheduler.overloaded
    paused_at = [handle.usage.generated for handle in stalled]
    assert max(paused_at) * FRAME < 6  # what this model makes in the 2 s that a reader may rest
    listener = {"l": model.async_stream("l", 100)}
    assert listen(model, clock, listener, lambda: model.scheduler.overloaded) == set()
    assert listener["l"].done and [handle.usage.generated for handle in stalled] == paused_at


def test_a_slow_reader_that_goes_on_loses_no_frame(clock):
    model = Streaming(clock, 0.03, 1, 1)
    handle = model.async_stream("s", 300)
    pieces = []
    pauses = 0
    while not handle.done:
        listen(model, clock, {}, lambda: False)
        pauses += not handle.done
        pieces.append(handle._poll())
    pieces += iter(handle._poll, None)
    assert pauses > 1
    assert torch.cat([piece.waveform for piece in pieces], dim=1).tolist() == [list(range(300))]


def test_one_stalled_stream_ends_its_chunk_for_a_request_that_wants_a_slot(clock):
    model = Streaming(clock, 0.03, 3, 1)
    stalled = [model.async_stream(name, 200) for name in "abc"]
    listen(model, clock, {}, lambda: False)
    paused_at = [handle.usage.generated for handle in stalled]
    clock.sleep(10)
    model.submit("w", 5).result()
    assert sum(handle.usage.generated > before for handle, before in zip(stalled, paused_at, strict=True)) == 1


def test_a_failure_reaches_a_stream_whose_audio_was_still_in_the_codec(clock, monkeypatch):
    model = Streaming(clock, 0.003, 2, 2)
    short = model.stream("s", 20)
    long = model.stream("l", 50)
    while len(model.scheduler.free_slots) != 1:
        model.driver.round()
    assert not short.done
    monkeypatch.setattr(model.loop, "launch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.driver.round()
    assert short.failure is long.failure is not None
    assert model.scheduler.idle


@pytest.mark.parametrize("stops_at", [0, 1, 5, 30])
def test_frames_that_were_decoded_before_their_stop_was_known_are_not_heard(clock, monkeypatch, stops_at):
    monkeypatch.setattr(FakeJob, "next_run", lambda job, slots: FakeRun(job.name, 99, 0, slots, stops_at=stops_at))
    model = Streaming(clock, 0.003, 2, 2)
    for handle in [model.stream(name, 99) for name in "ab"]:
        pieces = list(handle)
        assert torch.cat([piece.waveform for piece in pieces], dim=1).tolist() == [list(range(stops_at))]
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]


def test_a_caller_who_waits_for_the_whole_goes_before_a_stream_with_time_to_spare(clock):
    model = Streaming(clock, 0.001, 2, 1)
    handles = {"s": model.stream("s", 500)}
    listen(model, clock, handles, lambda: handles["s"].usage.generated > 60)
    before = handles["s"].usage.generated
    model.submit("w", 40).result()
    assert handles["s"].usage.generated == before


def test_a_request_with_no_audio_ends_without_waiting_for_the_codec(clock):
    model = Streaming(clock, 0.05, 2, 2)
    stream = model.stream("s", 100)
    next(iter(stream))
    codes = model.submit("c", 1)
    model.driver.round()
    assert model.loop.log[-2:] == ["sc x1", "decode"] and codes.done
    assert torch.cat([piece.waveform for piece in stream], dim=1).tolist() == [list(range(1, 100))]


def test_a_loop_may_have_several_calls_of_prefill_between_the_steps_of_a_stream(clock, monkeypatch):
    monkeypatch.setattr(FakeLoop, "prefill_calls", 2)
    model = Streaming(clock, 0.05, 2, 2)
    stream = model.stream("s", 100)
    next(iter(stream))
    model.loop.log.clear()
    model.submit("p", 1, prefill=3).wait()
    work = [entry for entry in model.loop.log if " " in entry]
    assert work == ["prefill p", "prefill p", "s x1", "prefill p", "sp x1"]
