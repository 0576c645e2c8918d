"""`bench --concurrency`: a real server on loopback, and clients that listen to it in real time."""

import http.client
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error, check_count
from .compiling import Progress
from .first_output import TEXT, sample_voice
from .order import Device, Location
from .pool import module_command

_BYTES_A_SECOND = 2 * 24000  # of pcm
_UTTERANCES = 2  # that each client hears, one after the other


@dataclass(frozen=True)
class Load:
    """One point of the curve."""

    streams: int
    real_time_factor: float  # the mean of each utterance's time to its last byte, over its length
    first_audio_ms: float  # the median
    first_audio_p95_ms: float
    underruns: int  # utterances that a player, starting with the first bytes, would have had to wait for


class _Heard(NamedTuple):
    real_time_factor: float
    first_audio_ms: float
    underran: bool


def bench_concurrency(
    bundle: Location,
    streams: Iterable[int],
    device: Device | None = None,
    *,
    steps: int | None = None,
    progress: Progress | None = None,
) -> list[Load]:
    """For each count, that many clients arrive evenly over one utterance's length. Every text differs."""
    counts = [check_count("Each concurrency", count, 1, 4096) for count in streams]
    plan, report = Bundle.open(bundle).manifest.plan, progress or (lambda _: None)
    if plan.codec is None or plan.prompt is None:
        raise Error("--concurrency times streamed speech, so it needs a whole speech model with its codec.")
    frames = min(125, plan.decoder.context // 4) if steps is None else check_count("steps", steps, 1)
    seconds, loads = frames * plan.codec.hop / plan.codec.sample_rate, []
    with tempfile.TemporaryDirectory(prefix="framekiln-") as voices:
        sample_voice(plan).save(Path(voices, "default.voice"))
        options = ["--voices", voices, "--slots", str(max(2, *counts)), *(["--device", str(device)] if device else [])]
        with _server(str(bundle), options) as port:
            _listen(port, 0, 1)
            for count in counts:
                report(f"Timing {count} streams")
                with ThreadPoolExecutor(count) as pool:
                    clients = [pool.submit(_client, port, n, frames, seconds, n / count) for n in range(count)]
                loads.append(_summary(count, [heard for client in clients for heard in client.result()]))
    return loads


@contextmanager
def _server(bundle: str, options: list[str]) -> Iterator[int]:
    command, environment = module_command("__main__")
    environment.pop("FRAMEKILN_API_KEY", None)
    command += ["serve", bundle, "--port", "0", *options]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            if not (port := re.search(r":(\d+)$", process.stdout.readline())):
                raise Error("The server did not start, for the reason above.")
            yield int(port[1])
        finally:
            process.terminate()


def _client(port: int, number: int, frames: int, seconds: float, phase: float) -> list[_Heard]:
    began, heard = time.perf_counter(), []
    for turn in range(_UTTERANCES):
        time.sleep(max(0, began + (phase + turn) * seconds - time.perf_counter()))
        heard.append(_listen(port, number * _UTTERANCES + turn, frames))
    return heard


def _listen(port: int, number: int, frames: int) -> _Heard:
    request = {"input": f"{number} {TEXT}", "response_format": "pcm", "seed": number}
    body, arrivals = json.dumps(request | {"min_frames": frames, "max_frames": frames}), []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        began = time.perf_counter()
        connection.request("POST", "/v1/audio/speech", body, {"content-type": "application/json"})
        if (response := connection.getresponse()).status != 200:
            raise Error(f"The server refused the benchmark's request: {json.load(response)['error']['message']}")
        while chunk := response.read1(2**20):
            arrivals.append((time.perf_counter() - began, len(chunk) / _BYTES_A_SECOND))
    first, played, underran = arrivals[0][0], 0.0, False
    for at, length in arrivals:
        underran, played = underran or at > first + played, played + length
    return _Heard(arrivals[-1][0] / played, 1e3 * first, underran)


def _summary(streams: int, heard: list[_Heard]) -> Load:
    factors, firsts, underruns = zip(*heard, strict=True)
    p95 = statistics.quantiles(firsts, n=20, method="inclusive")[-1]
    return Load(streams, statistics.mean(factors), statistics.median(firsts), p95, sum(underruns))
