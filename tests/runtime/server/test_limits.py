"""Clients that ask too much, stall or leave, and what the others see meanwhile."""

import os
import random
import signal
import socket as sockets
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support import TEXT, eventually, free_slots
from support.server import CARTESIA, LONG, REALTIME, audio_of, commanded, post, serving
from websockets.exceptions import ConnectionClosed

import framekiln
from framekiln.runtime.server.limits import Limits

SHORT = {"input": TEXT, "response_format": "pcm", "min_frames": 2, "max_frames": 2}
WAITING = {"more": True, "max_buffer_delay_ms": 60_000, "min_frames": 2, "max_frames": 2}
SLOW = {"min_frames": 100, "max_frames": 100}


@pytest.fixture(scope="module")
def model(cpu_bundle):
    return framekiln.load(cpu_bundle)


@pytest.fixture(scope="module")
def impatient(model):
    with serving(model, limits=Limits(queue=1, stall=1, idle=1, message=20_000)) as server:
        yield server


def closing_of(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.until("nothing")
    return closed.value.rcvd.code, closed.value.rcvd.reason


def trickle_until_closed(connection, byte):
    """What the server answered. It never waits as long as the server would for one byte."""
    connection.settimeout(0.05)
    answer = b""
    deadline = time.monotonic() + 60
    with suppress(ConnectionError):
        while time.monotonic() < deadline:
            connection.sendall(byte)
            with suppress(TimeoutError):
                answer += connection.recv(4096)
    assert time.monotonic() < deadline
    return answer


def test_deadlines_are_on_the_whole_head_and_the_whole_body(impatient):
    cases = [
        (b"", b"\r\n", b""),
        (b"GET /health HTTP/1.1\r\nslow: ", b"a", b""),
        (b"GET /health HTTP/1.1\r\n\r\n", b"\r\n", b"HTTP/1.1 200"),
        (post(b"{", length=10_000), b" ", b"HTTP/1.1 408"),
        (post(b"{", "/tts/bytes", length=10**9), b" ", b"HTTP/1.1 413"),
    ]
    with ExitStack() as stack, ThreadPoolExecutor(len(cases)) as pool:
        connections = [stack.enter_context(impatient.raw(start)) for start, _, _ in cases]
        answers = pool.map(trickle_until_closed, connections, [byte for _, byte, _ in cases])
        assert [answer[:12] for answer in answers] == [wanted for _, _, wanted in cases]
    assert impatient.service.body_bytes == 0


def test_silent_connections_and_slow_bodies_take_no_place_and_are_dropped(impatient):
    with ExitStack() as stack:
        silent = [stack.enter_context(impatient.raw()) for _ in range(130)]
        for _ in range(10):
            stack.enter_context(impatient.raw(post(b"{", length=100)))
        assert impatient.ask(SHORT)[0] == 200
        assert {connection.recv(1) for connection in silent} == {b""}


def test_a_head_has_a_size(impatient):
    with impatient.raw(b"GET /health HTTP/1.1\r\nlarge: ") as connection, pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"a" * 100_000)


def test_clients_that_never_read_lose_their_places_and_their_connections(impatient):
    def is_reset(connection):
        with suppress(ConnectionError):
            connection.send(b"\r\n")
            return False
        return True

    with ExitStack() as stack:
        deaf = [stack.enter_context(impatient.raw(post(LONG))) for _ in range(3)]
        socket = stack.enter_context(impatient.socket(sock=stack.enter_context(impatient.raw()), max_queue=1))
        socket.say("a", LONG["input"], **SLOW)
        eventually(lambda: impatient.service.open == 4)
        eventually(lambda: impatient.service.open == 0 and not impatient.service.sockets)
        eventually(lambda: len(free_slots(impatient.model)) == 3)
        eventually(lambda: all(map(is_reset, deaf)))


def test_contexts_and_requests_share_the_queue(model):
    with serving(model, limits=Limits(queue=1)) as server, server.socket() as socket:
        for key in "abcde":
            socket.say(key, "Bring", **WAITING)
        error = socket.receive()
        assert (error["context_id"], error["status_code"], server.ask(SHORT)[0]) == ("e", 429, 429)
        with server.socket(REALTIME) as other:
            other.respond(TEXT)
            assert other.until("error")[-1]["error"]["type"] == "rate_limit_error"
        socket.say("a", " bread.")
        assert (len(socket.hear()), server.ask(SHORT)[0]) == (7680, 200)


def test_an_overloaded_model_takes_no_new_stream(impatient, monkeypatch):
    monkeypatch.setattr(framekiln.Model, "overloaded", True)
    assert [impatient.ask(SHORT | {"stream": stream})[0] for stream in (True, False)] == [429, 200]
    with impatient.socket() as socket:
        socket.say("a", TEXT)
        assert socket.receive()["status_code"] == 429


def test_a_context_that_gets_no_text_ends_and_then_its_idle_socket_closes(impatient):
    with impatient.socket() as socket:
        socket.say("a", "Bring", **WAITING)
        *chunks, error = socket.until("error")
        assert (len(audio_of(chunks)), error["context_id"], error["status_code"]) == (7680, "a", 408)
        assert closing_of(socket) == (1000, "This socket had no context for 1 s. Connect again.")


def test_empty_messages_keep_no_context_open(impatient):
    def has_ended():
        socket.say("a", " ", **WAITING)
        with suppress(TimeoutError):
            return socket.receive(0.05)["status_code"] == 408

    with impatient.socket() as socket:
        eventually(has_ended)


@pytest.mark.parametrize("path", [CARTESIA, REALTIME])
def test_a_message_that_is_too_large_closes_its_socket(impatient, path):
    with impatient.socket(path) as socket:
        socket.say("a", "a" * 20_000)
        code, reason = closing_of(socket)
    assert (code, "20000" in reason) == (1009, True)


def test_too_many_contexts_close_their_socket(model):
    with serving(model, limits=Limits(contexts=2)) as server, server.socket() as socket:
        for key in "abc":
            socket.say(key, "Bring", **WAITING)
        error = socket.receive()
        assert (error["context_id"], "may have 2 contexts" in error["error"]) == ("c", True)
        assert closing_of(socket) == (1008, error["error"])
        eventually(lambda: server.service.open == 0)


@pytest.mark.parametrize("route", ["http", "socket"])
def test_slow_intake_holds_nobody_up_and_ends_when_its_client_leaves(model, route):
    started = threading.Event()
    ended = threading.Event()

    def normalize(text):
        try:
            while "slow" in text:
                started.set()
                time.sleep(0.01)
        finally:
            if "slow" in text:
                ended.set()
        return text

    with serving(model, normalize=normalize) as server:
        with server.raw(post({"input": "slow"})) if route == "http" else server.socket() as client:
            if route == "socket":
                client.say("a", "slow")
            assert started.wait(60)
            assert (server.ask(SHORT)[0], ended.is_set()) == (200, False)
        assert ended.wait(60)
        eventually(lambda: server.service.open == 0)
        assert server.ask(SHORT)[0] == 200


STUCK = """
import pathlib, time
def text(words):
    if "stuck" in words:
        pathlib.Path(__file__).with_name("stuck").touch()
        time.sleep(600)
    return words
"""


def test_sigterm_drains_contexts_and_outwaits_no_intake(cpu_bundle, tmp_path):
    (tmp_path / "slow.py").write_text(STUCK)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    options = ["--drain", 4, "--normalize", "slow:text", "--allow-origin", "https://example.org"]
    with (
        commanded(cpu_bundle, *options, env=environment, stderr=subprocess.PIPE) as server,
        server.socket(origin="https://example.org") as idle,
        server.socket() as busy,
        server.raw(post({"input": "stuck"})) as stuck,
    ):
        busy.say("a", "Bring", **WAITING)
        eventually(lambda: (tmp_path / "stuck").exists() and server.metric("open_requests") == 2)
        server.process.send_signal(signal.SIGTERM)
        assert closing_of(idle)[0] == 1012
        busy.say("b", TEXT)
        assert busy.receive()["status_code"] == 503
        busy.say("a", " bread.")
        assert (len(busy.hear()), closing_of(busy)[0]) == (7680, 1012)
        assert (stuck.recv(12), server.process.wait(60)) == (b"HTTP/1.1 503", 0)
        log = server.process.stderr.read()
    assert ('"context": "a", "status": 200' in log, "Traceback" in log, "bread" in log) == (True, False, False)


def mixed_request(server, number):
    """One of each kind of client, by chance. Those that stay check their audio's length."""
    draw = random.Random(number)
    frames = draw.randint(1, 3)
    route = draw.choice(["http", "bytes", "cartesia", "realtime"])
    leaves = route == "realtime" or draw.random() < 0.2  # nothing in Realtime says how long to speak
    settings = SLOW if leaves else {"min_frames": frames, "max_frames": frames}
    if route in ("cartesia", "realtime"):
        with server.socket(CARTESIA if route == "cartesia" else REALTIME) as socket:
            if route == "cartesia":
                socket.say("a", TEXT[:9], more=True, max_buffer_delay_ms=60_000, **settings)
                socket.say("a", TEXT[9:])
            else:
                socket.respond(LONG["input"][:400])
            if not leaves:
                assert len(socket.hear()) == 3840 * frames
            elif draw.random() < 0.5:
                socket.until("chunk", "response.output_audio.delta")
                socket.connection.socket.shutdown(sockets.SHUT_RDWR)
        return
    path, body = ("/tts/bytes", {"transcript": TEXT}) if route == "bytes" else ("/v1/audio/speech", SHORT)
    if leaves:
        with server.raw(post(body | settings, path)) as connection:
            connection.recv(draw.randint(0, 1))
    else:
        status, content = server.ask(body | settings, path)
        assert (status, len(content)) == (200, 3840 * frames)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts descriptors as Linux lists them")
def test_mixed_requests_with_hang_ups_leave_nothing_behind(model, monkeypatch):
    monkeypatch.setattr(framekiln.Model, "overloaded", False)

    def held():
        return len(list(Path("/proc/self/fd").iterdir())), threading.active_count()

    def settled():
        return not (server.service.open or server.service.sockets) and server.model._scheduler.idle

    with serving(model) as server:
        assert server.ask(SHORT)[0] == 200
        descriptors, threads = held()
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(mixed_request, [server] * 200, range(200)))
        eventually(settled)
        eventually(lambda: held()[0] <= descriptors and held()[1] <= threads)
        assert len(free_slots(model)) == 3
