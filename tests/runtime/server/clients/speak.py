"""Voice agents' own clients, pointed at a server on loopback. It runs in the environment of requirements.txt.

Standard input is a JSON job. Standard output is what each client heard, as JSON.
"""

# ruff: noqa: E402

import asyncio
import base64
import json
import os
import re
import sys
import types
import urllib.request

# Pipecat imports its resampler, which CI's index lacks. At equal rates it calls none, and here a call would fail.
sys.modules["pipecat_resampler"] = types.SimpleNamespace(Resampler=None, StreamResampler=None)
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

import aiohttp
import numpy as np
from agents import voice as agents_voice
from livekit.agents import APIConnectOptions
from livekit.agents.utils import http_context
from loguru import logger
from openai import AsyncOpenAI
from pipecat.frames import frames
from pipecat.observers.base_observer import BaseObserver
from pipecat.pipeline.worker import PipelineParams
from pipecat.services.cartesia.tts import CartesiaHttpTTSService, CartesiaTTSService
from pipecat.services.tts_service import TextAggregationMode
from pipecat.tests.utils import WaitUntilFrame, run_test

JOB = json.load(sys.stdin)
HOST = f"127.0.0.1:{JOB['port']}"
KEY = JOB["key"]
PATIENCE = 120  # seconds


def documented(name):
    """The `tts` that an example of the manual makes."""
    names = {}
    exec(JOB["examples"][name].replace("127.0.0.1:8000", HOST).replace('"KEY"', repr(KEY)), names)
    return names["tts"]


def tokens(text):
    """As a language model writes it."""
    return re.findall(r"\s*\S{1,4}", text)


def heard(audio, words=(), encoding="s16le", rate=24000):
    return {"sound": [base64.b64encode(audio).decode(), encoding, rate], "words": list(words)}


def metric(name):
    request = urllib.request.Request(f"http://{HOST}/metrics", headers={"x-api-key": KEY})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        found = re.search(rf"^framekiln_{re.escape(name)} (.+)$", response.read().decode(), re.MULTILINE)
    return float(found[1]) if found else 0


async def interruption(interrupt):
    """How many requests the model cancelled, by the time that the server has none open."""
    name = 'finished_total{reason="cancelled"}'
    before = metric(name)
    await interrupt
    async with asyncio.timeout(PATIENCE):
        while metric("open_requests") or metric(name) == before:
            await asyncio.sleep(0.05)
    return metric(name) - before


class Seen(BaseObserver):
    def __init__(self):
        super().__init__()
        self.kinds = set()

    async def on_push_frame(self, data):
        self.kinds.add(type(data.frame))


def turn(text):
    return [
        frames.LLMFullResponseStartFrame(),
        *map(frames.LLMTextFrame, tokens(text)),
        frames.LLMFullResponseEndFrame(),
    ]


async def in_pipecat(tts, sent, rate=24000, **options):
    tts._stop_frame_timeout_s = PATIENCE  # a busy machine is not the end of a turn
    parameters = PipelineParams(audio_out_sample_rate=rate)
    down, up = await run_test(tts, frames_to_send=sent, pipeline_params=parameters, start_timeout=PATIENCE, **options)
    assert not [frame for frame in (*down, *up) if isinstance(frame, frames.ErrorFrame)], up
    audio = b"".join(frame.audio for frame in down if isinstance(frame, frames.TTSAudioRawFrame))
    return audio, [frame.text for frame in down if isinstance(frame, frames.TTSTextFrame)]


async def pipecat_interrupted(tts):
    """The socket stays open until the server is idle, so only Pipecat's own cancelling can have freed the slot."""
    seen = Seen()
    speaking = WaitUntilFrame(lambda: frames.TTSAudioRawFrame in seen.kinds, PATIENCE)
    idle = WaitUntilFrame(lambda: not metric("open_requests"), PATIENCE)
    await in_pipecat(tts, [*turn(JOB["endless"]), speaking, frames.InterruptionFrame(), idle], observers=[seen])


def pipecat_cartesia(**options):
    settings = CartesiaTTSService.Settings(voice="low")
    return CartesiaTTSService(api_key=KEY, url=f"ws://{HOST}/tts/websocket", settings=settings, **options)


async def pipecat(text):
    by_token = pipecat_cartesia(text_aggregation_mode=TextAggregationMode.TOKEN)
    telephone, words = await in_pipecat(pipecat_cartesia(encoding="pcm_mulaw"), turn(text), 8000)
    async with aiohttp.ClientSession() as session:
        settings = CartesiaHttpTTSService.Settings(voice="high")
        posting = CartesiaHttpTTSService(
            api_key=KEY, base_url=f"http://{HOST}", aiohttp_session=session, settings=settings
        )
        posted = await in_pipecat(posting, turn(text))
    return {
        "pipecat cartesia": heard(*await in_pipecat(documented("cartesia"), turn(text))),
        "pipecat cartesia by token": heard(*await in_pipecat(by_token, turn(text))),
        "pipecat cartesia mu-law": heard(telephone, words, "mulaw", 8000),
        "pipecat cartesia bytes": heard(*posted),
        "pipecat realtime": heard(*await in_pipecat(documented("realtime"), turn(text))),
    }


def livekit_stream(tts, text):
    stream = tts.stream(conn_options=APIConnectOptions(max_retry=0, timeout=PATIENCE))
    for token in tokens(text):
        stream.push_text(token)
    stream.end_input()
    return stream


async def livekit(text):
    tts = documented("livekit")
    streamed = [event.frame async for event in livekit_stream(tts, text)]
    words = [word for frame in streamed for word in frame.userdata.get("lk.timed_transcripts", ())]
    whole = await tts.synthesize(text).collect()
    await tts.aclose()
    audio = b"".join(frame.data.tobytes() for frame in streamed)
    return {"livekit": heard(audio, words), "livekit bytes": heard(whole.data.tobytes())}


async def livekit_interrupted():
    """It sends no cancel. It leaves the socket, and closes that when it takes one for the next turn."""
    tts = documented("livekit")
    async with livekit_stream(tts, JOB["endless"]) as stream:
        await anext(stream)
    async for _ in livekit_stream(tts, "Yes."):
        pass
    async with asyncio.timeout(PATIENCE):
        while metric("open_requests"):
            await asyncio.sleep(0.05)
    await tts.aclose()


async def agents_sdk(tts_model, text):
    """A whole pipeline, with stand-ins for the ear and the language model."""

    class Ear(agents_voice.STTModel):
        model_name = "ear"
        create_session = None

        async def transcribe(self, *_, **__):
            return "Hello."

    class Reply(agents_voice.VoiceWorkflowBase):
        async def run(self, transcription):
            for token in tokens(text):
                yield token

    config = agents_voice.VoicePipelineConfig(tracing_disabled=True)
    pipeline = agents_voice.VoicePipeline(workflow=Reply(), stt_model=Ear(), tts_model=tts_model, config=config)
    result = await pipeline.run(agents_voice.AudioInput(np.zeros(2400, np.int16)))
    audio = [event.data async for event in result.stream() if event.type == "voice_stream_event_audio"]
    return heard(np.concatenate(audio).tobytes())


async def openai(text):
    async with AsyncOpenAI(base_url=f"http://{HOST}/v1", api_key=KEY, max_retries=0) as client:
        speech = await client.audio.speech.create(model="tts-1", voice="low", input=text, response_format="pcm")
        over_http = agents_voice.OpenAITTSModel("gpt-4o-mini-tts", client)
        return {
            "openai": heard(speech.content),
            "agents": await agents_sdk(documented("agents"), text),
            "agents over http": await agents_sdk(over_http, text),
        }


async def main():
    logger.remove()
    text = JOB["text"]
    async with http_context.open():
        results = await pipecat(text) | await livekit(text) | await openai(text)
        cancelled = {
            "pipecat cartesia": await interruption(pipecat_interrupted(documented("cartesia"))),
            "pipecat realtime": await interruption(pipecat_interrupted(documented("realtime"))),
            "livekit": await interruption(livekit_interrupted()),
        }
    json.dump({"heard": results, "cancelled": cancelled}, sys.stdout)


asyncio.run(main())
