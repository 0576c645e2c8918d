"""Text that goes into a running request word by word."""

import asyncio
import threading
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_within, free_slots, job_of, name_of, tokenizer_of
from support.hybrid_models import eager
from support.qwen3_tts import BASE, BOUNDS, CASES, CLIP, CUSTOM, DATA, ROOT, settings_of

import framekiln
from framekiln.runtime.scheduling.pacing import Pacing

STREAMED = [case for case in CASES["end_to_end"] if case["settings"]["streaming_text"]]
LONG = {"seed": 3, "min_frames": 16, "max_frames": 16}
WORDS = ["the", "kiln's", "warm,", "rain.", "42", "don't", "你好，世界。", "(shelf)", "a\nbird", "café", " ", "iPhone!"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda name: eager(ROOT / name, tmp_path_factory.mktemp(name), context=256))


def joined(pieces):
    return torch.cat([piece.waveform for piece in pieces], dim=1)


def words_of(text):
    return [f"{word} " for word in text.split(" ")]


@pytest.mark.parametrize("case", STREAMED, ids=name_of)
@pytest.mark.parametrize("divide", [words_of, list], ids=["words", "letters"])
def test_fed_text_gives_upstreams_audio(models, case, divide):
    pieces = list(models(case["checkpoint"]).stream(divide(case["text"]), **settings_of(case)))
    assert_within(joined(pieces)[0], DATA[case["expected_waveform"]], BOUNDS["waveform_abs"])
    assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [
        "stop" if case["stops_by_itself"] else "length"
    ]


@settings(max_examples=6, deadline=None)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=4), st.integers(1, 9))
def test_any_division_gives_the_audio_of_the_whole_text(models, words, size):
    model = models(CUSTOM)
    text = " ".join(["So", *words])
    frames = len(tokenizer_of(model).encode(text)) + 2  # a run that ends before its text cannot name the rest
    given = {"seed": 3, "min_frames": frames, "max_frames": frames}
    whole = model.speak(text, streaming_text=True, **given)
    pieces = list(model.stream([text[start : start + size] for start in range(0, len(text), size)], **given))
    assert torch.equal(joined(pieces), whole.waveform)
    assert [segment for piece in pieces for segment in piece.segments] == list(whole.segments)


def test_audio_comes_before_the_sentence_ends(models):
    events = []

    def written():
        for word in words_of("The kiln is warm and the birds wait for rain"):
            events.append("word")
            yield word

    for _ in models(CUSTOM).stream(written(), **LONG):
        events.append("audio")
    assert events[:2] == ["word", "audio"]
    events.clear()
    for _ in models(CUSTOM).stream(written(), streaming_text=False, **LONG):
        events.append("audio")
    assert events.index("audio") == 10


def test_a_request_that_waits_for_text_holds_up_no_other(models):
    model = models(CUSTOM)
    wanted = model.speak("The kiln is warm.", streaming_text=True, **LONG).waveform
    with model.submit(**LONG) as handle:
        handle.feed("The kiln ")
        next(iter(handle))
        model.speak("Birds wait.", **LONG)
        assert not handle.done and not model.overloaded
        handle.feed("is warm.")
        handle.close()
        assert torch.equal(handle.result().waveform, wanted)


def test_waiting_for_what_only_this_thread_could_feed_is_an_error(models, monkeypatch):
    model = models(CUSTOM)
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    with model.submit(**LONG) as first, model.submit(**LONG) as second:
        for handle in (first, second):
            handle.feed("The kiln ")
            with pytest.raises(framekiln.Error, match="waits for more text"):
                list(handle)
        with pytest.raises(framekiln.Error, match="held by requests that wait"):
            model.speak("Birds wait.")
    assert len(free_slots(model)) == 2


def test_a_guided_request_that_lacks_its_second_slot_is_an_error_too(models, monkeypatch):
    model = models(CUSTOM)
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    with model.submit(**LONG) as handle:
        handle.feed("The kiln ")
        next(iter(handle))
        with pytest.raises(framekiln.Error, match="held by requests that wait"):
            model.speak("Birds wait.", instruction="Slowly.", guidance=2)


def test_a_wait_for_a_slot_to_decode_in_does_not_spin(models, monkeypatch):
    model = models(CUSTOM)
    pauses = []
    with model.submit(**LONG) as first, model.submit(**LONG) as second:
        for handle in (first, second):
            handle.feed("The ")
            next(iter(handle))
        while model._driver.round():
            pass
        monkeypatch.setattr("time.sleep", pauses.append)
        assert model._driver.run(lambda: model._scheduler.reserve(object())) is None
    assert pauses


def test_frames_are_not_held_back_for_a_longer_piece_while_the_text_stalls(models, monkeypatch):
    """A GPU's codec mixes streams, and its pieces are as long as the scheduler asks."""
    monkeypatch.setattr(Pacing, "piece_steps", lambda *_, **__: 16)
    model = models(CUSTOM)
    with model.submit(**LONG) as handle:
        handle.feed("The kiln is ")
        assert handle._poll() is None
        (request,) = handle._requests
        request.sink._mixes = True
        while model._driver.round():
            pass
        assert request.job.waiting and 0 < request.job.runs[0].length < 16
        samples = sum(piece.waveform.shape[1] for piece in request.pieces)
        assert samples == request.job.runs[0].length * model.manifest.plan.codec.hop


def test_a_row_of_marks_that_the_prompt_cuts_short_loses_no_word(models):
    text = f"So {'* ' * 16}the birds wait."
    with models(CUSTOM).submit(seed=0, max_frames=2) as handle:
        list(handle.pieces(text))
        (request,) = handle._requests
    assert request.job.open_tape.entries == job_of(models(CUSTOM), text, {"streaming_text": True}).tapes[0].tolist()


def test_a_first_run_that_fills_its_room_is_still_the_voice_of_the_next(models):
    def first_job(**settings):
        with models(BASE).submit(seed=0, **settings) as handle:
            handle.feed("birds " * 100)
            next(iter(handle))
            (request,) = handle._requests
            while models(BASE)._driver.round():
                pass
        return request.job

    frames = len(first_job(max_frames=1).chunks[0].text)  # a byte takes about a frame
    assert len(first_job(min_frames=frames, max_frames=frames).as_voice()["voice"].codes) == frames


def test_a_task_feeds_while_another_reads(models):
    model = models(BASE)
    given = {"voice": CLIP, "transcript": "the clay is warm.", **LONG}
    text = "Small birds wait on the long shelf before the rain comes today."

    async def talk():
        async def write():
            for word in words_of(text):
                await asyncio.sleep(0.01)
                handle.feed(word)
            handle.close()

        with model.submit(**given) as handle:
            writing = asyncio.create_task(write())
            pieces = [piece async for piece in handle]
            await writing
        return pieces

    assert torch.equal(joined(asyncio.run(talk())), model.speak(text, **given).waveform)


@pytest.mark.parametrize("size", [7, 1000])
@pytest.mark.parametrize(
    ("text", "first_ends"),
    [
        ("The kiln is warm today. " * 20, "today."),
        ("birds " * 100, "birds"),
        ("One.\n\nTwo more.\r\n \r\n\r\nThree.\n\n", "One."),
        ("好" * 200, "好"),
    ],
    ids=["sentences", "words", "paragraphs", "unbroken"],
)
def test_a_long_text_goes_on_in_further_runs_and_loses_no_word(models, text, first_ends, size):
    jobs = {}
    reasons = []
    with models(CUSTOM).submit(seed=0, min_frames=2, max_frames=2) as handle:
        for piece in handle.pieces(text[start : start + size] for start in range(0, len(text), size)):
            jobs |= {id(request.job): request.job for request in handle._requests}
            reasons.append(piece.finish_reason)
    texts = [job.chunks[0].text for job in jobs.values()]
    assert "".join("".join(texts).split()) == "".join(text.split())
    assert len(texts) == 3 and texts[0].endswith(first_ends)
    assert reasons == [None] * (len(reasons) - 1) + ["length"]


def test_a_run_that_stops_before_its_text_ends_keeps_the_pause_after_that_text(models):
    text = "The kiln is warm and birds wait.\n\nRain."
    given = {"seed": 1, "min_frames": 2, "max_frames": 2}
    whole = models(CUSTOM).speak(text, streaming_text=True, **given).waveform
    assert torch.equal(joined(models(CUSTOM).stream(list(text), **given)), whole)
