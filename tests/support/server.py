"""A live server on loopback, and plain clients of its HTTP and its sockets."""

import base64
import http.client
import io
import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import av
import numpy as np
import openai
import soxr
from websockets.sync.client import connect

import framekiln
from framekiln.runtime.server.app import create_app
from framekiln.runtime.server.listener import Listener
from support import NANO

KEY = "s3cret"
FIXED = {"seed": 1, "min_frames": 20, "max_frames": 20}
LONG = {"input": "Fires sing red. " * 200, "min_frames": 100, "max_frames": 100, "response_format": "pcm"}
CLIP = NANO / "reference.wav"
CARTESIA = "/tts/websocket"
REALTIME = "/v1/realtime?model=any"


class Server:
    def __init__(self, port, model=None, service=None, process=None):
        self.port = port
        self.model = model
        self.service = service
        self.process = process

    @contextmanager
    def open(self, body=None, path="/v1/audio/speech", key=KEY, method=None, headers=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            headers = {"authorization": f"Bearer {key}"} | (headers or {})
            connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
            with closing(connection.getresponse()) as response:
                yield response

    def ask(self, *arguments, **options):
        with self.open(*arguments, **options) as response:
            return response.status, response.read()

    def client(self):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=KEY, max_retries=0)

    def upload(self, name, clip=CLIP, **fields):
        return self.client().audio.voices.create(
            name=name, consent="cons_1", audio_sample=clip.read_bytes(), extra_body=fields
        )

    def metric(self, name):
        found = re.search(rf"^framekiln_{re.escape(name)} (.+)$", self.ask(path="/metrics")[1].decode(), re.MULTILINE)
        return float(found[1]) if found else 0.0

    @contextmanager
    def socket(self, path=CARTESIA, key=KEY, **options):
        headers = {"x-api-key": key} if key else {}
        url = f"ws://127.0.0.1:{self.port}{path}"
        with connect(url, additional_headers=headers, proxy=None, close_timeout=0.2, **options) as connection:
            yield Socket(connection)

    @contextmanager
    def raw(self, content=b""):
        """A connection with a small window, that has sent some bytes and reads nothing by itself."""
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(60)
            connection.connect(("127.0.0.1", self.port))
            connection.sendall(content)
            yield connection


class Socket:
    def __init__(self, connection):
        self.connection = connection

    def send(self, **message):
        self.connection.send(json.dumps(message))

    def say(self, context, text, more=False, **fields):
        """A message of Cartesia's."""
        self.send(context_id=context, transcript=text, **{"continue": more}, **fields)

    def respond(self, text, **fields):
        """A message of Realtime's."""
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        self.send(type="response.create", response={"conversation": "none", "input": [item], **fields})

    def receive(self, timeout=60):
        return json.loads(self.connection.recv(timeout))

    def until(self, *types):
        """The messages up to and with the next of one of these types."""
        messages = [self.receive()]
        while messages[-1]["type"] not in types:
            messages.append(self.receive())
        return messages

    def hear(self):
        """The audio up to the next end of a context or a response, which must be a good one."""
        messages = self.until("done", "response.done", "error")
        assert messages[-1]["type"] != "error", messages[-1]
        return audio_of(messages)


def audio_of(messages):
    return b"".join(base64.b64decode(message.get("data") or message.get("delta") or "") for message in messages)


def post(body, path="/v1/audio/speech", length=None):
    """The bytes of a request."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: test\r\nx-api-key: {KEY}\r\ncontent-length: {length or len(content)}\r\n\r\n"
    return head.encode() + content


@contextmanager
def serving(model, **options):
    """In a thread of this process. `model` may be a bundle."""
    if not isinstance(model, framekiln.Model):
        model = framekiln.load(model)
    app = create_app(model, **{"api_key": KEY} | options)
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(256)
        server = Listener(app, drain=5)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Server(listener.getsockname()[1], model, app.state.service)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def commanded(bundle, *options, **process_options):
    """`framekiln serve`, in a process of its own."""
    command = [sys.executable, "-m", "framekiln", "serve", bundle, "--port", "0", "--api-key", KEY, *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **process_options) as process:
        try:
            yield Server(int(re.search(r"http://127\.0\.0\.1:(\d+)", process.stdout.readline())[1]), process=process)
        finally:
            process.kill()


def decoded(content, **options):
    """Mono samples at 24 kHz."""
    with av.open(io.BytesIO(content), **options) as file:
        resampler = av.AudioResampler("flt", "mono", 24000)
        parts = [part.to_ndarray()[0] for frame in (*file.decode(audio=0), None) for part in resampler.resample(frame)]
    return np.concatenate(parts)


def as_pcm(audio):
    return soxr.resample(audio.waveform.clamp(-1, 1).mean(0).numpy(), audio.sample_rate, 24000)
