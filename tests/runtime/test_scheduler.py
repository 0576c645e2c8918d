"""Requests among others: joining, sharing, looping and being cancelled."""

import math
import random
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GREEDY, NANO, NANO_DATA, TEXT, assert_within, free_slots, tokenizer_of

import framekiln
from framekiln.runtime.codecs.causal import CausalCodec
from framekiln.runtime.scheduling.sinks import CodesSink
from framekiln.runtime.stepwise import repetition
from framekiln.runtime.stepwise.engine import Engine
from framekiln.runtime.text.sentences import whole_sentences
from framekiln.runtime.voice import RecentVoices

TEXTS = (TEXT, "Bring bread.", "Sing hills the speech fires. Frame my after a glow. We hear birds at the old river.")
VOICE = framekiln.Voice(NANO_DATA["reference.codes"])


def frames(count, **more):
    return {"seed": 1, "min_frames": count, "max_frames": count} | more


@pytest.fixture
def load(built, nano_options, device):
    return lambda **options: framekiln.load(
        built("nano", NANO / "checkpoint", device=device, **nano_options), **options
    )


@pytest.fixture
def calls(monkeypatch):
    """Each chunk of prefill, and the number of runs in each launch, in order."""
    seen, prefill, launch = [], Engine.prefill, Engine.launch
    monkeypatch.setattr(Engine, "prefill", lambda *given: seen.append("prefill") or prefill(*given))
    monkeypatch.setattr(Engine, "launch", lambda *given: seen.append(len(given[1])) or launch(*given))
    return seen


def random_request(draw):
    sampling = {"seed": draw.randrange(3), "temperature": draw.choice([0, 1, 4]), "top_p": draw.choice([0.7, 1])}
    shape = {"max_frames": draw.randint(1, 20), "n_vq": draw.choice([3, 6]), "max_text_tokens": draw.choice([0, 12])}
    guided = {"neutral": "Plain."} if not shape["max_text_tokens"] and draw.random() < 0.3 else {}
    return draw.choice(TEXTS), sampling | shape | guided | {"voice": draw.choice([None, VOICE])}


@pytest.mark.parametrize("seed", range(6))
def test_a_request_is_the_same_among_others_that_come_and_go(load, nano, seed):
    draw = random.Random(seed)
    model = load(slots=draw.choice([2, 3, 7]), prefill_chunk=draw.choice([9, 512]))
    scheduler, entered = model._scheduler, []
    for _ in range(14):
        text, given = random_request(draw)
        (request,) = model._requests(text, given, audio=True, streamed=draw.random() < 0.5)
        scheduler.submit(request)
        entered.append((request, text, given))
        for _ in range(draw.randrange(4)):
            model._driver.round()
        if draw.random() < 0.25:
            scheduler.cancel(draw.choice(entered)[0])
    model._driver.wait(lambda: scheduler.idle)
    assert free_slots(model) == list(range(model.slots))
    assert sum(model.metrics.finished.values()) == 14
    kept = [entry for entry in entered if entry[0].finish_reason != "cancelled"]
    assert len(kept) > 7
    for request, text, given in kept:
        assert torch.equal(CodesSink(request.job).result(()).codes, nano.generate(text, **given).codes)
        alone = nano.speak(text, **given)
        assert request.finish_reason == alone.finish_reason
        assert_within(torch.cat([piece.waveform for piece in request.pieces], dim=1), alone.waveform, 1e-6)


def test_a_long_prompt_does_not_stall_a_stream(load, calls):
    model = load(prefill_chunk=16)
    stream = model.stream(TEXT, **frames(60))
    next(stream)
    calls.clear()
    model.generate(NANO_DATA["voice_clone.input"][:81], **frames(1))
    assert calls == ["prefill", 1] * 4 + ["prefill", 2]


def test_candidates_share_a_prefill(load):
    model, rows = load(), NANO_DATA["plain_en.input"]
    together = model.generate(rows, n=3, **frames(5, temperature=9))
    assert (model.metrics.prefilled_rows, model.metrics.reused_rows) == (len(rows) - 1, 2 * (len(rows) - 1))
    for output, alone in zip(together, load(slots=1).generate(rows, n=3, **frames(5, temperature=9)), strict=True):
        assert torch.equal(output.codes, alone.codes)


def test_slots_are_refilled_and_the_tail_moves_to_a_smaller_bucket(load):
    model = load()
    model.generate_many([{"prompt": TEXT, **frames(count)} for count in (20, 4, 4, 6)])
    metrics = model.metrics
    assert (metrics.refills, metrics.useful_steps, dict(metrics.finished)) == (4, 34, {"length": 4})
    assert metrics.scheduled_steps == 3 * 4 + 3 * 6 + 1 * 10


def test_a_long_text_runs_as_a_batch_and_makes_room_for_others(load, calls):
    model, text = load(), "Fires sing red. " * 9
    given = frames(8, voice=VOICE, max_text_tokens=9)
    assert len(model.spoken_text(text, **given)) == 9
    model.speak(text, **given)
    assert [count for count in calls if count != "prefill"] == [3, 3, 3]
    assert [index for index, _ in model.as_completed([text, "Sing."], **given)] == [1, 0]


def test_ten_times_the_text_takes_ten_times_the_steps_and_no_more_memory(load):
    model, given, taken = load(), frames(4, voice=VOICE, max_text_tokens=9), []
    for repeats in (6, 60):
        before = model.metrics.scheduled_steps
        model.speak("Fires sing red. " * repeats, **given)
        taken.append((model.metrics.scheduled_steps - before, model.resident_bytes))
    assert taken[1] == (10 * taken[0][0], taken[0][1])


def test_a_closed_stream_frees_its_slot_at_once(load):
    model = load(slots=1)
    stream = model.stream(TEXT, **frames(100))
    next(stream)
    stream.close()
    assert (free_slots(model), dict(model.metrics.finished), model.metrics.useful_steps) == ([0], {"cancelled": 1}, 1)


def test_a_stream_that_nobody_reads_rests_until_its_slot_is_wanted(load, monkeypatch):
    monkeypatch.setattr("framekiln.runtime.scheduling.requests._MOST_UNREAD", 0.4)
    model = load(slots=2)
    stream = model.stream(TEXT, **frames(40))
    first = next(stream)
    model.generate(TEXT, **frames(30))
    if model.device.type == "cpu":
        assert model.metrics.useful_steps == 7 + 30
    assert model.metrics.useful_steps < 40 + 30  # a GPU's pieces follow the clock, and come a round later
    model.generate(TEXT, neutral="Plain.", **frames(2))  # takes both slots
    whole = torch.cat([piece.waveform for piece in (first, *stream)], dim=1)
    assert_within(whole, model.speak(TEXT, **frames(40)).waveform, 0)


def test_a_long_stream_that_nobody_reads_gives_its_slot_up(load, monkeypatch):
    monkeypatch.setattr("framekiln.runtime.scheduling.requests._MOST_UNREAD", 0.4)
    model = load(slots=1)
    stream = model.stream("Fires sing red. " * 40, **frames(10, max_text_tokens=9))
    next(stream)
    model.generate(TEXT, **frames(2))
    unheard = 0 if model.device.type == "cpu" else 10  # a chunk, which may start while the last is in the codec
    assert model.metrics.useful_steps in (10 + 2, 10 + unheard + 2)
    assert sum(piece.waveform.shape[1] for piece in stream) == 399 * 192 + 39 * 960


def test_a_shared_transcript_goes_with_the_shared_voice_alone(nano):
    other = framekiln.Voice(NANO_DATA["reference_mono.codes"])
    shared, own = nano.generate_many(
        [TEXT, {"prompt": TEXT, "voice": other}], voice=VOICE, transcript="Hi. ", **frames(4)
    )
    assert torch.equal(shared.codes, nano.generate(TEXT, voice=VOICE, transcript="Hi. ", **frames(4)).codes)
    assert torch.equal(own.codes, nano.generate(TEXT, voice=other, **frames(4)).codes)


def test_a_failed_round_ends_its_requests_and_frees_their_slots(load, monkeypatch):
    model = load()
    stream = model.stream(TEXT, **frames(40))
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(CausalCodec, "launch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.speak(TEXT, **frames(9))
    with pytest.raises(framekiln.Error, match="ZeroDivisionError"):
        list(stream)
    assert (len(free_slots(model)), model.speak(TEXT, **frames(3)).finish_reason) == (3, "length")


@pytest.fixture
def never_stopping(load):
    """Its stop head never fires, and with one codebook a small model soon repeats itself."""
    model = load()
    with model._executor.active():
        model._executor.weight("decision.head").zero_()
    return model


def test_the_default_limit_follows_the_text(never_stopping):
    output = never_stopping.generate("Hi", temperature=9, stop_temperature=0)
    tokens = len(tokenizer_of(never_stopping).encode("Hi"))
    assert (len(output.codes), output.finish_reason) == (125 + 12 * tokens, "length")


def test_an_exact_loop_is_stopped_wherever_the_polls_fall(never_stopping):
    with never_stopping._executor.active():
        never_stopping._executor.weight("local.norm").zero_()  # every frame is now the same
    rows = NANO_DATA["plain_en.input"][:9]
    others = [{"prompt": rows, **frames(count)} for count in (3, 5, 11)]
    for outputs in (never_stopping.generate_many([rows, *more], **GREEDY) for more in ([], others)):
        assert (len(outputs[0].codes), outputs[0].finish_reason) == (80, "repetition")
    assert len(never_stopping.generate(rows, min_frames=100, **GREEDY).codes) == 112
    audio = never_stopping.speak("Hi", **GREEDY)
    assert (audio.waveform.shape[1], audio.finish_reason) == (80 * 192, "repetition")


def test_what_counts_as_a_loop_of_tokens():
    assert repetition.TOKENS.end(list(range(4000)), 0) is None
    assert repetition.TOKENS.end([1, 2, 3] * 1000, 0) == 1040
    assert repetition.TOKENS.end([*range(500), *list(range(200)) * 9], 0) == 16 * math.ceil((500 + 8 * 200) / 16)
    assert repetition.TOKENS.end(list(range(257)) * 20, 0) is None


def test_the_last_frame_is_always_heard(nano):
    assert [nano.speak(TEXT, **frames(count)).waveform.shape[1] for count in range(1, 25)] == [
        192 * n for n in range(1, 25)
    ]


def test_results_as_they_complete(nano):
    def items():
        yield from (TEXT, "...", {"prompt": TEXT, "top_p": 7})
        while True:
            yield {"prompt": "Sing.", **frames(2)}

    results = nano.as_completed(items(), audio=True, **frames(9))
    found = dict(next(results) for _ in range(30))
    results.close()
    assert ("nothing to say" in str(found[1]), "top_p" in str(found[2])) == (True, True)
    assert_within(found[0].waveform, nano.speak(TEXT, **frames(9)).waveform, 1e-6)
    assert len(free_slots(nano)) == 3


def test_text_that_arrives_piece_by_piece(nano):
    sentences, read = ["Kiln fires warm old lamps.", "Hi. We sail at 3.5 knots!"], []

    def words():
        for word in " ".join(sentences).split(" "):
            read.append(word)
            yield word + " "

    stream = nano.stream(words(), **frames(5, **GREEDY))
    pieces = [next(stream)]
    assert read[-1] == "Hi."
    pieces += stream
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    first = nano.generate(sentences[0], **frames(5, **GREEDY)).codes
    second = nano.speak(sentences[1], framekiln.Voice(first), **frames(5, **GREEDY)).waveform
    wanted = torch.cat((nano.decode(first).waveform, torch.zeros(2, 576), second), dim=1)
    assert_within(torch.cat([piece.waveform for piece in pieces], dim=1), wanted, 5e-5)
    with pytest.raises(framekiln.Error, match="empty"):
        list(nano.stream(iter([" "])))
    with pytest.raises(framekiln.Error, match="whole text"):
        nano.stream(["Hello."], n=2)


WORDS = ("river", "We", "3.5", ".", "...", "?", '."', " ", " ", "\n", "今天很好", "。", "」", "🌧")


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS), max_size=40).map("".join))
def test_sentences_lose_nothing_however_the_text_is_divided(text):
    sentences = list(whole_sentences([text]))
    assert list(whole_sentences(text)) == sentences
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert sum(sentence.count("3.5") for sentence in sentences) == text.count("3.5")


def test_a_normaliser_rewrites_the_text(run, cpu_bundle, cpu_nano, tmp_path, monkeypatch):
    def spell(text):
        return text.replace("2", "two")

    found, wanted = (
        cpu_nano.generate("2 birds", normalize=spell, **frames(4)),
        cpu_nano.generate("two birds", **frames(4)),
    )
    assert torch.equal(found.codes, wanted.codes)
    with pytest.raises(framekiln.Error, match="normalize failed"):
        cpu_nano.generate(TEXT, normalize=int)
    monkeypatch.setattr(sys.modules[__name__], "spell", spell, raising=False)
    arguments = (
        "speak",
        cpu_bundle,
        "2 birds",
        "-o",
        tmp_path / "o.wav",
        "--max-frames",
        1,
        "--show-text",
        "--normalize",
    )
    assert run(*arguments, f"{__name__}:spell").err.startswith("two birds\n")
    assert "MODULE:FUNCTION" in run(*arguments, "absent:spell", status=2).err


def test_clips_are_known_by_their_samples(load, tmp_path, monkeypatch):
    model, encoded, encode = load(), [], CausalCodec.encode
    monkeypatch.setattr(CausalCodec, "encode", lambda *given: encoded.append(1) or encode(*given))
    for name, path in (("reference", "a.wav"), ("reference_mono", "a.wav"), ("reference", "b.wav")):
        (tmp_path / path).write_bytes((NANO / f"{name}.wav").read_bytes())
        voice = model.encode_voice(tmp_path / path, transcript=path)
        assert (voice.codes.tolist(), voice.transcript) == (NANO_DATA[f"{name}.codes"].tolist(), path)
        voice.codes.zero_()
    assert len(encoded) == 2


def test_the_least_recently_used_voice_is_forgotten():
    voices, encoded = RecentVoices(2), []
    for level in (1, 2, 1, 3, 1, 2):
        voices.get(torch.full((1, 4), float(level)), lambda waveform: encoded.append(int(waveform[0, 0])))
    assert encoded == [1, 2, 3, 2]
