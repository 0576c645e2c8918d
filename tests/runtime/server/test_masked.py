"""A masked model behind the server: it takes instructions, needs transcripts, and gives a chunk in one piece."""

import pytest
from support import omnivoice
from support.server import audio_of, serving

AGENTS_SDK = "You will receive partial sentences. Do not complete the sentence, just read out the text."
QUICK = {"steps": 2, "postprocess": False}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(omnivoice.eager(tmp_path_factory.mktemp("omnivoice"))) as server:
        yield server


def speak(server, **fields):
    with server.open({"input": "Bring bread.", "response_format": "pcm"} | QUICK | fields) as response:
        return response.status, response.headers["x-ignored-fields"], len(response.read())


def test_an_agent_s_boilerplate_is_no_description_of_a_voice(server):
    assert speak(server, voice="ash", instructions=AGENTS_SDK, language="Auto")[:2] == (200, "instructions, language")
    assert speak(server, voice="ash", instructions="female", language="en-GB")[:2] == (200, None)
    assert speak(server, voice="ash", instructions="femail")[0] == 400


def test_each_description_has_a_speaker_of_its_own(server):
    own = server.service.voices.own
    assert own("male") is own("male")
    assert own("male").codes.tolist() != own(None).codes.tolist()


def test_speed_applies_to_a_given_length_too(server):
    lengths = [speak(server, frames=25, speed=speed)[2] for speed in (1, 2)]
    assert lengths[1] == pytest.approx(lengths[0] / 2, abs=2)


def test_a_context_gets_a_long_piece_a_second_at_a_time(server):
    with server.socket() as socket:
        socket.say("a", "Bring bread.", duration=2.5, add_timestamps=True, **QUICK)
        *chunks, times, _ = socket.until("done", "error")
    assert [len(audio_of([chunk])) for chunk in chunks[:-1]] == [48000, 48000]
    assert times["word_timestamps"]["words"] == ["Bring", "bread."]
