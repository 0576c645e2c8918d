"""The clients of `bench --concurrency`. Run as a module, this is one process of them, which never imports torch.

It reads a `Crowd` from standard input, prints a line once each client has been timed enough, and when standard input
closes prints its `Findings`.
"""

import base64
import http.client
import io
import json
import random
import sys
import threading
import time
import wave
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from typing import TYPE_CHECKING, Literal

import msgspec

if TYPE_CHECKING:
    from websockets.sync.client import ClientConnection

Protocol = Literal["http", "websocket"]
_RATE = 24000  # of pcm
_UTTERANCES = 3  # that each client is timed on
_CLIP_SECONDS = 10
_RETRY = 1.0  # seconds after a refusal, as the server's header asks


class Crowd(msgspec.Struct, frozen=True):
    """`size` clients in all, of which this process has `clients`. Times are by `time.monotonic`."""

    port: int
    text: str
    frames: int
    size: int = 1
    clients: tuple[int, ...] = (0,)
    first_number: int = 0  # of the texts, which all differ
    begins: float = 0.0
    ramp: float = 0.0  # seconds over which the clients arrive
    period: float = 0.0  # from a client's request to its next, if they are paced
    new_voices: float = 0.0  # this and the next are shares of the requests
    hang_ups: float = 0.0
    protocol: Protocol = "http"


class Heard(msgspec.Struct):
    real_time_factor: float
    first_audio_ms: float
    underran: bool
    new_voice: bool


class Findings(msgspec.Struct):
    heard: list[Heard]
    audio_rate: float  # seconds a second, from when all had arrived
    refused: int
    failure: str | None


class _Message(msgspec.Struct):
    type: str
    context_id: str | None = None
    data: bytes = b""
    status_code: int = 0
    message: str = ""


class _BusyError(Exception):
    """The server has no room."""


class _Process:
    def __init__(self, crowd: Crowd) -> None:
        self._crowd = crowd
        self._full = crowd.begins + crowd.ramp
        self._ended = threading.Event()
        self._enough = {client: threading.Event() for client in crowd.clients}
        self._heard: list[Heard] = []
        self._arrivals: list[tuple[float, float]] = []  # when each piece came, and its seconds
        self._refusals: list[float] = []
        self._failure: str | None = None

    def run(self) -> Findings:
        """Unpaced clients are timed only under the full load: from when all have arrived, and all go on to the end."""
        with ThreadPoolExecutor(len(self._enough)) as pool:
            pool.map(self._client, self._enough)
            for event in self._enough.values():
                event.wait()
            print(flush=True)
            sys.stdin.read()
            paced_for = (_UTTERANCES - 1) * self._crowd.period  # after which the first to arrive has left
            ended = self._full + paced_for if paced_for else time.monotonic()
            self._ended.set()
        seconds = sum(length for at, length in self._arrivals if self._full <= at <= ended)
        return Findings(self._heard, seconds / max(ended - self._full, 1e-9), len(self._refusals), self._failure)

    def _client(self, client: int) -> None:
        crowd = self._crowd
        arrives = crowd.begins + crowd.ramp * client / crowd.size
        enough = self._enough[client]
        timed = 0
        connection = _Connection(crowd)
        try:
            for turn in count():
                if self._ended.wait(arrives + crowd.period * turn - time.monotonic()) or self._failure:
                    return
                counts = not enough.is_set() and (crowd.period or time.monotonic() > self._full)
                heard = self._ask(connection, crowd.first_number + client + crowd.size * turn)
                if counts and heard:
                    self._heard.append(heard)
                    timed += 1
                if timed == _UTTERANCES:
                    enough.set()
                    if crowd.period:
                        return
        except Exception as error:
            self._failure = str(error) or repr(error)
        finally:
            enough.set()
            connection.close()

    def _ask(self, connection: "_Connection", number: int) -> Heard | None:
        """None for a request that hung up or was refused."""
        crowd = self._crowd
        chance = random.Random(number)
        clip = _new_clip(chance) if chance.random() < crowd.new_voices else None
        hangs_up = chance.random() < crowd.hang_ups
        arrivals = []
        began = time.monotonic()
        try:
            with closing(connection.speak(number, clip)) as pieces:
                for size in pieces:
                    arrivals.append((time.monotonic(), size / (2 * _RATE)))
                    if hangs_up:
                        break
        except _BusyError:
            self._refusals.append(began)
            self._ended.wait(_RETRY)
            return None
        self._arrivals += arrivals
        return None if hangs_up else judge(began, arrivals, new_voice=clip is not None)


def judge(began: float, arrivals: list[tuple[float, float]], *, new_voice: bool) -> Heard:
    """What a player makes of pieces that came at these times and lasted so many seconds."""
    first = arrivals[0][0]
    played = 0.0
    underran = False
    for at, length in arrivals:
        underran = underran or at > first + played
        played += length
    return Heard((arrivals[-1][0] - began) / played, 1e3 * (first - began), underran, new_voice)


class _Connection:
    """Over HTTP each utterance has a connection of its own. A socket stays open, as an agent's does."""

    def __init__(self, crowd: Crowd) -> None:
        self._crowd = crowd
        self._socket: ClientConnection | None = None
        self._opened = ExitStack()

    def speak(self, number: int, clip: str | None) -> Generator[int, None, None]:
        """The number of bytes of each piece of an utterance."""
        crowd = self._crowd
        settings: dict[str, object] = {"seed": number, "min_frames": crowd.frames, "max_frames": crowd.frames}
        text = f"{number} {crowd.text}"
        if crowd.protocol == "http":
            return _over_http(crowd.port, text, settings | ({"ref_audio": clip} if clip else {}))
        if self._socket is None:
            from websockets.sync.client import connect

            address = f"ws://127.0.0.1:{crowd.port}/tts/websocket"
            self._socket = self._opened.enter_context(connect(address, compression=None, proxy=None))
        return _over_websocket(self._socket, str(number), text, settings)

    def close(self) -> None:
        self._opened.close()


def _over_http(port: int, text: str, settings: dict[str, object]) -> Generator[int, None, None]:
    body = json.dumps({"input": text, "response_format": "pcm", **settings})
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/audio/speech", body, {"content-type": "application/json"})
        response = connection.getresponse()
        if response.status == 429:
            raise _BusyError
        if response.status != 200:
            raise RuntimeError(json.load(response)["error"]["message"])
        while chunk := response.read1(2**20):
            yield len(chunk)


def _over_websocket(
    socket: "ClientConnection", context: str, text: str, settings: dict[str, object]
) -> Generator[int, None, None]:
    """Cartesia's protocol."""
    output = {"container": "raw", "encoding": "pcm_s16le", "sample_rate": _RATE}
    request = {"context_id": context, "transcript": text, "continue": False, "output_format": output}
    socket.send(json.dumps(request | {"voice": {"mode": "id", "id": "default"}} | settings))
    try:
        while True:
            message = msgspec.json.decode(socket.recv(), type=_Message)
            if message.context_id != context:  # of one that was cancelled
                continue
            if message.type == "done":
                return
            if message.type == "error":
                raise _BusyError if message.status_code == 429 else RuntimeError(message.message)
            if message.data:
                yield len(message.data)
    except GeneratorExit:
        socket.send(json.dumps({"context_id": context, "cancel": True}))
        raise


def _new_clip(chance: random.Random) -> str:
    """Noise that no other request has, as a data URL. Time does not depend on what a clip says."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes(chance.randbytes(2 * _RATE * _CLIP_SECONDS))
    return f"data:audio/wav;base64,{base64.b64encode(content.getvalue()).decode()}"


if __name__ == "__main__":
    findings = _Process(msgspec.json.decode(sys.stdin.readline(), type=Crowd)).run()
    print(msgspec.json.encode(findings).decode())
