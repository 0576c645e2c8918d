"""A request's handle, on a loop that only counts."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually
from support.fake_loop import FakeModel

import framekiln
from framekiln.runtime.scheduling.incremental_text import IncrementalText


def samples(pieces):
    return [sample for piece in pieces for sample in piece.waveform[0].tolist()]


def test_nothing_runs_until_someone_waits_and_the_result_has_what_was_read():
    model = FakeModel()
    handle = model.submit("a", 50, streamed=True)
    assert (model.loop.log, handle.done) == ([], False)
    assert samples([next(iter(handle)), next(iter(handle))]) == [0, 1]
    assert samples([handle.result()]) == samples([handle.result()]) == list(range(50))
    assert (handle.done, handle.usage.generated, list(handle)) == (True, 50, [])


def test_without_keep_there_is_no_result():
    with pytest.raises(framekiln.Error, match="keep=False"):
        FakeModel().submit("a", 2, keep=False).result()


def test_cancelling_frees_the_slot_and_ends_the_pieces():
    model = FakeModel(slots=1)
    handle = model.submit("a", 50, streamed=True)
    model.run_all()
    handle.cancel()
    assert (model.scheduler.free_slots, model.metrics.finished, list(handle)) == ([0], {"cancelled": 1}, [])
    with pytest.raises(framekiln.Error, match="cancelled"):
        handle.result()


def test_one_that_was_done_keeps_its_result_when_cancelled():
    model = FakeModel()
    with model.submit("a", 3) as handle:
        handle.wait()
    assert (list(handle), samples([handle.result()])) == ([], [0, 1, 2])


def test_a_cancel_during_a_round_takes_effect_as_it_ends():
    model = FakeModel(slots=1)
    handle = model.submit("a", 50)
    model.driver.round()
    assert model.driver.run(lambda: handle.cancel() or model.scheduler.free_slots) == []
    assert model.scheduler.free_slots == [0]


def test_a_dropped_handle_is_cancelled():
    model = FakeModel(slots=1)
    next(iter(model.submit("a", 50, streamed=True)))
    model.submit("b", 1).result()
    assert (model.loop.log, model.metrics.finished) == (["a x1", "b x1"], {"cancelled": 1, "length": 1})


@pytest.mark.parametrize("size", [1, 7, 99])
def test_fed_text_is_spoken_a_sentence_at_a_time(size):
    model = FakeModel()
    handle = model.submit_fed()
    text = "Kiln fires warm old lamps.  Hi. We sail at 3.5 knots! Bring bread"
    for start in range(0, len(text), size):
        handle.feed(text[start : start + size])
    handle.close()
    assert [piece.finish_reason for piece in handle] == [None] * 6 + ["length"]
    assert model.sentences == [
        ("Kiln fires warm old lamps.", None),
        ("Hi. We sail at 3.5 knots!", "K"),
        ("Bring bread", "K"),
    ]
    assert (samples([handle.result()]), handle.usage.generated) == ([0, 1] * 3, 6)


def test_text_that_cannot_be_fed():
    model = FakeModel()
    closed = model.submit_fed()
    closed.close()
    cancelled = model.submit_fed()
    cancelled.cancel()
    for handle, text, message in (
        (closed, "More.", "was closed"),
        (cancelled, "More.", "was cancelled"),
        (model.submit("a", 1), "More.", "whole text"),
        (model.submit_fed(), b"More.", "must be a string"),
    ):
        with pytest.raises(framekiln.Error, match=message):
            handle.feed(text)


def test_waiting_for_text_that_nobody_could_feed(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    handle = FakeModel().submit_fed()
    handle.feed("Bring bread")
    with pytest.raises(framekiln.Error, match=r"Call close\(\)"):
        handle.result()
    handle.close()
    assert samples([handle.result()]) == [0, 1]


@pytest.mark.parametrize(("ending", "heard"), [("close", 4), ("cancel", 2)])
def test_another_thread_wakes_a_reader_that_waits_for_text(ending, heard):
    handle = FakeModel().submit_fed()
    pieces = []
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: [pieces.append(piece) for piece in handle])
        handle.feed("Kiln fires warm old lamps. Bring")
        eventually(lambda: len(pieces) == 2)
        getattr(handle, ending)()
        reading.result(60)
    assert len(samples(pieces)) == heard


async def read(handle):
    return samples([piece async for piece in handle])


def test_async_readers_share_batches_and_the_event_loop_runs_no_round():
    model = FakeModel(slots=3)
    threads = set()
    launch = model.loop.launch
    model.loop.launch = lambda *given: threads.add(threading.current_thread()) or launch(*given)

    async def main():
        handles = [model.submit(name, 100, streamed=True) for name in "abcdefgh"]
        return await asyncio.wait_for(asyncio.gather(*map(read, handles)), 60)

    assert asyncio.run(main()) == [list(range(100))] * 8
    assert max(len(entry.split()[0]) for entry in model.loop.log) == 3
    assert len(threads) == 1 and threading.current_thread() not in threads


def test_an_async_reader_waits_for_text_and_hears_of_a_cancel():
    model = FakeModel()

    async def main():
        fed = model.submit_fed()
        starved = model.submit_fed()
        readers = asyncio.gather(read(fed), read(starved))
        for word in ("Kiln fires warm ", "old lamps. Bring ", "bread."):
            await asyncio.sleep(0)
            fed.feed(word)
        fed.close()
        starved.cancel()
        return await asyncio.wait_for(readers, 60)

    assert asyncio.run(main()) == [[0, 1, 0, 1], []]


def test_an_async_reader_hears_of_a_failure():
    model = FakeModel()
    model.loop.launch = lambda *_: 1 / 0
    handle = model.submit("a", 2)
    with pytest.raises(framekiln.Error, match="ZeroDivisionError"):
        asyncio.run(asyncio.wait_for(read(handle), 60))
    assert isinstance(handle.failure, ZeroDivisionError)


def test_changing_a_piece_leaves_the_result_alone():
    handle = FakeModel().submit("a", 20, streamed=True)
    for piece in handle:
        piece.waveform.zero_()
    assert samples([handle.result()]) == list(range(20))


def test_a_cancel_just_before_the_reader_looks_for_text_speaks_nothing_more(monkeypatch):
    model = FakeModel()
    handle = model.submit_fed()
    handle.feed("Bring bre")
    look = IncrementalText.next_request
    monkeypatch.setattr(IncrementalText, "next_request", lambda text: handle.cancel() or look(text))
    assert (list(handle), model.sentences) == ([], [])
