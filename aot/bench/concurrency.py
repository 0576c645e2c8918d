"""`bench --concurrency`: a real server on loopback, and processes of clients that stream from it."""

import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import structs

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error, check_count, check_number
from .. import machine
from ..backends.compiling import Progress
from ..backends.pool import module_command
from ..order import Device, Location
from .clients import Crowd, Findings
from .first_output import TEXT, sample_voice

_RAMP = 0.2  # of an utterance's length: the time over which clients arrive
_CLIENTS = 32  # of a process, if the cores allow
_SERVER_CORES = 3
_START = 1.0  # seconds that the clients' processes get to start in
_NUMBERS = 10**5  # of texts, for each count


@dataclass(frozen=True)
class Load:
    """One point of the curve."""

    streams: int
    real_time_factor: float  # the mean of each utterance's time to its last byte, over its length
    first_audio_ms: float  # the median
    first_audio_p95_ms: float
    underruns: int  # utterances that a player, starting with the first bytes, would have had to wait for
    audio_seconds_a_second: float = 0.0  # that all the clients received together
    refused: int = 0  # requests that the server had no room for
    new_voice_ms: float | None = None  # the median first audio of requests with a new voice, which the others leave out


def bench_concurrency(
    bundle: Location,
    streams: Iterable[int],
    device: Device | None = None,
    *,
    steps: int | None = None,
    paced: bool = False,
    new_voices: float = 0.0,
    hang_ups: float = 0.0,
    websocket: bool = False,
    expect: str | None = None,
    progress: Progress | None = None,
) -> list[Load]:
    """For each count, that many clients keep a request each under way. Every text differs.

    `paced` clients arrive over an utterance's length, and ask for the next only when the last has played. The share
    `new_voices` of the requests bring a clip of their own, and the share `hang_ups` leave after their first bytes.
    """
    counts = [check_count("Each concurrency", size, 1, 4096) for size in streams]
    new_voices = check_number("The share of new voices", new_voices, 0, 0.9)
    hang_ups = check_number("The share of hang-ups", hang_ups, 0, 0.9)
    if websocket and new_voices:
        raise Error("A WebSocket's request cannot bring a clip. Leave out --new-voices or --websocket.")
    opened = Bundle.open(bundle, expect)
    plan = opened.manifest.plan
    if new_voices and sample_voice(plan) is None:
        raise Error("This model cannot clone a voice. Leave out --new-voices.")
    report = progress or (lambda _: None)
    if plan.codec is None or plan.prompt is None:
        raise Error("--concurrency times streamed speech, so it needs a whole speech model with its codec.")
    frames = min(125, plan.decoder.context // 4) if steps is None else check_count("steps", steps, 1)
    seconds = frames * plan.codec.hop / plan.codec.sample_rate
    loads = []
    with tempfile.TemporaryDirectory(prefix="framekiln-") as voices:
        voice = sample_voice(plan)
        if voice is not None:
            voice.save(Path(voices, "default.voice"))
        options = ["--voices", voices, "--slots", str(max(2, *counts)), *(["--device", str(device)] if device else [])]
        if opened.expected:
            options += ["--expect", opened.expected]
        with _server(str(bundle), options) as port:
            for index, size in enumerate(counts):
                report(f"Timing {size} streams")
                crowd = Crowd(
                    port,
                    TEXT,
                    frames,
                    size,
                    first_number=index * _NUMBERS,
                    ramp=seconds if paced else _RAMP * seconds,
                    period=seconds if paced else 0.0,
                    new_voices=new_voices,
                    hang_ups=hang_ups,
                    protocol="websocket" if websocket else "http",
                )
                loads.append(summary(size, _listen(crowd)))
    return loads


@contextmanager
def _server(bundle: str, options: list[str]) -> Iterator[int]:
    command, environment = module_command("__main__")
    environment.pop("FRAMEKILN_API_KEY", None)
    command += ["serve", bundle, "--port", "0", "--no-log-requests", *options]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            port = re.search(r":(\d+)$", process.stdout.readline())
            if not port:
                raise Error("The server did not start, for the reason above.")
            yield int(port[1])
        finally:
            process.terminate()


def _listen(crowd: Crowd) -> list[Findings]:
    """Share the clients out among processes, so that none of them waits for another's interpreter."""
    count = max(1, min(-(-crowd.size // _CLIENTS), machine.cores() - _SERVER_CORES))
    command, environment = module_command("aot.bench.clients")
    crowd = structs.replace(crowd, begins=time.monotonic() + _START)
    with ExitStack() as stack:
        pipes = []
        for index in range(count):
            process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdin is not None and process.stdout is not None
            own = structs.replace(crowd, clients=tuple(range(index, crowd.size, count)))
            process.stdin.write(msgspec.json.encode(own) + b"\n")
            process.stdin.flush()
            pipes.append((process.stdin, process.stdout))
        for _, output in pipes:
            output.readline()
        for commands, _ in pipes:
            commands.close()
        answers = [output.read() for _, output in pipes]
    if not all(answers):
        raise Error("A process of the benchmark's clients failed, for the reason above.")
    return [msgspec.json.decode(answer, type=Findings) for answer in answers]


def summary(streams: int, findings: list[Findings]) -> Load:
    failure = next((own.failure for own in findings if own.failure), None)
    if failure:
        raise Error(f"The server refused the benchmark's request: {failure}")
    heard = [utterance for own in findings for utterance in own.heard]
    new = [utterance.first_audio_ms for utterance in heard if utterance.new_voice]
    firsts = [utterance.first_audio_ms for utterance in heard if not utterance.new_voice] or new
    return Load(
        streams=streams,
        real_time_factor=statistics.mean(utterance.real_time_factor for utterance in heard),
        first_audio_ms=statistics.median(firsts),
        first_audio_p95_ms=statistics.quantiles(firsts, n=20, method="inclusive")[-1] if firsts[1:] else firsts[0],
        underruns=sum(utterance.underran for utterance in heard),
        audio_seconds_a_second=sum(own.audio_rate for own in findings),
        refused=sum(own.refused for own in findings),
        new_voice_ms=statistics.median(new) if new else None,
    )
