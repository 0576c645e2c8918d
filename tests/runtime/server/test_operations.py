"""Access, the log, the metrics, and what clients probe."""

import json
import logging
import time

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient
from support import TEXT, eventually
from support.server import CARTESIA, FIXED, KEY, REALTIME, serving
from websockets.exceptions import InvalidStatus

import framekiln
from framekiln.runtime.server.app import create_app
from framekiln.runtime.server.limits import Limits

PAGE = "http://localhost:5173"
SHORT = {"input": TEXT, "response_format": "pcm"} | FIXED


@pytest.fixture(scope="module")
def server(cpu_bundle):
    with serving(cpu_bundle, allow_origins=[PAGE + "/"]) as server:
        yield server


@pytest.fixture
def logged(caplog, monkeypatch):
    """Waits for the line of the request with an id."""
    monkeypatch.setattr(logging.getLogger("framekiln.requests"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "framekiln.requests")

    def lines(request_id):
        return [line for line in caplog.messages if line.startswith(f'{{"id": "{request_id}"')]

    def logged(request_id):
        eventually(lambda: lines(request_id))
        return json.loads(lines(request_id)[0])

    return logged


def handshake(server, *arguments, **options):
    try:
        with server.socket(*arguments, **options):
            return 101
    except InvalidStatus as refused:
        return refused.response.status_code


@pytest.mark.parametrize("path", [CARTESIA + "?cartesia_version=1", REALTIME])
def test_a_socket_needs_the_key_and_a_page_its_origin(server, path):
    assert [handshake(server, path, key) for key in (KEY, "wrong", None)] == [101, 401, 401]
    assert handshake(server, f"{path}&api_key={KEY}", None) == 101
    origins = [PAGE, f"http://127.0.0.1:{server.port}", "http://127.0.0.1:1", "https://example.org", "null"]
    assert [handshake(server, path, origin=origin) for origin in origins] == [101, 101, 403, 403, 403]


def test_only_probes_and_pages_need_no_key(server):
    assert {server.ask(path=path, key="")[0] for path in ("/", "/health", "/ready", "/docs", "/openapi.json")} == {200}
    assert {server.ask(path=path, key="")[0] for path in ("/metrics", "/v1/models", "/v1/audio/voices")} == {401}
    assert server.ask({"transcript": TEXT}, f"/tts/bytes?api_key={KEY}", key="")[0] == 401


def test_a_preflight_is_answered_for_an_allowed_origin_alone(server):
    def allowed(origin):
        asked = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        with server.open(method="OPTIONS", key="", headers=asked) as response:
            return response.status, response.headers["access-control-allow-origin"]

    assert [allowed(PAGE), allowed("https://example.org")] == [(200, PAGE), (400, None)]
    with pytest.raises(framekiln.Error, match="not an origin"):
        create_app(server.model, allow_origins=["localhost:5173"])


def test_the_root_is_a_page_for_browsers_and_json_for_probes(server):
    assert server.ask(path="/", headers={"accept": "*/*"}) == (200, b'{"status":"ok"}')
    assert server.ask(path="/", headers={"accept": "text/html,*/*;q=0.8"})[1].startswith(b"<!doctype html>")


def test_the_openapi_description_has_the_bodies(server):
    described = json.loads(server.ask(path="/openapi.json")[1])
    body = described["paths"]["/v1/audio/speech"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert {"input", "sample_rate", "ref_text", "max_frames"} <= body["properties"].keys()
    assert "$ref" not in json.dumps(described["paths"]["/tts/bytes"])
    assert described["security"] == [{"key": []}]


def test_models_are_listed(server):
    (model,) = server.client().models.list()
    assert (model.id, model.object) == (server.model.manifest.plan.family, "model")
    assert server.client().models.retrieve("acme/tts-1").id == "acme/tts-1"
    assert json.loads(server.ask(path="/v1/audio/models")[1])["models"][0]["id"] == model.id


def test_a_line_for_each_request_without_its_text(server, logged, caplog):
    with server.open(SHORT | {"voice": "alloy", "instructions": "A secret."}) as response:
        response.read()
    line = logged(response.headers["x-request-id"])
    wanted = {
        "status": 200,
        "voice": "alloy",
        "finish_reason": "length",
        "audio_seconds": 1.6,
        "ignored": ["instructions"],
    }
    assert line.items() >= wanted.items()
    assert 0 <= line["first_audio_ms"] <= line["total_ms"]
    with server.socket() as socket:
        socket.say("turn\n1", TEXT, **FIXED)
        socket.hear()
        line = logged(socket.connection.response.headers["x-request-id"] + ".1")
    assert (line["context"], line["status"], line["finish_reason"]) == ("turn\n1", 200, "length")
    assert not [line for line in caplog.messages if "Kiln" in line or "secret" in line or "\n" in line]


def test_the_text_is_logged_on_request(server, logged, monkeypatch):
    monkeypatch.setattr(server.service, "log_text", True)
    server.ask(SHORT, headers={"x-request-id": "mine-1"})
    assert logged("mine-1")["text"] == TEXT


def test_refusals_and_faults_have_an_id_and_a_line(server, logged, monkeypatch, caplog):
    monkeypatch.setattr(server.service.voices, "names", lambda: 1 / 0)
    for status, options in ((401, {"key": ""}), (404, {"path": "/nowhere"}), (500, {})):
        with server.open(**{"path": "/v1/audio/voices"} | options, headers={"x-request-id": "not one"}) as response:
            assert (response.status, "message" in json.load(response)["error"]) == (status, True)
        assert logged(response.headers["x-request-id"])["status"] == status
    assert "ZeroDivisionError" in caplog.text


def test_underruns_are_the_server_s_delays_and_not_the_client_s(server, monkeypatch):
    underruns = server.metric("underruns_total")
    admitted = server.metric("queue_seconds_count")
    with server.socket() as socket:
        for _ in range(2):
            socket.say("a", "Sing.", more=True, flush=True, max_frames=1)
            socket.until("flush_done")
            time.sleep(0.4)
    counted = server.metric("underruns_total") - underruns
    round_ = server.model._scheduler.round
    monkeypatch.setattr(server.model._scheduler, "round", lambda: time.sleep(0.3) or round_())
    server.ask(SHORT | {"min_frames": 3, "max_frames": 3})
    assert (counted, server.metric("underruns_total") - underruns) == (0, 1)
    assert server.metric("queue_seconds_count") == admitted + 3
    assert server.metric("queue_seconds_sum") >= 0.3


def test_an_app_that_is_mounted_keeps_its_limits(server):
    outer = FastAPI()
    outer.mount("/speech", create_app(server.model, limits=Limits(message=100), voice_objects=True))
    with TestClient(outer) as client, client.websocket_connect("/speech" + CARTESIA) as socket:
        assert client.get("/speech/v1/audio/voices").json()["voices"] == []
        socket.send_json({"transcript": "a" * 100})
        assert socket.receive()["code"] == 1009
