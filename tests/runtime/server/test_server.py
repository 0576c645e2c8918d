"""A live server on loopback, and the clients that people point at it."""

import base64
import gc
import http.client
import io
import json
import random
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import openai
import pytest
import soundfile
import torch
from support import TEXT, assert_within, engine_of, eventually, free_slots
from support.server import CLIP, FIXED, KEY, LONG, as_pcm, commanded, decoded, serving

import framekiln
from framekiln.runtime.execution.graphs import Graphs
from framekiln.runtime.server.encoding.formats import FORMATS
from framekiln.runtime.server.service import Limits


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voices")
    shutil.copy(CLIP, folder / "anna.wav")
    return folder


@pytest.fixture(scope="module")
def server(cpu_bundle, voices):
    with serving(cpu_bundle, voices=voices, limits=Limits(body=100_000, queue=16)) as server:
        yield server


def samples_of(content):
    return torch.from_numpy(soundfile.read(io.BytesIO(content), dtype="float32")[0]).T


def test_the_openai_client(server, cpu_nano):
    speech = server.client().audio.speech
    found = speech.create(model="tts-1", voice="anna", input=TEXT, response_format="wav", extra_body=FIXED).content
    assert_within(samples_of(found), cpu_nano.speak(TEXT, CLIP, **FIXED).waveform.clamp(-1, 1), 1e-4)
    with pytest.raises(openai.BadRequestError, match="Did you mean 'anna'"):
        speech.create(model="tts-1", voice="ana", input=TEXT)
    with pytest.raises(openai.AuthenticationError):
        server.client().with_options(api_key="wrong").audio.speech.create(model="tts-1", voice="alloy", input=TEXT)


def test_a_request_shaped_as_pipecat_s(server, cpu_nano):
    create = server.client().audio.speech.with_streaming_response.create
    with create(
        model="gpt-4o-mini-tts", voice="alloy", input=TEXT, response_format="pcm", extra_body=FIXED
    ) as response:
        assert response.headers["transfer-encoding"] == "chunked"
        found = np.frombuffer(b"".join(response.iter_bytes(1024)), "<i2") / 32768
    wanted = as_pcm(cpu_nano.speak(TEXT, **FIXED))
    assert (len(found), found.std()) == (len(wanted), pytest.approx(wanted.std(), rel=0.1))
    assert np.corrcoef(found, wanted)[0, 1] > 0.95


def test_a_request_shaped_as_livekit_s(server):
    assert server.ask(path="/", key="")[0] == 200
    request = {"model": "gpt-4o-mini-tts", "voice": "ash", "input": TEXT, "response_format": "mp3", "speed": 1.0}
    with server.open(request | FIXED | {"stream_format": "sse"}) as response:
        assert response.headers["content-type"] == "text/event-stream"
        *deltas, done = (json.loads(event[6:]) for event in response.read().split(b"\n\n") if event)
    assert {event["type"] for event in deltas} == {"speech.audio.delta"}
    assert (done["type"], done["usage"]["output_tokens"], done["finish_reason"]) == ("speech.audio.done", 20, "length")
    assert 0 <= len(decoded(b"".join(base64.b64decode(event["audio"]) for event in deltas))) / 24000 - 1.6 < 0.25


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("name", ["mp3", "opus", "aac", "flac", "wav"])
def test_every_format_holds_the_audio(server, cpu_nano, name, stream):
    with server.open({"input": TEXT, "response_format": name, "stream": stream} | FIXED) as response:
        assert response.headers["x-finish-reason"] == (None if stream else "length")
        found = decoded(response.read())
    wanted = as_pcm(cpu_nano.speak(TEXT, **FIXED))
    delay = np.correlate(found, wanted).argmax()  # a lossy encoder pads both ends
    assert np.corrcoef(found[delay : delay + len(wanted)], wanted)[0, 1] > 0.8


@pytest.mark.parametrize("rate", [8000, 48000])
@pytest.mark.parametrize("name", ["mp3", "opus", "aac", "flac", "wav", "pcm", "mulaw", "alaw"])
def test_every_format_at_the_lowest_and_the_highest_rate(server, cpu_nano, name, rate):
    content = server.ask({"input": TEXT, "response_format": name, "sample_rate": rate} | FIXED)[1]
    bare = {"pcm": "s16le", "mulaw": "mulaw", "alaw": "alaw"}
    if name in bare:
        assert len(content) == 1.6 * rate * (2 if name == "pcm" else 1)
        found = decoded(content, format=bare[name], options={"sample_rate": str(rate)})
    else:
        with av.open(io.BytesIO(content)) as file:
            assert file.streams.audio[0].rate == (48000 if name == "opus" else rate)  # Opus always decodes at that
        found = decoded(content)
    wanted = as_pcm(cpu_nano.speak(TEXT, **FIXED))
    delay = np.correlate(found, wanted).argmax()
    assert np.corrcoef(found[delay : delay + len(wanted)], wanted)[0, 1] > 0.8


@pytest.mark.parametrize("codec", ["mulaw", "alaw"])
def test_companding_keeps_the_sign_and_size_of_every_sample(codec):
    samples = torch.arange(-32768, 32769) / 32768
    content = FORMATS[codec].encoder(streamed=True).feed(framekiln.Audio(samples[None], 8000, "stop"))
    with av.open(io.BytesIO(content), format=codec) as file:
        found = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)]) / 32768
    np.testing.assert_allclose(found, samples, rtol=1 / 30, atol=16 / 32768)


def test_hints_that_the_model_has_no_use_for_are_named_and_synonyms_are_taken(server):
    request = {"input": TEXT, "response_format": "pcm", "seed": 1, "min_frames": 3}
    with server.open(request | {"instructions": "Sound calm.", "max_new_tokens": 3}) as response:
        assert (response.status, response.headers["x-ignored-fields"]) == (200, "instructions")
        assert response.read() == server.ask(request | {"max_frames": 3})[1]
    assert server.ask(request | {"language": "en", "max_frames": 3})[0] == 200


@pytest.mark.parametrize("text", ["🙂", "...", "---", "* * *", "```\n```"])
@pytest.mark.parametrize("name", ["pcm", "mp3"])
def test_nothing_to_say_is_a_short_silence(server, text, name):
    status, content = server.ask({"input": text, "response_format": name})
    samples = np.frombuffer(content, "<i2") if name == "pcm" else decoded(content)
    assert (status, 0.1 < len(samples) / 24000 < 0.5, samples.any()) == (200, True, False)


@pytest.mark.parametrize("speed", [0.25, 0.8, 4])
def test_speed(server, speed):
    request = {"input": TEXT, "response_format": "pcm", "speed": speed, "min_frames": 100, "max_frames": 100}
    assert len(server.ask(request)[1]) / 48000 == pytest.approx(8 / speed, rel=0.03)


@pytest.mark.parametrize("speed", [1.5, 4])
def test_one_frame_at_speed_is_still_a_sound_file(server, speed):
    assert decoded(server.ask({"input": TEXT, "speed": speed, "max_frames": 1, "seed": 1})[1]).any()


def test_voices(server, cpu_nano, voices):
    def speak(**fields):
        return server.ask({"input": TEXT, "response_format": "wav", "stream": False} | FIXED | fields)

    wanted = cpu_nano.speak(TEXT, CLIP, "We hear birds. ", **FIXED).waveform.clamp(-1, 1)
    url = "data:audio/wav;base64," + base64.b64encode(CLIP.read_bytes()).decode()
    assert_within(samples_of(speak(ref_audio=url, ref_text="We hear birds. ")[1]), wanted, 1e-4)

    def upload(name):
        form = {"body": {"name": name, "ref_text": "We hear birds. "}, "files": [("audio_sample", CLIP.read_bytes())]}
        options = {"headers": {"Content-Type": "multipart/form-data"}}
        return server.client().post("/audio/voices", cast_to=object, options=options, **form)

    assert_within(samples_of(speak(voice={"id": upload("ben")["id"]})[1]), wanted, 1e-4)
    assert json.loads(server.ask(path="/v1/audio/voices")[1])["voices"] == ["anna", "ben"]
    assert framekiln.Voice.load(voices / "ben.voice").transcript == "We hear birds. "
    for name, refusal in (("anna", openai.ConflictError), ("../ben", openai.BadRequestError)):
        with pytest.raises(refusal):
            upload(name)
    statuses = [server.ask(path=f"/v1/audio/voices/{name}", method="DELETE")[0] for name in ("ben", "ben", "anna")]
    assert (statuses, speak(voice="ben")[0]) == ([200, 404, 404], 400)


BAD = [
    (b"{", 400, "Invalid JSON"),
    (b"[]", 400, "object"),
    ({}, 400, "input: Field required"),
    ({"input": ""}, 400, "is empty"),
    ({"input": "a" * 4097}, 400, "takes 4096"),
    ({"input": TEXT, "temprature": 1}, 400, "Did you mean 'temperature'"),
    ({"input": TEXT, "top_p": 7}, 400, "top_p must be"),
    ({"input": TEXT, "speed": 9}, 400, "speed"),
    ({"input": TEXT, "response_format": "midi"}, 400, "'pcm'"),
    ({"input": TEXT, "sound_event": "A bell."}, 400, "does not take sound_event"),
    ({"input": TEXT, "sample_rate": 4000}, 400, "sample_rate: Input should be greater than or equal to 8000"),
    ({"input": TEXT, "response_format": "opus", "sample_rate": 22050}, 400, "Choose from: 8000, 12000"),
    ({"input": TEXT, "voice": {"id": 7}}, 400, "voice"),
    ({"input": TEXT, "ref_text": "a" * 4097}, 400, "ref_text: String should have at most 4096"),
    ({"input": TEXT, "top_k": ["a"] * 10_000}, 400, "top_k takes"),
    ({"input": TEXT} | dict.fromkeys(map(str, range(5000)), 0), 400, "fields that are unknown"),
    (b'{"input": "\\ud800"}', 400, "UTF-8"),
    (b'{"top_k": ' + b"[" * 50_000, 400, "one JSON object"),
    ({"input": TEXT, "guidance": 2}, 400, "Leave guidance out"),
    ({"input": TEXT, "voice": str(CLIP)}, 400, "Unknown voice"),
    ({"input": TEXT, "ref_audio": str(CLIP)}, 400, "data URL"),
    ({"input": TEXT, "ref_audio": "data:audio/wav;base64,AAAA"}, 400, "as audio"),
    ({"input": TEXT, "ref_audio": "A" * 100_000}, 413, "100000 bytes"),
]


@pytest.mark.parametrize(("body", "status", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_requests(server, body, status, message):
    found, content = server.ask(body)
    error = json.loads(content)["error"]
    assert (found, set(error), message in error["message"]) == (status, {"message", "type", "param", "code"}, True)


def test_a_body_of_unstated_length_is_bounded_too(server):
    assert server.ask([b"A" * 60_000] * 2)[0] == 413


def test_a_probe_may_ask_for_the_head(server):
    assert server.ask(path="/health", method="HEAD") == (200, b"")


def test_a_damaged_voice_shows_no_path(server, voices):
    (voices / "torn.voice").write_bytes(b"torn")
    status, content = server.ask({"input": TEXT, "voice": "torn"})
    (voices / "torn.voice").unlink()
    assert (status, b"is damaged" in content, str(voices).encode() in content) == (400, True, False)


def test_a_full_queue_and_callers_who_hang_up(cpu_bundle):
    with serving(cpu_bundle, limits=Limits(queue=1)) as server:
        with server.model._driver._lock._lock, ThreadPoolExecutor() as pool:  # the scheduler stands still meanwhile
            callers = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(4)]
            for count, caller in enumerate(callers, start=1):
                caller.request("POST", "/v1/audio/speech", json.dumps(LONG), {"authorization": f"Bearer {KEY}"})
                eventually(lambda count=count: len(server.model._scheduler._arriving) == count)
            assert pool.submit(server.ask, {"input": TEXT}).result()[0] == 429
        callers[0].getresponse().read(1)
        for caller in callers:
            caller.sock.shutdown(socket.SHUT_RDWR)
            caller.close()
        eventually(lambda: server.model.metrics.finished["cancelled"] == 4)
        assert (len(free_slots(server.model)), server.ask({"input": TEXT} | FIXED)[0]) == (3, 200)
        assert b'framekiln_refused_total{status="429"} 1' in server.ask(path="/metrics")[1]


def test_a_failure_is_a_500_or_an_aborted_stream(cpu_bundle):
    with serving(cpu_bundle) as server:
        with server.open(LONG) as response:
            with server.model._driver._lock._lock, torch.inference_mode():
                server.model._executor.weight("local.norm").fill_(torch.nan)
            with pytest.raises(http.client.IncompleteRead):
                response.read()
        status, content = server.ask({"input": TEXT})
        assert (status, b"NaN" in content, server.ask(path="/ready")[0]) == (500, True, 200)


def test_a_server_is_ready_again_once_its_model_works(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine_of(server.model), "launch", lambda *_: 1 / 0)
        assert server.ask({"input": TEXT})[0] == 500
        eventually(lambda: server.ask(path="/ready")[0] == 503)
    eventually(lambda: server.ask(path="/ready")[0] == 200)
    assert server.ask({"input": TEXT, "speed": None} | FIXED)[0] == 200


def test_a_thousand_mixed_requests(server, cpu_nano, monkeypatch):
    texts = [TEXT, "Bring bread.", "Sing."]
    wanted = {
        (text, count): cpu_nano.speak(text, seed=count, min_frames=count, max_frames=count).waveform.clamp(-1, 1)
        for text in texts
        for count in (1, 2, 3)
    }
    monkeypatch.delattr(Graphs, "capture")
    monkeypatch.delattr(torch._C._aoti, "AOTIModelPackageLoader")
    before = server.model.metrics.finished.copy()

    def request(number):
        draw = random.Random(number)
        kind = draw.choices(["good", "bad", "hang-up"], [7, 2, 1])[0]
        if kind == "bad":
            body, status, _ = draw.choice(BAD)
            assert server.ask(body)[0] == status
        elif kind == "hang-up":
            with server.open(LONG | {"input": LONG["input"][:400]}) as response:
                assert response.read(1)
        else:
            text, count = draw.choice(list(wanted))
            body = {"input": text, "seed": count, "min_frames": count, "max_frames": count, "response_format": "wav"}
            assert_within(samples_of(server.ask(body)[1]), wanted[text, count], 1e-4)
        return kind

    kinds, held = [], []
    for numbers in (range(500), range(500, 1000)):
        with ThreadPoolExecutor(6) as pool:
            kinds += pool.map(request, numbers)
        eventually(lambda: server.service.open == 0 and server.model._scheduler.idle)
        gc.collect()
        held.append((len(gc.get_objects()), server.model.resident_bytes))
    assert server.model.metrics.finished - before == {
        "length": kinds.count("good"),
        "cancelled": kinds.count("hang-up"),
    }
    assert held[1][0] - held[0][0] < 500
    assert (held[1][1], len(free_slots(server.model))) == (held[0][1], 3)


def test_the_command_drains_on_sigterm(cpu_bundle):
    with commanded(cpu_bundle) as server:
        with server.open(LONG | {"input": LONG["input"][:400], "seed": 0, "stream_format": "sse"}) as response:
            server.process.send_signal(signal.SIGTERM)
            assert b"speech.audio.done" in response.read()
        assert server.process.wait(60) == 0


def test_what_the_command_refuses(run, server, cpu_bundle, text_bundle):
    assert "Cannot listen" in run("serve", cpu_bundle, "--port", server.port, status=2).err
    assert "text model" in run("serve", text_bundle, "--port", 0, status=2).err
    assert "key is empty" in run("serve", cpu_bundle, "--port", 0, "--api-key", "", status=2).err


@pytest.mark.parametrize("pace", [(), ("--paced",)], ids=["back to back", "paced"])
def test_bench_with_concurrency(run, cpu_bundle, pace):
    loads = json.loads(run("bench", cpu_bundle, "--concurrency", "1,3", *pace, "--steps", 4, "--json").out)
    assert [load["streams"] for load in loads] == [1, 3]
    assert all(0 < load["first_audio_ms"] <= load["first_audio_p95_ms"] for load in loads)
