"""Cartesia's protocol, message by message."""

import io
import json
import shutil
import time
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from support import TEXT, eventually, free_slots
from support.server import CLIP, FIXED, audio_of, decoded, serving

from framekiln.runtime.segments import Segment
from framekiln.runtime.server.limits import Limits
from framekiln.runtime.server.sockets.word_times import word_times

FRAME = 3840  # bytes of pcm
PAUSE = 3 * FRAME
TWO = {"min_frames": 2, "max_frames": 2}
SLOW = {"min_frames": 100, "max_frames": 100}
STORY = "Fires sing red. " * 200


@pytest.fixture(scope="module")
def server(cpu_bundle, tmp_path_factory):
    voices = tmp_path_factory.mktemp("voices")
    shutil.copy(CLIP, voices / "anna.wav")
    with serving(cpu_bundle, voices=voices) as server:
        yield server


@pytest.fixture
def submitted(server, monkeypatch):
    """The text and the settings of each call of `Model.submit`."""
    calls = []
    submit = server.model.submit
    monkeypatch.setattr(server.model, "submit", lambda text, **rest: calls.append((text, rest)) or submit(text, **rest))
    return calls


def test_a_whole_text_sounds_the_same_by_every_route(server):
    wanted = server.ask({"input": TEXT, "voice": "anna", "response_format": "pcm"} | FIXED)[1]
    voice = {"mode": "id", "id": "anna"}
    assert server.ask({"transcript": TEXT, "voice": voice} | FIXED, "/tts/bytes") == (200, wanted)
    with server.socket() as socket:
        socket.say("a", TEXT, voice=voice, language=None, accent="british", generation_config={"volume": 2}, **FIXED)
        *chunks, done = socket.until("done")
    assert (audio_of(chunks), len(wanted)) == (wanted, 20 * FRAME)
    assert {(chunk["type"], chunk["context_id"], chunk["done"]) for chunk in chunks} == {("chunk", "a", False)}
    assert (done["context_id"], done["done"]) == ("a", True)


def test_text_in_pieces_is_spoken_a_sentence_at_a_time_in_one_voice(server, submitted):
    sentences = ["We bring 3.5 loaves to Mrs. Green. ", "She sings of the kiln. ", "Then rain"]
    with server.socket() as socket:
        for sentence in sentences[:2]:
            for character in sentence:
                socket.say("a", character, more=True, add_timestamps=True, max_buffer_delay_ms=60_000, **TWO)
            socket.until("timestamps")  # before any more text is sent
        socket.say("a", sentences[2])
        socket.hear()
    assert [text.strip() for text, _ in submitted] == [sentence.strip() for sentence in sentences]
    (voice,) = {settings["voice"] for _, settings in submitted}
    assert len(voice.codes)


@pytest.mark.parametrize("delay", [0, 50])
def test_an_unfinished_sentence_waits_only_as_long_as_the_client_allows(server, submitted, delay):
    with server.socket() as socket:
        socket.say("a", "Hello there.", more=True, max_buffer_delay_ms=delay, add_timestamps=True, **TWO)
        assert len(audio_of(socket.until("timestamps"))) == 2 * FRAME
        socket.say("a", "Bring bread.", more=True, max_buffer_delay_ms=0)
        socket.say("a", "Sing.", more=True, max_buffer_delay_ms=0)  # Pipecat puts no space between its sentences
        socket.say("a", "")
        assert len(socket.hear()) == 2 * (PAUSE + 2 * FRAME)
    assert [text for text, _ in submitted] == ["Hello there.", "Bring bread.", "Sing."]


@pytest.mark.parametrize("language", [None, "de-DE", "zz"])
def test_the_parts_lose_nothing_however_the_text_is_divided(server, submitted, language):
    text = "# News\n\nMrs. Green has 3.5 loaves, e.g. rye. 雨が降る。\n- warm\n- old\n" + "and so on " * 30
    with server.socket() as socket:
        for key, step in (("a", 1), ("b", 7), ("c", 150)):
            submitted.clear()
            for start in range(0, len(text), step):
                socket.say(key, text[start : start + step], more=True, language=language, max_frames=1)
            socket.say(key, "")
            socket.hear()
            assert "".join("".join(part for part, _ in submitted).split()) == "".join(text.split())


def test_a_flush_is_answered_after_its_audio(server):
    with server.socket() as socket:
        for number in (1, 2):
            socket.say("a", "and so", more=True, flush=True, max_buffer_delay_ms=60_000, **TWO)
            *chunks, flushed = socket.until("flush_done")
            assert (len(audio_of(chunks)), flushed["flush_id"]) == (2 * FRAME, number)


def test_word_times_cover_the_audio_in_the_words_as_written(server):
    sentences = ["We owe $5, <emotion value='sad' />Dr. Green.", "🙂", "Bring **warm** bread."]
    with server.socket() as socket:
        for sentence in sentences:
            socket.say("a", sentence, more=True, max_buffer_delay_ms=0, add_timestamps=True, **FIXED)
        socket.say("a", " ")
        messages = socket.until("done")
    stamps = [message["word_timestamps"] for message in messages if message["type"] == "timestamps"]
    words, starts, ends = ([value for stamp in stamps for value in stamp[name]] for name in ("words", "start", "end"))
    assert words == ["We", "owe", "$5,", "Dr.", "Green.", "🙂", "Bring", "warm", "bread."]
    assert (starts[0], ends[-1]) == (0, pytest.approx(len(audio_of(messages)) / 48000, abs=0.002))
    assert all(earlier <= later for earlier, later in pairwise(np.ravel([starts, ends], order="F")))


def test_chinese_is_timed_by_the_character():
    words = word_times([Segment("你好，AI 世界。", 1, 3)])
    assert [word.text for word in words] == ["你", "好，", "AI", "世", "界。"]
    assert (words[0].start, words[-1].end) == (1, 3)


def test_many_contexts_share_a_socket(server):
    with server.socket() as socket:
        for seed in range(6):
            socket.say(str(seed), TEXT, **FIXED | {"seed": seed})
        messages = [message for _ in range(6) for message in socket.until("done")]
        for seed in range(6):
            socket.say("again", TEXT, **FIXED | {"seed": seed})
            together = audio_of(message for message in messages if message["context_id"] == str(seed))
            difference = np.frombuffer(together, "<i2").astype(int) - np.frombuffer(socket.hear(), "<i2")
            assert abs(difference).max() <= 3


def test_a_cancel_frees_the_slot_and_sends_no_more(server):
    cancelled = server.model.metrics.finished["cancelled"]
    with server.socket() as socket:
        socket.say("a", STORY, **SLOW)
        socket.until("chunk")
        socket.send(context_id="a", cancel=True)
        socket.send(context_id="never heard of", cancel=True)
        socket.say("b", TEXT, **FIXED)
        ids = [message["context_id"] for message in socket.until("done")]
        assert set(ids[ids.index("b") :]) == {"b"}
        assert server.model.metrics.finished["cancelled"] == cancelled + 1
        eventually(lambda: len(free_slots(server.model)) == 3 and server.service.open == 0)


def test_a_context_runs_only_so_far_ahead(cpu_nano):
    with serving(cpu_nano, limits=Limits(ahead=2)) as server, server.socket() as socket:
        began = time.monotonic()
        socket.say("a", STORY, **SLOW)
        seconds = 0
        while seconds < 4:
            seconds += len(audio_of([socket.receive()])) / 48000
            assert seconds <= time.monotonic() - began + 2 + 0.64  # and the piece that was sent last


BAD = [
    ("{", None, "Invalid JSON"),
    (b"\xff\x00", None, "Invalid JSON"),
    ("[]", None, "object"),
    ({"cancel": True}, None, "context_id must be"),
    ({"context_id": ["b"], "transcript": TEXT}, None, "context_id"),
    ({"transcript": TEXT}, None, "context_id: Field required"),
    ({"context_id": "b"}, "b", "transcript: Field required"),
    ({"context_id": "b", "transcript": "a" * 4097}, "b", "takes 4096"),
    ({"context_id": "b", "transcript": TEXT, "voice": {"id": "ana"}}, "b", "Did you mean 'anna'"),
    ({"context_id": "b", "transcript": TEXT, "voice": {"mode": "embedding"}}, "b", "voice.mode: Input should be"),
    ({"context_id": "b", "transcript": TEXT, "output_format": {"sample_rate": 1}}, "b", "output_format.sample_rate"),
    ({"context_id": "b", "transcript": TEXT, "output_format": {"container": "mp3"}}, "b", "'raw'"),
    ({"context_id": "b", "transcript": TEXT, "top_p": 7}, "b", "top_p must be"),
    ({"context_id": "b", "transcript": TEXT, "top_k": ["a"] * 10_000}, "b", "top_k takes"),
]


@pytest.mark.parametrize(("message", "context", "words"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_message_gets_an_error_and_ends_no_other_context(server, message, context, words):
    with server.socket() as socket:
        socket.say("a", "Bring", more=True, max_buffer_delay_ms=60_000, **TWO)
        socket.connection.send(json.dumps(message) if isinstance(message, dict) else message)
        error = socket.receive()
        assert (error["type"], error["context_id"], error["status_code"]) == ("error", context, 400)
        assert words in error["error"]
        assert not {"done", "data"} & error.keys()
        socket.say("a", " bread.")
        assert len(socket.hear()) == 2 * FRAME


def test_text_after_the_last_and_too_much_of_it_are_refused(server):
    with server.socket() as socket:
        socket.say("a", STORY, **SLOW)
        socket.say("a", "More.")
        assert "has had its last text" in socket.until("error")[-1]["error"]
        for _ in range(24):
            socket.say("b", STORY, more=True, **SLOW)
        assert "65536 characters yet to speak" in socket.until("error")[-1]["error"]


@pytest.mark.parametrize("encoding", ["pcm_s16le", "pcm_f32le", "pcm_mulaw", "pcm_alaw"])
def test_encodings_bare_and_in_wav(server, encoding):
    request = {"transcript": TEXT, "voice": "anna"} | FIXED
    wanted = np.frombuffer(server.ask(request, "/tts/bytes")[1], "<i2") / 32768
    with server.socket() as socket:
        socket.send(context_id="a", output_format={"encoding": encoding, "sample_rate": 8000}, **request)
        bare = decoded(socket.hear(), format=encoding.removeprefix("pcm_"), options={"sample_rate": "8000"})
    assert (len(bare), np.abs(bare - wanted).max() < 0.04) == (len(wanted), True)
    in_wav = {"container": "wav", "encoding": encoding, "sample_rate": 16000}
    content = server.ask(request | {"output_format": in_wav}, "/tts/bytes")[1]
    about = soundfile.info(io.BytesIO(content))
    assert (about.samplerate, about.channels) == (16000, 1)
    assert np.corrcoef(decoded(content)[: len(wanted)], wanted)[0, 1] > 0.95


def test_bytes_names_what_it_ignored_and_reads_out_no_markup(server, submitted):
    request = {"transcript": "<spell>ABC</spell>", "language": "en-GB", "a\r\nb": 1, "generation_config": {"volume": 2}}
    with server.open(request | TWO | {"voice": "f786b574-daa5-4673-aa0c-cbe3e8534c02"}, "/tts/bytes") as response:
        assert (response.status, response.headers["x-ignored-fields"]) == (200, "a%0D%0Ab, volume, language")
    assert submitted[0][0].strip() == "ABC"
